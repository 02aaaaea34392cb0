"""What Matrix and Tensor share: one block of float64 in row-major order."""

import math
from collections.abc import Iterator
from typing import Any, TypeVar

import numpy as np
import numpy.typing as npt

from basalt_sim.common import scalars

from . import _args
from ._args import Floats

_Self = TypeVar("_Self", bound="Dense")


class Dense:
    """A mutable array of a fixed shape, with no empty axis."""

    _array: Floats

    @classmethod
    def _wrap(cls: type[_Self], array: Floats) -> _Self:
        """Take over a contiguous array that nobody else holds."""
        self = cls.__new__(cls)
        self._array = array
        return self

    @property
    def shape(self) -> tuple[int, ...]:
        """The size of each axis."""
        return self._array.shape

    @property
    def size(self) -> int:
        """The number of elements."""
        return self._array.size

    @property
    def data(self) -> Floats:
        """The elements as a flat array that shares this object's memory."""
        return self._array.reshape(-1)

    def numpy(self) -> Floats:
        """An array of the same shape that shares this object's memory."""
        return self._array.view()

    def to_array(self) -> Floats:
        """A flat copy of the elements."""
        return self._array.flatten()

    def copy(self: _Self) -> _Self:
        """A copy that shares no memory."""
        return self._wrap(self._array.copy())

    def __len__(self) -> int:
        return len(self._array)

    def __iter__(self) -> Iterator[Floats]:
        return iter(self._array)

    def __getitem__(self, key: Any) -> Any:
        """``numpy()[key]``: a number, or a NumPy array, since a part has another layout."""
        return self._array[key]

    def __setitem__(self, key: Any, values: npt.ArrayLike) -> None:
        self._array[key] = _args.numeric("values", values)

    def __contains__(self, value: float) -> bool:
        return value in self._array

    def __array__(
        self, dtype: npt.DTypeLike | None = None, copy: bool | None = None
    ) -> npt.NDArray[Any]:
        if copy is False and dtype is not None and np.dtype(dtype) != np.float64:
            raise ValueError(f"float64 cannot become {np.dtype(dtype)} without a copy")
        return self.numpy().astype(np.float64 if dtype is None else dtype, copy=bool(copy))

    def _offset(self, coordinates: tuple[int, ...]) -> int:
        shape = self.shape
        if len(coordinates) != len(shape):
            raise ValueError(f"shape {shape} takes {len(shape)} coordinates, got {coordinates}")
        offset = 0
        for axis, (coordinate, size) in enumerate(zip(coordinates, shape, strict=True)):
            coordinate = scalars.integer("a coordinate", coordinate)
            if not 0 <= coordinate < size:
                raise IndexError(
                    f"axis {axis} of shape {shape} takes a coordinate in [0, {size}), "
                    f"got {coordinate}"
                )
            offset = offset * size + coordinate
        return offset


def zeros(**axes: int) -> Floats:
    """Zeros in the shape of ``axes``."""
    return np.zeros(_shape(axes))


def filled(data: npt.ArrayLike, **axes: int) -> Floats:
    """A copy of ``data``, which is flat or has the very shape of ``axes``."""
    shape = _shape(axes)
    array = _args.numeric("data", data)
    flat = (math.prod(shape),)
    if array.shape not in (flat, shape):
        raise ValueError(f"data needs shape {flat} or {shape}, got shape {array.shape}")
    return np.array(array, np.float64, order="C").reshape(shape)


def _shape(axes: dict[str, int]) -> tuple[int, ...]:
    return tuple(scalars.integer(name, size, 1) for name, size in axes.items())
