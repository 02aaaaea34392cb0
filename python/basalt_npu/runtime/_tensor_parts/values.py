"""Reading and overwriting a tensor's values."""

from typing import Any

import numpy.typing as npt
import torch

from basalt_sim.common import scalars

from .. import _checks as check
from .. import _random, _updates
from .._checks import Data, Floats
from .._torch_layout import is_linear_weight, refuse_torch_layout
from .base import TensorBase


class Values(TensorBase):
    __slots__ = ()

    def numpy(self) -> Floats:
        """A copy of the values, in this tensor's shape."""
        return self.to_torch().numpy(force=True).copy()

    def data(self) -> Floats:
        """A flat copy of the values."""
        return self.numpy().ravel()

    def item(self) -> float:
        """The value of a tensor that has one element."""
        return self._only_value("item")

    def norm(self) -> float:
        """The L2 norm of all values."""
        return _updates.norm([self.handle])

    def is_finite(self) -> bool:
        """Whether no value is NaN or infinite."""
        return bool(self.handle.isfinite().all())

    def set_data(self, values: Data) -> None:
        """Overwrite the values with finite ones, given flat or in this tensor's shape."""
        checked = check.values_for("values", values, self.shape)
        if is_linear_weight(self.handle):
            refuse_torch_layout("values", values)
        self._overwrite(checked)

    def fill(self, value: float) -> None:
        """Set every element to a finite value."""
        self.handle.detach().fill_(scalars.float32("value", value))

    def randomize(self, seed: int, scale: float = 1.0) -> None:
        """Overwrite the values with those of ``Tensor.random``."""
        self.to_torch().detach().copy_(_random.uniform(self.shape, seed, scale))

    def __float__(self) -> float:
        return self.item()

    def __format__(self, spec: str) -> str:
        return format(self._only_value("a number format"), spec) if spec else str(self)

    def __bool__(self) -> bool:
        return bool(self._only_value("a truth value"))

    def __array__(
        self, dtype: npt.DTypeLike | None = None, copy: bool | None = None
    ) -> npt.NDArray[Any]:
        if copy is False:
            raise ValueError("a Tensor is always copied to NumPy; to_torch() shares its memory")
        return self.numpy() if dtype is None else self.numpy().astype(dtype, copy=False)

    def _overwrite(self, values: torch.Tensor) -> None:
        self.to_torch().detach().copy_(values)
        self._storage.overwritten = True

    def _only_value(self, purpose: str) -> float:
        if self.size != 1:
            raise ValueError(f"{purpose} needs a tensor of one element, got shape {self.shape}")
        return self.handle.item()
