"""Moves operands between NumPy and torch, without a copy where the layout allows."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from basalt_sim.contract import DTYPES, SCALARS, Array, Operands


def dense(tensor: Tensor) -> Tensor:
    """Return the tensor, or a copy, such that its memory holds its values in row-major order.

    torch negates lazily: the memory of ``z.conj().imag`` holds the opposite of its values.
    """
    return tensor.resolve_neg().contiguous()


def to_array(tensor: Tensor) -> Array:
    """Return a host tensor's values as an array."""
    tensor = tensor.detach().resolve_neg()
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(DTYPES["bfloat16"])
    return tensor.numpy()


def to_tensor(array: Array) -> Tensor:
    """Return an array's values as a contiguous host tensor."""
    array = np.require(np.asarray(array), requirements=["C", "A", "W"])
    if array.dtype == DTYPES["bfloat16"]:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def all_tensors(x: Operands) -> Operands:
    """Give the scalars and ``global_shape`` the form and device that the torch op takes."""
    device = x.param_in.device
    changed = {
        name: _vector(getattr(x, name), torch.float32, device)
        for name in SCALARS
        if getattr(x, name) is not None
    }
    if isinstance(x.global_shape, (tuple, list)):
        changed["global_shape"] = torch.cat(
            [_vector(size, torch.int64, device) for size in x.global_shape]
        )
    elif x.global_shape is not None:
        changed["global_shape"] = _vector(x.global_shape, torch.int64, device)
    return Operands(*[changed.get(name, getattr(x, name)) for name in Operands._fields])


def _vector(value: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    if isinstance(value, (np.ndarray, np.generic)):
        value = torch.tensor(value.tolist(), dtype=dtype)
    if isinstance(value, Tensor):
        return value.to(device, dtype).reshape(-1)
    return torch.full((1,), value, dtype=dtype, device=device)
