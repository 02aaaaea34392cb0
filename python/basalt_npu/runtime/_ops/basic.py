"""Element-wise operators, products, reductions and rearrangements."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from basalt_sim.common import scalars


def _broadcasting(name: str, function: Callable[[Any, Any], Tensor]) -> Callable[..., Tensor]:
    def operator(left: Tensor, right: Tensor | float, reflected: bool = False) -> Tensor:
        if isinstance(right, Tensor) and not _can_broadcast(left.shape, right.shape):
            raise ValueError(
                f"{name}: shapes must broadcast, got {tuple(left.shape)} and {tuple(right.shape)}"
            )
        return function(right, left) if reflected else function(left, right)

    operator.__name__ = name
    return operator


def _can_broadcast(left: tuple[int, ...], right: tuple[int, ...]) -> bool:
    sizes = zip(reversed(left), reversed(right), strict=False)
    return left == right or all(a == b or a == 1 or b == 1 for a, b in sizes)


add = _broadcasting("add", torch.add)
sub = _broadcasting("sub", torch.sub)
mul = _broadcasting("mul", torch.mul)
div = _broadcasting("div", torch.div)
power = _broadcasting("pow", torch.pow)


def mat_mul(left: Tensor, right: Tensor) -> Tensor:
    inner = right.shape[-2 if right.ndim > 1 else 0]
    if left.shape[-1] != inner or not _can_broadcast(left.shape[:-2], right.shape[:-2]):
        raise ValueError(
            "mat_mul: shapes must be [..., M, K] and [..., K, N], "
            f"got {tuple(left.shape)} and {tuple(right.shape)}"
        )
    return at_least_1d(left @ right)


def batched_mat_mul(left: Tensor, right: Tensor) -> Tensor:
    if left.ndim != 3 or right.ndim != 3 or left.shape[::2] != right.shape[:2]:
        raise ValueError(
            "batched_mat_mul: shapes must be [B, M, K] and [B, K, N], "
            f"got {tuple(left.shape)} and {tuple(right.shape)}"
        )
    return torch.bmm(left, right)


def gelu(x: Tensor) -> Tensor:
    return F.gelu(x, approximate="tanh")


def leaky_relu(x: Tensor, negative_slope: float) -> Tensor:
    return F.leaky_relu(x, scalars.float32("negative_slope", negative_slope))


def elu(x: Tensor, alpha: float) -> Tensor:
    return F.elu(x, scalars.float32("alpha", alpha))


def softmax(x: Tensor, dimension: int) -> Tensor:
    return torch.softmax(x, _axis(x, dimension))


def sum(x: Tensor, dimension: int | None) -> Tensor:
    return at_least_1d(x.sum(None if dimension is None else _axis(x, dimension)))


def mean(x: Tensor, dimension: int | None) -> Tensor:
    return at_least_1d(x.mean(None if dimension is None else _axis(x, dimension)))


def permute(x: Tensor, permutation: tuple[int, ...]) -> Tensor:
    axes = [axis + x.ndim if axis < 0 else axis for axis in permutation]
    if sorted(axes) != list(range(x.ndim)):
        raise ValueError(f"permutation must name each of the {x.ndim} axes once, got {permutation}")
    return copy(x.permute(axes))


def reshape(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    given = [size for size in shape if size != -1]
    missing = len(shape) - len(given)
    if not shape or missing > 1 or min(given, default=1) < 1:
        raise ValueError(f"shape must be positive sizes and at most one -1, got {shape}")
    known = math.prod(given)
    if x.numel() % known if missing else x.numel() != known:
        raise ValueError(
            f"shape must hold the {x.numel()} elements of {tuple(x.shape)}, "
            f"got {shape}, which holds {'a multiple of ' if missing else ''}{known}"
        )
    return copy(x).view(shape)


def copy(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


def _axis(x: Tensor, dimension: int) -> int:
    return scalars.integer("dimension", dimension, -x.ndim, x.ndim - 1)


def at_least_1d(x: Tensor) -> Tensor:
    return x if x.ndim else x.view(1)
