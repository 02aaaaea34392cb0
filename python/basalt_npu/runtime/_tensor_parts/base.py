"""A tensor's context, shape and lifetime."""

import weakref
from collections.abc import Sequence

import torch
from typing_extensions import Self

from .._autograd import Origin, origin_of
from .._context import NativeContext
from .._storage import Storage


class TensorBase:
    __slots__ = ("__weakref__", "_context", "_storage")

    def __init__(
        self,
        value: torch.Tensor,
        context: NativeContext | None = None,
        inputs: "Sequence[TensorBase]" = (),
    ) -> None:
        """For the runtime's own use. ``inputs`` are those of the operator that gave ``value``."""
        if context is None:
            raise TypeError("make a tensor with Tensor.of, zeros, parameter, random or from_torch")
        origin = origin_of(value, list(map(TensorBase._origin, inputs)))
        self._storage = Storage(context, value, origin)
        self._context = context
        if not inputs and is_trainable(value):
            mark_as_parameter(self)

    @property
    def context(self) -> NativeContext:
        """The context that owns this tensor."""
        return self._context

    @property
    def handle(self) -> torch.Tensor:
        """The torch tensor that holds the values and the gradient.

        It has this tensor's shape, unless it is a 0-d parameter that ``from_torch`` has wrapped.
        """
        value = self._storage.value
        if value is None:
            owner = "tensor" if self._context.is_open else "tensor's context"
            raise RuntimeError(f"the {owner} is closed")
        return value

    def to_torch(self) -> torch.Tensor:
        """A torch tensor of the same shape. Memory is shared, and gradients flow across."""
        value = self.handle
        return value if value.ndim else value.view(1)

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each axis."""
        return tuple(self.handle.shape) or (1,)

    @property
    def rank(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return self.handle.numel()

    @property
    def requires_grad(self) -> bool:
        """True for a parameter, and for a result through which gradients can reach one."""
        return self.handle.requires_grad

    def close(self) -> None:
        """Release the memory early. A graph keeps whatever it still needs."""
        self._storage.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        if self._storage.value is None:
            return "Tensor[closed]"
        return f"Tensor{list(self.shape)}[requires_grad={self.requires_grad}]"

    def _origin(self) -> Origin:
        return self._storage.origin


_parameters: weakref.WeakSet[TensorBase] = weakref.WeakSet()


def is_trainable(value: torch.Tensor) -> bool:
    """Whether autograd accumulates a gradient in ``value``."""
    return value.requires_grad and value.is_leaf


def mark_as_parameter(tensor: TensorBase) -> None:
    """Count ``tensor`` as a parameter for good, so that freezing or closing it hides nothing."""
    _parameters.add(tensor)


def is_parameter(tensor: TensorBase) -> bool:
    """Whether ``tensor`` was made trainable, or torch's ``requires_grad_`` has made it so since."""
    try:
        return tensor in _parameters or is_trainable(tensor.handle)
    except RuntimeError:  # It is closed.
        return False
