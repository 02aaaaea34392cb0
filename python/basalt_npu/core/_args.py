"""Turning what a caller gave into what a kernel takes, or saying why that cannot be done."""

from typing import Any, TypeVar

import numpy as np
import numpy.typing as npt
import torch

from basalt_npu._common.frames import from_pandas
from basalt_sim.common import scalars

Floats = npt.NDArray[np.float64]
Ints = npt.NDArray[np.int32]
Indices = npt.NDArray[np.int64]
Bytes = npt.NDArray[np.uint8]

INT32_MAX = 2**31 - 1

_Scalar = TypeVar("_Scalar", bound=np.generic)
_Integer = TypeVar("_Integer", bound=np.integer[Any])


def window(name: str, size: int, offset: int, length: int | None) -> slice:
    """``length`` entries from ``offset`` of an array of ``size``; by default, all that follow."""
    offset = scalars.integer("offset", offset)
    stop = size if length is None else offset + scalars.integer("length", length)
    if not 0 <= offset <= stop <= size:
        raise IndexError(f"{name} has {size} entries, which do not include [{offset}, {stop})")
    return slice(offset, stop)


def thread_count(threads: int | None) -> int:
    """The threads for a kernel: torch's count by default, and at least 1."""
    if threads is None:
        return torch.get_num_threads()
    return min(max(scalars.integer("threads", threads), 1), INT32_MAX)


def numeric(name: str, value: npt.ArrayLike) -> npt.NDArray[Any]:
    """An array of real numbers in whatever dtype they came."""
    value = from_pandas(name, value)
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} must be a rectangular array: {error}") from None
    if not np.can_cast(array.dtype, np.float64, "same_kind"):
        came = array.dtype if array.ndim else type(value).__name__
        raise TypeError(f"{name} must be an array of real numbers, got {came}")
    if np.ma.is_masked(value):
        raise ValueError(f"{name} must have no missing values, got masked entries")
    return array


def floats(name: str, value: npt.ArrayLike) -> Floats:
    """A contiguous float64 array, which is ``value`` itself if that already is one."""
    return _packed(numeric(name, value), np.float64)


def vector(name: str, value: npt.ArrayLike, size: int | None = None) -> Floats:
    """A contiguous float64 array of one axis."""
    array = floats(name, value)
    require_vector(name, array, size)
    return array


def matrix(name: str, value: npt.ArrayLike, columns: int | None = None) -> Floats:
    """A contiguous float64 array of two axes, neither empty."""
    array = floats(name, value)
    require_matrix(name, array, columns)
    return array


def finite_matrix(name: str, value: npt.ArrayLike, columns: int | None = None) -> Floats:
    """As ``matrix``, with no NaN or infinity."""
    return all_finite(name, matrix(name, value, columns))


def finite_tensor(name: str, value: npt.ArrayLike, **axes: int | None) -> Floats:
    """An array with these axes, none of them empty. An axis given as None may have any size."""
    array = floats(name, value)
    sizes = zip(axes.values(), array.shape, strict=False)
    if array.ndim != len(axes) or not array.size or any(a not in (None, b) for a, b in sizes):
        shape = ", ".join(axis if size is None else f"{axis}={size}" for axis, size in axes.items())
        raise ValueError(f"{name} needs shape ({shape}) with no empty axis, got {array.shape}")
    return all_finite(name, array)


def integers(name: str, value: npt.ArrayLike, dtype: type[_Integer]) -> npt.NDArray[_Integer]:
    """A contiguous array of ``dtype``, refusing whatever a cast would change."""
    array = numeric(name, value)
    if array.size and array.dtype != dtype:
        if array.dtype.kind not in "iu":
            raise TypeError(f"{name} must be an array of integers, got {array.dtype}")
        limits = np.iinfo(dtype)
        for extreme in (array.min(), array.max()):
            scalars.integer(f"each entry of {name}", extreme, limits.min, limits.max)
    return _packed(array, dtype)


def integer_vector(
    name: str, value: npt.ArrayLike, dtype: type[_Integer], size: int | None = None
) -> npt.NDArray[_Integer]:
    """As ``integers``, with one axis."""
    array = integers(name, value, dtype)
    require_vector(name, array, size)
    return array


def writable(name: str, value: npt.ArrayLike) -> Floats:
    """The caller's own float64 memory, for work in place."""
    if isinstance(value, np.ndarray):
        array = value
    elif hasattr(value, "__array__"):
        array = np.asarray(value)
    else:
        raise TypeError(f"{name} must be a float64 array to write to, got {type(value).__name__}")
    if array.dtype != np.float64:
        raise TypeError(f"{name} must be a float64 array to write to, got {array.dtype}")
    if not array.flags.writeable:
        raise ValueError(f"{name} must be writable, got a read-only array")
    return array


def frozen(array: npt.NDArray[_Scalar]) -> npt.NDArray[_Scalar]:
    """A read-only copy, so that what has been checked stays true."""
    array = array.copy()
    array.flags.writeable = False
    return array


def require_vector(name: str, array: npt.NDArray[Any], size: int | None = None) -> None:
    """Refuse an array that has not one axis, or not ``size`` entries."""
    if array.ndim != 1 or size not in (None, array.size):
        expected = "one axis" if size is None else f"shape ({size},)"
        raise ValueError(f"{name} needs {expected}, got shape {array.shape}")


def require_matrix(name: str, array: npt.NDArray[Any], columns: int | None = None) -> None:
    """Refuse an array that has not two axes, is empty, or has other ``columns``."""
    if array.ndim != 2 or array.size == 0:
        raise ValueError(f"{name} needs two axes, neither empty, got shape {array.shape}")
    if columns not in (None, array.shape[1]):
        raise ValueError(f"{name} needs {columns} columns, got shape {array.shape}")


def all_finite(name: str, array: Floats) -> Floats:
    """The same array, or an error that points at its first NaN or infinity."""
    good = np.isfinite(array)
    if not good.all():
        at = [int(i) for i in np.unravel_index(good.argmin(), array.shape)]
        raise ValueError(f"{name} must be finite, got {array[tuple(at)]} at {at}")
    return array


def require_finite_result(result: Floats | float, **inputs: Floats) -> None:
    """Explain a non-finite result.

    Where a bad input is sure to show in a small result, this saves a sweep over a large input.
    """
    if not np.isfinite(result).all():
        for name, array in inputs.items():
            all_finite(name, array)
        raise ValueError(f"the result overflows float64; scale {' or '.join(inputs)} down")


def labels(name: str, value: npt.ArrayLike, size: int | None = None) -> Floats:
    """Class labels as the float64 that a model file stores."""
    array = numeric(name, value)
    require_vector(name, array, size)
    if array.dtype.kind in "iu" and array.size:
        for extreme in (array.min(), array.max()):
            scalars.integer(f"each label in {name}", extreme, -(2**53), 2**53)
    return all_finite(name, _packed(array, np.float64))


def _packed(array: npt.NDArray[Any], dtype: type[_Scalar]) -> npt.NDArray[_Scalar]:
    packed = np.asarray(array, dtype, order="C")
    return packed if packed.flags.aligned else packed.copy()
