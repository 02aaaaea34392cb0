"""Checks on where operands live: their devices, and whether they can be updated in place."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from basalt_sim.contract import ARRAYS, OP, Array, Operands

WRITTEN = ("param_in", "r_in", "c_in")


def check_devices(x: Operands) -> None:
    """All tensors are dense and on one device. Scalars may also be on the host, as numbers are."""
    device = x.param_in.device
    for name, value in zip(Operands._fields, x, strict=True):
        if not isinstance(value, Tensor):
            continue
        if value.layout != torch.strided:
            raise TypeError(f"{OP}: {name} must be a dense tensor, got layout {value.layout}")
        if value.device != device and (name in ARRAYS or not value.is_cpu):
            raise ValueError(
                f"{OP}: {name} must be on param_in's device {device}, got {value.device}"
            )


def check_in_place(x: Operands) -> None:
    """What is written is writable, and shares no byte with itself or with another operand."""
    if isinstance(x.param_in, Tensor):
        if _are_plainly_disjoint(x):
            return
        device = x.param_in.device
        arrays = {
            name: _footprint(value)
            for name, value in zip(Operands._fields, x, strict=True)
            if isinstance(value, Tensor) and value.device == device and value.numel()
        }
    else:
        arrays = {
            k: v for k, v in zip(Operands._fields, x, strict=True) if isinstance(v, np.ndarray)
        }
    for name in WRITTEN:
        if (written := arrays.pop(name, None)) is None:
            continue
        flags = written.flags
        if not flags.writeable:
            raise ValueError(f"{OP}_: {name} must be writable, got a read-only array")
        if not flags.c_contiguous and _overlaps_itself(
            written.shape, written.strides, written.itemsize
        ):
            raise ValueError(
                f"{OP}_: {name} is updated in place, so its elements must not share memory; "
                f"got shape {written.shape} with byte strides {written.strides}"
            )
        for other, array in arrays.items():
            if np.shares_memory(written, array):
                raise ValueError(
                    f"{OP}_: {name} is updated in place, so it must not overlap {other}"
                )


def _are_plainly_disjoint(x: Operands) -> bool:
    """The usual case, decided quickly: contiguous tensors in separate ranges of memory."""
    spans = []
    for value in x:
        if isinstance(value, Tensor):
            if not value.is_contiguous():
                return False
            spans.append((value.data_ptr(), value.nbytes))
    end = 0
    for start, size in sorted(spans):
        if start < end:
            return False
        end = start + size
    return True


def _footprint(tensor: Tensor) -> Array:
    """An array over the tensor's addresses, which may be a device's: it must never be read."""
    size = tensor.element_size()
    interface: dict[str, Any] = {
        "version": 3,
        "data": (tensor.data_ptr(), False),
        "shape": tuple(tensor.shape),
        "strides": tuple(stride * size for stride in tensor.stride()),
        "typestr": f"|V{size}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def _overlaps_itself(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> bool:
    """True unless each axis steps over all that the finer axes cover, as in every slice."""
    covered = itemsize
    for stride, size in sorted(zip(map(abs, strides), shape, strict=True)):
        if size > 1 and stride < covered:
            return True
        covered += stride * (size - 1)
    return False
