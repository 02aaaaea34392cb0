"""Layers without parameters that keep their input's shape and layout."""

from __future__ import annotations

import enum
from functools import partial

from basalt_sim.common import scalars

from .._random import GOLDEN_SEED, layer_seed, split_mix
from .._tensor import Tensor
from .._training_state import Assignment, TrainingState
from .base import Same
from .layer import Layer, call_text


class Activation(Layer[Same, Same]):
    """An element-wise function.

    Args:
        kind: The function, as a ``Kind`` or by name, such as ``"relu"``.
        alpha: The negative slope of ``LEAKY_RELU`` (0.01 by default), or the depth of ``ELU`` (1).
    """

    class Kind(enum.Enum):
        """Each value is the name of the ``Tensor`` method that it stands for."""

        RELU = "relu"
        GELU = "gelu"
        SILU = "silu"
        SIGMOID = "sigmoid"
        TANH = "tanh"
        LEAKY_RELU = "leaky_relu"
        ELU = "elu"

    def __init__(self, kind: Activation.Kind | str, alpha: float | None = None) -> None:
        names = [one.value for one in Activation.Kind]
        if isinstance(kind, str):
            if kind.lower() not in names:
                raise ValueError(f"kind must be one of {names}, got {kind!r}")
            kind = Activation.Kind(kind.lower())
        if not isinstance(kind, Activation.Kind):
            raise TypeError(f"kind must be an Activation.Kind or its name, got {kind!r}")
        if alpha is None:
            alpha = 0.01 if kind is Activation.Kind.LEAKY_RELU else 1.0
        self._kind = kind
        self._alpha = scalars.float32("alpha", alpha)
        takes_alpha = kind in (Activation.Kind.LEAKY_RELU, Activation.Kind.ELU)
        self._options = (self._alpha,) if takes_alpha else ()

    def forward(self, input: Tensor) -> Tensor:
        output: Tensor = getattr(input, self._kind.value)(*self._options)
        return output

    @property
    def kind(self) -> Activation.Kind:
        """The function."""
        return self._kind

    @property
    def alpha(self) -> float:
        """The coefficient of ``LEAKY_RELU`` or ``ELU``. The other functions ignore it."""
        return self._alpha

    def _arguments(self) -> str:
        return call_text(self._kind.value, *self._options)


class Dropout(Layer[Same, Same]):
    """In training, zeroes elements with ``probability`` and scales up the rest.

    Args:
        probability: In [0, 1).
        seed: Decides all masks. Different seeds give independent ones. By default, each dropout
            gets a seed of its own, which is the same in each run of a program.
        seed_step: 1 gives the masks of the Java runtime, which are not independent: every call, in
            either mode, gives the generator the seed as it is, and then adds this to it.
    """

    # Without a stream, ``_seed`` goes to the generator as it is. With one, it counts the masks.
    # Pickles of 0.1.0 have none.
    _stream: int | None = None

    def __init__(
        self, probability: float, *, seed: int | None = None, seed_step: int | None = None
    ) -> None:
        self._probability = scalars.fraction("probability", probability)
        if seed_step is None:
            self._stream, self._seed, self._seed_step = split_mix(layer_seed(seed), 0), 0, 1
        else:
            self._seed = scalars.seed(GOLDEN_SEED if seed is None else seed)
            self._seed_step = scalars.count("seed_step", seed_step)

    def forward(self, input: Tensor) -> Tensor:
        probability, seed = self._next_mask()
        return input.dropout(probability, True, seed)

    def _arguments(self) -> str:
        seed_step = self._seed_step if self._stream is None else None
        return call_text(self._probability, seed_step=(seed_step, None))

    def _next_mask(self) -> tuple[float, int]:
        """Advance by one call, and return its probability (0 in inference) and its seed."""
        seed = self._seed if self._stream is None else split_mix(self._stream, self._seed)
        if self._training or self._stream is None:
            self._seed = (self._seed + self._seed_step) % 2**64
        return self._probability if self._training else 0.0, seed

    def _save_training_state(self, state: TrainingState, path: str) -> None:
        if self._probability > 0:
            state.put_integer(f"dropout/{path}", self._seed)
            if self._stream is not None:
                state.put_integer(f"dropout_stream/{path}", self._stream)

    def _plan_restore(self, state: TrainingState, path: str) -> list[Assignment]:
        # A checkpoint of 0.1.0 has no streams, and one seed for all its default dropouts. Each
        # then keeps its own stream, so that they stay independent.
        keys = {"_seed": f"dropout/{path}"}
        if self._stream is not None:
            keys["_stream"] = f"dropout_stream/{path}"
        return [
            partial(setattr, self, attribute, state.integer(key))
            for attribute, key in keys.items()
            if key in state
        ]
