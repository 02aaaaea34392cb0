"""Tensors from basalt's xorshift generator: one draw an element, in row-major order."""

from collections.abc import Sequence

import torch

from basalt_sim.common import scalars

from . import _native


def uniform(shape: Sequence[int], seed: int, scale: float) -> torch.Tensor:
    seed, scale = scalars.seed(seed), scalars.non_negative("scale", scale)
    values = torch.empty(shape, dtype=torch.float32, device="cpu")
    _native.uniform(values.numpy(), seed, scale, torch.get_num_threads())
    return values


def dropout_mask(shape: Sequence[int], seed: int, probability: float) -> torch.Tensor:
    """0 where an element is dropped, and 1 / (1 - probability) where it is kept."""
    mask = torch.empty(shape, dtype=torch.float32, device="cpu")
    _native.dropout_mask(mask.numpy(), seed, probability, torch.get_num_threads())
    return mask
