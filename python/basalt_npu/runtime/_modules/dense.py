"""Linear maps and look-up tables."""

import math
import warnings
from collections.abc import Mapping

import numpy as np
import torch

from basalt_sim.common import scalars

from ...core import BC, BSF
from .._context import NativeContext
from .._ops import layers
from .._tensor import Tensor, run
from .layer import Layer, call_text
from .loading import TORCH_ADVICE, is_from_torch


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
        seed: int = 0,
        context: NativeContext | None = None,
    ) -> None:
        inputs = scalars.count("input_size", input_size)
        outputs = scalars.count("output_size", output_size)
        seed = scalars.seed(seed) + 17 * inputs + outputs
        self.weight = glorot((inputs, outputs), inputs + outputs, seed, context)
        self.bias = Tensor.parameter(1, outputs, context=context) if use_bias else None

    def forward(self, input: Tensor) -> Tensor:
        return run(layers.linear, input, weight_and_bias(self.weight, self.bias))

    def _arguments(self) -> str:
        return call_text(*self.weight.shape, use_bias=(self.bias is not None, True))

    def _prepare_load(
        self, prefix: str, state: Mapping[str, object], targets: dict[str, Tensor]
    ) -> None:
        """Catch a square weight in torch's layout, which has the right shape and is transposed."""
        super()._prepare_load(prefix, state, targets)
        weight, bias = state.get(f"{prefix}weight"), state.get(f"{prefix}bias")
        if not _may_be_transposed(weight, bias):
            return
        problem = (
            f"state['{prefix}weight'] is read as [input_size, output_size], but may be torch's "
            f"[output_size, input_size]. {TORCH_ADVICE}. If the layout is right, pass it flat"
        )
        if is_from_torch(state):
            raise ValueError(problem)
        warnings.warn(problem, stacklevel=4)


class Embedding(Layer[BC, BSF]):
    """Replaces each index with its row of ``weight``, which is [vocabulary_size, dimension]."""

    def __init__(
        self,
        vocabulary_size: int,
        dimension: int,
        *,
        seed: int = 0,
        context: NativeContext | None = None,
    ) -> None:
        rows = scalars.count("vocabulary_size", vocabulary_size)
        width = scalars.count("dimension", dimension)
        seed = scalars.seed(seed) + 41 * rows + width
        self.weight = Tensor.random(
            (rows, width), seed, 1 / math.sqrt(width), requires_grad=True, context=context
        )

    def forward(self, input: Tensor) -> Tensor:
        return input.embedding(self.weight)

    def _arguments(self) -> str:
        return call_text(*self.weight.shape)


def weight_and_bias(weight: Tensor, bias: Tensor | None) -> dict[str, Tensor]:
    return {"weight": weight} if bias is None else {"weight": weight, "bias": bias}


def _may_be_transposed(weight: object, bias: object) -> bool:
    """False once the caller has transposed it, or has given the bias in the runtime's own shape."""
    if not isinstance(weight, (torch.Tensor, np.ndarray)):
        return False
    if weight.ndim != 2 or not weight.shape[0] == weight.shape[1] > 1:
        return False
    if isinstance(weight, torch.Tensor):
        return weight.is_contiguous() and getattr(bias, "ndim", 1) != 2
    # An array need not come from torch at all, so it takes a bias in torch's shape to suspect it.
    from_torch = weight.flags.c_contiguous and getattr(bias, "ndim", None) == 1
    return from_torch and not np.array_equal(weight, weight.T)
