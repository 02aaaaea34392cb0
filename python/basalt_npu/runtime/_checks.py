"""Checks of shapes and arrays. Each returns the plain value, or raises an error that names it."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt
import torch

from basalt_npu._common.frames import from_pandas
from basalt_sim.common.scalars import integer

Floats: TypeAlias = npt.NDArray[np.float32]
Data: TypeAlias = npt.ArrayLike | torch.Tensor
Shape: TypeAlias = int | Sequence[int]
Pair: TypeAlias = int | tuple[int, int]


def pair(name: str, value: Pair, low: int) -> tuple[int, int]:
    """One integer for both axes, or (height, width)."""
    if not isinstance(value, (tuple, list)):
        both = integer(name, value, low)
        return both, both
    if len(value) != 2:
        raise ValueError(f"{name} must be an integer or a pair (height, width), got {value!r}")
    return integer(name, value[0], low), integer(name, value[1], low)


def integers(name: str, values: Sequence[Any]) -> tuple[int, ...]:
    """Read ``*values`` that were given either one by one or as one sequence."""
    if len(values) == 1 and isinstance(values[0], (Sequence, np.ndarray)):
        return tuple(integer(name, value) for value in values[0])
    return tuple(integer(name, value) for value in values)


def shape(sizes: Sequence[Shape], name: str = "shape") -> tuple[int, ...]:
    result = integers(name, sizes)
    if not result or min(result) < 1:
        raise ValueError(f"{name} must be one or more positive sizes, got {result}")
    return result


def floats(name: str, data: Data) -> Floats:
    """A float32 copy of real numbers. Those beyond float32's range become infinite."""
    if isinstance(data, torch.Tensor):
        data = (data.detach().float() if data.is_floating_point() else data).numpy(force=True)
    array = np.asarray(from_pandas(name, data))
    if not np.can_cast(array.dtype, np.float32, "same_kind"):
        raise TypeError(f"{name} must hold real numbers, got {array.dtype}")
    if np.ma.is_masked(data):
        raise ValueError(f"{name} must have no missing values, got masked entries")
    with np.errstate(over="ignore"):
        return np.array(array, np.float32, order="C", ndmin=1)


def finite_floats(name: str, data: Data) -> Floats:
    array = floats(name, data)
    if not (usable := np.isfinite(array)).all():
        first = int(usable.argmin())
        raise ValueError(
            f"{name} must be finite in float32, got {array.flat[first]} at flat index {first}"
        )
    return array


def values_for(name: str, data: Data, shape: tuple[int, ...]) -> torch.Tensor:
    """New contents for a tensor. A transposed matrix has the right size too, and is refused."""
    array, size = finite_floats(name, data), math.prod(shape)
    if array.shape not in ((size,), shape):
        raise ValueError(
            f"{name} must have shape {shape} or be {size} flat values, got shape {array.shape}"
        )
    return torch.from_numpy(array).view(shape)
