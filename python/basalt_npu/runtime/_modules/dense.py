"""Linear maps and look-up tables."""

import math
from collections.abc import Mapping
from typing import Any

from basalt_sim.common import scalars

from ...core import BC, BSF
from .._context import NativeContext
from .._ops import layers
from .._random import layer_seed
from .._tensor import Tensor, run
from .._torch_layout import mark_linear_weight, refuse_torch_layout
from .layer import Layer, call_text


def glorot(
    shape: tuple[int, ...], fans: int, seed: int, context: NativeContext | None = None
) -> Tensor:
    """A weight that is uniform in ±sqrt(6 / fans), where ``fans`` is fan-in plus fan-out."""
    return Tensor.random(shape, seed, math.sqrt(6 / fans), requires_grad=True, context=context)


class Linear(Layer[BC, BC]):
    """``input @ weight + bias`` along the last axis, for input of any rank.

    ``weight`` is [input_size, output_size], the transpose of PyTorch's; ``bias`` is
    [1, output_size], or None.
    """

    def __init__(
        self,
        input_size: int,
        output_size: int,
        *,
        use_bias: bool = True,
        seed: int | None = None,
        context: NativeContext | None = None,
    ) -> None:
        inputs = scalars.count("input_size", input_size)
        outputs = scalars.count("output_size", output_size)
        seed = layer_seed(seed, 17 * inputs + outputs)
        self.weight = glorot((inputs, outputs), inputs + outputs, seed, context)
        self.bias = Tensor.parameter(1, outputs, context=context) if use_bias else None
        mark_linear_weight(self.weight.handle)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        mark_linear_weight(self.weight.handle)

    def forward(self, input: Tensor) -> Tensor:
        return run(layers.linear, input, weight_and_bias(self.weight, self.bias))

    def _arguments(self) -> str:
        return call_text(*self.weight.shape, use_bias=(self.bias is not None, True))

    def _prepare_load(
        self, prefix: str, state: Mapping[str, object], targets: dict[str, Tensor]
    ) -> None:
        super()._prepare_load(prefix, state, targets)
        name = f"{prefix}weight"
        refuse_torch_layout(f"state[{name!r}]", state.get(name), state.get(f"{prefix}bias"))


class Embedding(Layer[BC, BSF]):
    """Replaces each index with its row of ``weight``, which is [vocabulary_size, dimension]."""

    def __init__(
        self,
        vocabulary_size: int,
        dimension: int,
        *,
        seed: int | None = None,
        context: NativeContext | None = None,
    ) -> None:
        rows = scalars.count("vocabulary_size", vocabulary_size)
        width = scalars.count("dimension", dimension)
        seed = layer_seed(seed, 41 * rows + width)
        self.weight = Tensor.random(
            (rows, width), seed, 1 / math.sqrt(width), requires_grad=True, context=context
        )

    def forward(self, input: Tensor) -> Tensor:
        return input.embedding(self.weight)

    def _arguments(self) -> str:
        return call_text(*self.weight.shape)


def weight_and_bias(weight: Tensor, bias: Tensor | None) -> dict[str, Tensor]:
    return {"weight": weight} if bias is None else {"weight": weight, "bias": bias}
