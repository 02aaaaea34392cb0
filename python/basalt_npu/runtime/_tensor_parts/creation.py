"""Making and copying tensors."""

import copy
import math
from typing import Any

import torch
from typing_extensions import Self

from basalt_sim.common import scalars

from .. import _checks as check
from .. import _random
from .._checks import Data, Shape
from .._context import NativeContext, resolve
from .base import TensorBase, is_parameter, is_trainable, mark_as_parameter


class Creation(TensorBase):
    __slots__ = ()

    @classmethod
    def of(
        cls,
        data: Data,
        shape: Shape | None = None,
        *,
        requires_grad: bool = False,
        context: NativeContext | None = None,
    ) -> Self:
        """Copy finite numbers as float32. With ``shape``, they are read in row-major order."""
        array = check.finite_floats("data", data)
        sizes = check.shape([array.shape if shape is None else shape])
        if array.size != math.prod(sizes):
            raise ValueError(
                f"data must have {math.prod(sizes)} values for shape {sizes}, got {array.size}"
            )
        # Into torch's own memory, whose alignment is fixed: BLAS's rounding can depend on that.
        value = torch.from_numpy(array).view(sizes).clone()
        return cls(value.requires_grad_(requires_grad), resolve(context))

    @classmethod
    def zeros(cls, *shape: Shape, context: NativeContext | None = None) -> Self:
        """Zeros that receive no gradient."""
        value = torch.zeros(check.shape(shape), dtype=torch.float32, device="cpu")
        return cls(value, resolve(context))

    @classmethod
    def parameter(cls, *shape: Shape, context: NativeContext | None = None) -> Self:
        """Zeros that receive gradients."""
        value = torch.zeros(check.shape(shape), dtype=torch.float32, device="cpu")
        return cls(value.requires_grad_(), resolve(context))

    @classmethod
    def random(
        cls,
        shape: Shape,
        seed: int,
        scale: float = 1.0,
        *,
        requires_grad: bool = False,
        context: NativeContext | None = None,
    ) -> Self:
        """Uniform values in [-scale, scale). Seeds 2k and 2k + 1 give the same ones."""
        value = _random.uniform(check.shape([shape]), seed, scale)
        return cls(value.requires_grad_(requires_grad), resolve(context))

    @classmethod
    def scalar(cls, value: float, *, context: NativeContext | None = None) -> Self:
        """One value, with shape (1,)."""
        return cls.of(scalars.float32("value", value), context=context)

    @classmethod
    def from_torch(cls, tensor: torch.Tensor, *, context: NativeContext | None = None) -> Self:
        """Wrap a float32 CPU tensor. Memory is shared, and gradients flow across."""
        scalars.instance("tensor", tensor, torch.Tensor)
        if tensor.dtype != torch.float32 or not tensor.is_cpu or tensor.layout != torch.strided:
            raise TypeError(
                "tensor must be dense float32 on the CPU (Tensor.of converts and copies), "
                f"got {tensor.layout} {tensor.dtype} on {tensor.device}"
            )
        if tensor.ndim:
            check.shape(tensor.shape)
        elif not is_trainable(tensor):  # A view of a parameter would not hold its gradient.
            tensor = tensor.view(1)
        return cls(tensor, resolve(context))

    def detach_copy(self) -> Self:
        """A copy outside the graph."""
        return type(self)(self.to_torch().detach().clone(), self._context)

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        clone = type(self)(copy.deepcopy(self._leaf(), memo), self._context)
        clone.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return clone

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self).from_torch, (self._leaf(),), self.__getstate__()

    def __getstate__(self) -> dict[str, Any]:
        return {
            "is_parameter": is_parameter(self),
            "moments": self._storage.moments,
            "overwritten": self._storage.overwritten,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._storage.moments = state["moments"]
        self._storage.overwritten = state.get("overwritten", False)  # Pickles of 0.1.0 lack it.
        if state["is_parameter"]:
            mark_as_parameter(self)

    def _leaf(self) -> torch.Tensor:
        """The very same torch tensor if possible, so that a copied optimizer finds its copy."""
        return self.handle if self.handle.is_leaf else self.handle.detach()
