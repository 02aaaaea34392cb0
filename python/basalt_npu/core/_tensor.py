"""A float64 tensor whose type says what its axes mean."""

from typing import Generic, TypeVar

import numpy.typing as npt

from basalt_sim.common import scalars

from ._dense import Dense, filled, zeros
from ._layout import BC, BCHW, BHW, BSF, Layout

S = TypeVar("S", bound=Layout)


class Tensor(Dense, Generic[S]):
    """A mutable, contiguous float64 tensor with no gradient.

    The ``of_*`` factories copy ``data``, which is flat in row-major order or already has the shape.

    Example:
        >>> logits = Tensor.of_bc(2, 3, [0.5, 0.25, 0.75, 0.1, 0.2, 0.3])
        >>> logits.get(1, 2), logits.slice_batch(0, 1).shape
        (0.3, (1, 3))
    """

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise TypeError("a Tensor comes from a factory that names its layout, such as Tensor.of_bc")

    @staticmethod
    def of_bchw(
        batch: int, channels: int, height: int, width: int, data: npt.ArrayLike
    ) -> "Tensor[BCHW]":
        """A copy of ``data`` in shape (batch, channels, height, width)."""
        return Tensor._wrap(
            filled(data, batch=batch, channels=channels, height=height, width=width)
        )

    @staticmethod
    def of_bhw(batch: int, height: int, width: int, data: npt.ArrayLike) -> "Tensor[BHW]":
        """A copy of ``data`` in shape (batch, height, width)."""
        return Tensor._wrap(filled(data, batch=batch, height=height, width=width))

    @staticmethod
    def of_bc(batch: int, channels: int, data: npt.ArrayLike) -> "Tensor[BC]":
        """A copy of ``data`` in shape (batch, channels)."""
        return Tensor._wrap(filled(data, batch=batch, channels=channels))

    @staticmethod
    def of_bsf(batch: int, sequence: int, features: int, data: npt.ArrayLike) -> "Tensor[BSF]":
        """A copy of ``data`` in shape (batch, sequence, features)."""
        return Tensor._wrap(filled(data, batch=batch, sequence=sequence, features=features))

    @staticmethod
    def zeros_bchw(batch: int, channels: int, height: int, width: int) -> "Tensor[BCHW]":
        """Zeros of shape (batch, channels, height, width)."""
        return Tensor._wrap(zeros(batch=batch, channels=channels, height=height, width=width))

    @staticmethod
    def zeros_bhw(batch: int, height: int, width: int) -> "Tensor[BHW]":
        """Zeros of shape (batch, height, width)."""
        return Tensor._wrap(zeros(batch=batch, height=height, width=width))

    @staticmethod
    def zeros_bc(batch: int, channels: int) -> "Tensor[BC]":
        """Zeros of shape (batch, channels)."""
        return Tensor._wrap(zeros(batch=batch, channels=channels))

    @staticmethod
    def zeros_bsf(batch: int, sequence: int, features: int) -> "Tensor[BSF]":
        """Zeros of shape (batch, sequence, features)."""
        return Tensor._wrap(zeros(batch=batch, sequence=sequence, features=features))

    @property
    def rank(self) -> int:
        """The number of axes."""
        return len(self.shape)

    def dimension(self, axis: int) -> int:
        """The size of one axis."""
        return self.shape[scalars.position("axis", axis, self.rank)]

    def index(self, *coordinates: int) -> int:
        """The place of an element in ``data``."""
        return self._offset(coordinates)

    def get(self, *coordinates: int) -> float:
        """Read one element."""
        return self._array.item(self._offset(coordinates))

    def set(self, value: float, *coordinates: int) -> None:
        """Write one element. The value comes first, unlike in ``Matrix.set``."""
        self.data[self._offset(coordinates)] = scalars.number("value", value)

    def slice_batch(self, from_batch: int, to_batch: int) -> "Tensor[S]":
        """Copy the batches ``[from_batch, to_batch)``, at least one, into a new tensor."""
        from_batch = scalars.integer("from_batch", from_batch, 0, self.shape[0] - 1)
        to_batch = scalars.integer("to_batch", to_batch, from_batch + 1, self.shape[0])
        return self._wrap(self._array[from_batch:to_batch].copy())

    def fill(self, value: float) -> "Tensor[S]":
        """Set every element, and return this tensor."""
        self._array.fill(scalars.number("value", value))
        return self

    def __repr__(self) -> str:
        return f"Tensor[{'x'.join(map(str, self.shape))}]\n{self._array}"
