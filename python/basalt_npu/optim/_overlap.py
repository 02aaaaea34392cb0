"""Finds tensors that share memory. Engines step tensors in any order, and at the same time."""

import types
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from basalt_npu._common.torch_private import has_own_dispatch, has_values
from basalt_npu.optim._sharding import mesh


def find_overlap(tensors: Sequence[Tensor]) -> tuple[int, int] | None:
    """The positions of two tensors that have a byte in common, if there are such."""
    spans = sorted((*_span(tensor), position) for position, tensor in enumerate(tensors))
    reaching: list[tuple[int, int]] = []  # The ends and positions of those that began before.
    for start, end, position in spans:
        reaching = [each for each in reaching if each[0] > start]
        for _, other in reaching:
            if _share_memory(tensors[other], tensors[position]):
                return min(other, position), max(other, position)
        reaching.append((end, position))
    return None


class Neighbours:
    """Where some parameters were last seen, for plans that step only one of them."""

    def __init__(self, params: Sequence[Tensor]) -> None:
        self._params = params
        self._starts, self._ends = np.array([_span(each) for each in params], np.int64).T.copy()

    def overlapping(self, position: int) -> list[int]:
        """The positions of the others that have a byte in common with this one."""
        param = self._params[position]
        start, end = self._starts[position], self._ends[position] = _span(param)
        near = np.flatnonzero((self._starts < end) & (self._ends > start)).tolist()
        return [
            other
            for other in near
            if self._params[other] is not param and _share_memory(param, self._params[other])
        ]


def _span(tensor: Tensor) -> tuple[int, int]:
    """The address of the first byte and that after the last; (0, 0) where there is no memory."""
    tensor = mesh.local(tensor)
    if is_lazy(tensor) or tensor.layout is not torch.strided:
        return 0, 0
    if has_own_dispatch(tensor) or not has_values(tensor) or not tensor.untyped_storage().nbytes():
        return 0, 0
    start = tensor.data_ptr()
    if tensor.is_contiguous():  # So is every empty tensor.
        return (start, start + tensor.nbytes) if tensor.nbytes else (0, 0)
    last = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return start, start + (last + 1) * tensor.element_size()


def _share_memory(first: Tensor, second: Tensor) -> bool:
    """The columns of one buffer have spans that overlap, and yet no element in common."""
    first, second = mesh.local(first), mesh.local(second)
    if first.device != second.device or (0, 0) in (_span(first), _span(second)):
        return False
    return bool(np.shares_memory(_outline(first), _outline(second)))


def _outline(tensor: Tensor) -> npt.NDArray[Any]:
    """An array at the tensor's addresses, which may be a device's. It must never be read."""
    interface = {
        "version": 3,
        "data": (tensor.data_ptr(), True),
        "typestr": f"|V{tensor.element_size()}",
        "shape": tuple(tensor.shape),
        "strides": tuple(stride * tensor.element_size() for stride in tensor.stride()),
    }
    return np.asarray(types.SimpleNamespace(__array_interface__=interface))
