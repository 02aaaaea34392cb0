"""Seeds, and tensors from basalt's xorshift generator: one draw an element, in row-major order."""

import itertools
from collections.abc import Sequence

import torch

from basalt_sim.common import scalars

from . import _native

# 2^64 over the golden ratio.
GOLDEN_SEED = 0x9E3779B97F4A7C15

# One count for the process, so that a program's layers differ, and are the same in each run.
_unseeded = itertools.count()


def split_mix(stream: int, index: int) -> int:
    """Value ``index`` of SplitMix64. Unlike xorshift, it keeps no likeness between two seeds."""
    x = (stream + (index + 1) * GOLDEN_SEED) % 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31


def layer_seed(seed: int | None, offset: int = 0) -> int:
    """A given seed plus Java's offset for this layer. Without one, a seed that no other gets."""
    return split_mix(0, next(_unseeded)) if seed is None else scalars.seed(seed) + offset


def part_seed(seed: int | None, offset: int) -> int | None:
    """The ``seed`` argument for one part of a module."""
    return None if seed is None else scalars.seed(seed) + offset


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
