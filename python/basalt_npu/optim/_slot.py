"""What lasts from step to step of one parameter, as an engine is given it."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from basalt_npu._common.torch_private import has_own_dispatch, is_lazy_value
from basalt_npu.optim._layout import Layout, Shape
from basalt_npu.optim._options import Settings


class Tensors(Protocol):
    """Where a slot's tensors are found.

    They are looked up when they are needed. A plan that held them would keep their memory from
    being freed when a trainer offloads the model or the state.
    """

    @property
    def param(self) -> Tensor:
        """This rank's weights."""

    @property
    def state(self) -> Mapping[str, Any]:
        """Has a contiguous tensor for each entry of the slot's layout, on the weights' device."""


class Held(NamedTuple):
    """Tensors that belong to the slot itself."""

    param: Tensor
    state: Mapping[str, Any]


class Format(NamedTuple):
    """How the elements of a tensor lie in memory. The stride of an axis of length 1 is arbitrary.

    Attributes:
        is_plain: Whether the memory holds the values, which it does not for a tensor subclass with
            operators of its own, or where torch has only noted a negation.
    """

    dtype: torch.dtype
    strides: Shape
    is_plain: bool = True

    @classmethod
    def of(cls, tensor: Tensor) -> "Format":
        is_plain = not (has_own_dispatch(tensor) or is_lazy_value(tensor))
        return cls(tensor.dtype, tensor.stride(), is_plain)

    @classmethod
    def contiguous(cls, dtype: torch.dtype, shape: Shape) -> "Format":
        return cls(dtype, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))))

    def is_contiguous(self, shape: Shape) -> bool:
        """Whether a tensor of this shape and format is contiguous."""
        pairs = zip(shape, self.strides, self.contiguous(self.dtype, shape).strides, strict=True)
        return 0 in shape or all(size == 1 or has == wants for size, has, wants in pairs)


class Shard(NamedTuple):
    """The size of a shard's whole parameter, and the flat float32 sums that the shards add up.

    ``sums`` is zeroed before each step, keeps its addresses, and always has ``norm``. It has the
    others of ``Layout.sums`` if other shards hold other rows or columns of the same matrices.
    """

    global_rows: int
    global_cols: int
    global_size: int
    sums: dict[str, Tensor]


class Slot(NamedTuple):
    """One parameter's place in a plan, or one shard's. It has no gradient, count or rate.

    Attributes:
        grad: The format that each of its gradients has. Only their addresses change.
        group: Its row in the numbers that each step brings.
        noise_key: 63 bits that make the shards of one parameter round independently; 0 for a whole
            parameter. An engine hashes this with the step count, the bits of the update's norm and
            the element's place. So replicas round alike, and no seed has to be stored.
    """

    tensors: Tensors
    grad: Format
    layout: Layout
    settings: Settings
    group: int
    noise_key: int = 0
    shard: Shard | None = None

    @property
    def param(self) -> Tensor:
        """This rank's weights. Keep the slot or an address, never the tensor."""
        return self.tensors.param

    @property
    def state(self) -> Mapping[str, Any]:
        """This rank's state. Keep the slot or addresses, never the tensors."""
        return self.tensors.state

    @property
    def whole_sizes(self) -> tuple[int, int, int]:
        """The rows, columns and elements of the parameter, of which the slot may be a shard."""
        if shard := self.shard:
            return shard.global_rows, shard.global_cols, shard.global_size
        return self.layout.rows, self.layout.cols, self.layout.size


def subkey(key: int, index: int) -> int:
    """A 63-bit key for part number ``index`` of a random stream (SplitMix64's output function)."""
    mask = 2**64 - 1
    x = (key + (index + 1) * 0x9E3779B97F4A7C15) & mask
    x = ((x ^ (x >> 30)) * 0xBF58476D1CE4E5B9) & mask
    x = ((x ^ (x >> 27)) * 0x94D049BB133111EB) & mask
    return (x ^ (x >> 31)) >> 1
