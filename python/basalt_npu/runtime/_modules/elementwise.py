"""Layers without parameters that keep their input's shape and layout."""

from __future__ import annotations

import enum
from functools import partial

from basalt_sim.common import scalars

from .._tensor import Tensor
from .._training_state import Assignment, TrainingState
from .base import Same
from .layer import Layer, call_text

# 2^64 over the golden ratio.
GOLDEN_SEED = 0x9E3779B97F4A7C15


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
        seed: That of the first mask.
        seed_step: Added to the seed by every call, in either mode. The generator ignores a seed's
            lowest bit, so the Java runtime's step of 1 uses each mask twice.
    """

    def __init__(self, probability: float, *, seed: int = GOLDEN_SEED, seed_step: int = 2) -> None:
        self._probability = scalars.fraction("probability", probability)
        self._seed = scalars.seed(seed)
        self._seed_step = scalars.count("seed_step", seed_step)

    def forward(self, input: Tensor) -> Tensor:
        probability, seed = self._next_mask()
        return input.dropout(probability, True, seed)

    def _arguments(self) -> str:
        return call_text(self._probability, seed_step=(self._seed_step, 2))

    def _next_mask(self) -> tuple[float, int]:
        """Advance by one call, and return its probability (0 in inference) and its seed."""
        seed = self._seed
        self._seed = (seed + self._seed_step) % 2**64
        return self._probability if self._training else 0.0, seed

    def _save_training_state(self, state: TrainingState, path: str) -> None:
        if self._probability > 0:
            state.put_integer(f"dropout/{path}", self._seed)

    def _plan_restore(self, state: TrainingState, path: str) -> list[Assignment]:
        if self._probability == 0 or (key := f"dropout/{path}") not in state:
            return []
        return [partial(setattr, self, "_seed", state.integer(key))]
