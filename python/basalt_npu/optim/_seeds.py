"""Where each group's stream of rounding noise starts."""

import zlib
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist

from basalt_npu._common.torch_private import is_faking
from basalt_npu.optim._task import subkey

# How many groups of each kind have been given a seed for the job that this process is a rank of.
_seeded_in_this_job: Counter[int] = Counter()
# The seeds from here to 2^63 stand for such a count.
_COUNTS = 2**63 - 2**32


def has_other_ranks() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def draw_seed() -> int:
    """A new group's seed. It stands only until :func:`settle_seed` is asked."""
    if has_other_ranks() or is_faking():
        return 0
    return int(torch.randint(2**63 - 1, (), device="cpu"))


def settle_seed(group: Mapping[str, Any], group_index: int, drawn: int) -> int:
    """The seed with which a group takes its first step.

    Replicas must round alike, ranks are often seeded differently, and an optimizer cannot know
    which ranks hold replicas of a plain tensor. So in a job of several ranks the seed follows from
    what all of them share: the group, and how many like it have come before.

    Only that count is stored, and :func:`stream_of` adds the rest. So it is the same for
    all ranks of a ``ZeroRedundancyOptimizer``, which saves the groups of one rank for all of them.
    """
    if not has_other_ranks():
        return drawn
    kind = _kind(group, group_index)
    _seeded_in_this_job[kind] += 1
    return _COUNTS + _seeded_in_this_job[kind]


def stream_of(group: Mapping[str, Any], group_index: int, seed: int) -> int:
    """The start of the stream that a group's stored seed stands for."""
    return seed if seed < _COUNTS else subkey(_kind(group, group_index), seed - _COUNTS)


def _kind(group: Mapping[str, Any], group_index: int) -> int:
    first_shape = [tuple(param.shape) for param in group["params"][:1]]
    return zlib.crc32(repr((group_index, first_shape)).encode())


def fixed_seed(group_index: int) -> int:
    """The seed of a group that rounds only its momentum at random."""
    return subkey(0, group_index)
