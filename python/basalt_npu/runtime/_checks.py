"""Argument checks. Each returns the value in its plain form, or raises an error that names it."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt
import torch

from basalt_npu._common.frames import from_pandas
from basalt_npu._common.scalars import integer as integer
from basalt_npu._common.scalars import number as number

Floats: TypeAlias = npt.NDArray[np.float32]
Data: TypeAlias = npt.ArrayLike | torch.Tensor
Shape: TypeAlias = int | Sequence[int]
Pair: TypeAlias = int | tuple[int, int]

FLOAT32_MAX = float(np.finfo(np.float32).max)
# The largest float64 that becomes 0 when it is rounded to float32.
FLOAT32_UNDERFLOW = 2.0**-150
# The largest float64 that is still below 1 once it is rounded to float32.
_BELOW_ONE = math.nextafter(1 - 2.0**-25, 0)


def instance(name: str, value: object, kind: type) -> None:
    """Refuse another type. torch and ``core`` have classes of our names, so those are spelt out."""
    if isinstance(value, kind):
        return
    came = type(value).__name__
    if isinstance(value, torch.Tensor):
        came = "torch.Tensor, which Tensor.from_torch wraps"
    elif isinstance(value, torch.nn.Module):
        came = f"the torch.nn module {came}"
    elif came == kind.__name__ or isinstance(value, torch.optim.Optimizer):
        came = f"{type(value).__module__}.{came}"
    raise TypeError(f"{name} must be of type {kind.__name__}, got {came}")


def count(name: str, value: Any) -> int:
    return integer(name, value, 1)


def seed(value: Any) -> int:
    """Wrap any integer to 64 bits, as Java's ``long`` does."""
    return integer("seed", value) % 2**64


def finite(name: str, value: Any) -> float:
    result = number(name, value)
    if not abs(result) <= FLOAT32_MAX:
        raise ValueError(f"{name} must be finite in float32, got {result}")
    return result


def non_negative(name: str, value: Any) -> float:
    result = finite(name, value)
    if result < 0:
        raise ValueError(f"{name} must be non-negative, got {result}")
    return result


def positive(name: str, value: Any) -> float:
    result = finite(name, value)
    if result <= 0:
        raise ValueError(f"{name} must be positive, got {result}")
    if result <= FLOAT32_UNDERFLOW:
        raise ValueError(f"{name} must be positive in float32, got {result}, which rounds to 0")
    return result


def zero_or_positive(name: str, value: Any) -> float:
    """For a value whose job is to differ from 0, unless the caller asks for exactly that."""
    return positive(name, value) if non_negative(name, value) else 0.0


def fraction(name: str, value: Any, *, allow_one: bool = False) -> float:
    result = number(name, value)
    if not 0 <= result <= (1 if allow_one else _BELOW_ONE):
        raise ValueError(f"{name} must be in [0, 1{']' if allow_one else ')'}, got {result}")
    return result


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
