"""Indexing by NumPy's rules, and indices that are stored as float32."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from .basic import at_least_1d, copy

# From here on, float32 no longer tells neighbouring integers apart.
EXACT_INTEGERS = 2**24


def index(x: Tensor, key: tuple[Any, ...]) -> Tensor:
    """``x[key]``, where an array in ``key`` holds integers or is a mask."""
    # A stand-in without memory, so that NumPy decides what is valid and words the errors.
    shape = np.broadcast_to(False, x.shape)[key].shape
    if 0 in shape:
        raise IndexError(f"the index must select at least one element, got shape {shape}")
    if all(map(_torch_can_view, key)):
        return at_least_1d(copy(x[key]))
    positions = np.zeros(shape, np.int64)
    for size, coordinates in zip(x.shape, np.indices(x.shape, sparse=True), strict=True):
        positions = positions * size + np.broadcast_to(coordinates, x.shape)[key]
    # Unlike torch's own indexing, this adds up a repeated element's gradients in a fixed order.
    return x.reshape(-1).index_select(0, torch.from_numpy(positions.ravel())).view(shape or (1,))


def read_indices(name: str, values: Tensor, start: int, stop: int) -> Tensor:
    """Turn float32 whole numbers in [start, stop) into int64."""
    array = values.numpy(force=True)
    low, high = array.min(), array.max()
    stop = min(stop, EXACT_INTEGERS)
    if low < start or high >= stop:
        raise IndexError(f"{name} must be in [{start}, {stop}), got {low if low < start else high}")
    if not (whole := np.floor(array) == array).all():
        raise ValueError(f"{name} must be whole numbers, got {array[~whole][0]}")
    return torch.from_numpy(array.astype(np.int64, order="C"))


def _torch_can_view(part: object) -> bool:
    if isinstance(part, slice):
        return part.step is None or part.step > 0
    return type(part) is int or part is None or part is Ellipsis
