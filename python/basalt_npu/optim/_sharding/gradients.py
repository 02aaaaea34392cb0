"""Gradients that lie otherwise than their parameters, and need collectives of their own.

Sequence parallelism leaves the gradients of replicated weights as partial sums. They are added up
together; any other such gradient is redistributed.
"""

from collections.abc import Sequence, Set
from typing import Any

import torch
from torch import Tensor

from basalt_npu.optim._sharding.collectives import Axes, Axis, Round, Term
from basalt_npu.optim._sharding.mesh import local
from basalt_npu.optim._slot import Format


def is_misplaced(param: Any) -> bool:
    return param.grad is not None and param.grad.placements != param.placements


def placed_format(param: Any) -> Format:
    """The format that :func:`place` gives a parameter's gradient."""
    dtype = torch.float32 if any(_partial_sums(param)) else param.grad.dtype
    return Format.contiguous(dtype, local(param).shape)


def _partial_sums(param: Any) -> list[bool]:
    return [
        has.is_partial() and has.reduce_op in ("sum", "avg") and wants.is_replicate()
        for has, wants in zip(param.grad.placements, param.placements, strict=True)
    ]


def place(params: Sequence[Any], axes: Axes, broken: Set[Axis]) -> list[Tensor]:
    """Each gradient's part for this rank's shard.

    Args:
        broken: The axes along which the ranks disagree, so that a collective would not match.
    """
    grads, terms = [], []
    for param in params:
        grad, partial = param.grad, _partial_sums(param)
        placements = tuple(
            has if waits else wants
            for has, wants, waits in zip(grad.placements, param.placements, partial, strict=True)
        )
        mine = torch.zeros_like(
            local(param), dtype=placed_format(param).dtype, memory_format=torch.contiguous_format
        )
        grads.append(mine)
        if grad.placements != placements:
            if not broken.isdisjoint(axes.of(param)):
                continue
            grad = grad.redistribute(placements=placements)
        mine.copy_(local(grad).reshape(mine.shape))
        for axis, placement, waits in zip(axes.of(param), placements, partial, strict=True):
            if waits and axis is not None:
                if placement.reduce_op == "avg":
                    mine /= axis.group.size()
                terms.append(Term(axis, mine.view(-1)))
    for axis in axes.all():
        if axis not in broken:
            Round(axis, terms).add_up()
    return grads
