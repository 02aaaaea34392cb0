"""How a DTensor parameter lies on its mesh, and how its state lies beside it."""

import math
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeGuard

import torch
from torch import Tensor

from basalt_npu._common import torch_private
from basalt_npu._common.torch_private import as_dtensor, sharded_axis, split_factor
from basalt_npu.optim._layout import Entry, Layout

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def dtensor_class() -> "type[DTensor] | None":
    """Its module is slow to import, and until someone has imported it there are no DTensors."""
    return getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)


def is_dtensor(tensor: Tensor) -> "TypeGuard[DTensor]":
    return type(tensor) not in _PLAIN_TYPES and isinstance(tensor, dtensor_class() or ())


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a tensor."""
    return torch_private.arrived(torch_private.local_part(tensor)) if is_dtensor(tensor) else tensor


def is_held_here(param: Tensor) -> bool:
    """False for a DTensor on a mesh that this rank is no part of."""
    return not is_dtensor(param) or param.device_mesh.get_coordinate() is not None


def local_layout(param: Tensor, layout: Layout) -> Layout:
    """The layout of this rank's part of a parameter."""
    if not is_dtensor(param):
        return layout
    return layout.of_shard(local(param).shape if is_held_here(param) else (0,) * param.dim())


def placements_of(param: Any, entry: Entry) -> list[Any]:
    """A state tensor is sharded along the axes that its DTensor parameter is."""
    from torch.distributed.tensor import Replicate

    placements: list[Any] = []
    for placement in param.placements:
        axis = sharded_axis(placement)
        if axis is None or axis not in entry.axes:
            placements.append(Replicate())
        else:
            split = {"split_factor": runs} if (runs := split_factor(placement)) else {}
            kind: Any = type(placement)
            placements.append(kind(entry.axes.index(axis), **split))
    return placements


def place_like(param: Tensor, entry: Entry, mine: Tensor) -> Tensor:
    """Wrap this rank's part of a state tensor, if the parameter is a DTensor."""
    if not is_dtensor(param):
        return mine
    if not is_held_here(param):
        mine = mine.new_zeros(0)
    return as_dtensor(mine, param.device_mesh, placements_of(param, entry), entry.shape)


def copy_into(target: Tensor, saved: Tensor, where: str) -> None:
    """Copy this rank's part of a saved tensor, which is whole or sharded as the target is."""
    if is_dtensor(saved):
        got = (saved.placements, tuple(saved.device_mesh.shape))
        want = (target.placements, tuple(target.device_mesh.shape)) if is_dtensor(target) else None
        if got != want or (is_held_here(target) and local(saved).shape != local(target).shape):
            raise ValueError(
                f"{where} must be {f'whole or placed as {want}' if want else 'whole'}, got {got}. "
                "torch.distributed.checkpoint reshards a state while it loads it"
            )
    elif is_dtensor(target) and is_held_here(target):
        mesh = target.device_mesh
        saved = cut(saved, target.placements, mesh.shape, mesh.get_coordinate() or ())
    if is_held_here(target):
        # The empty part of a tensor that is cut twice can have other sizes than the target's.
        local(target).copy_(local(saved).reshape(local(target).shape))


def cut(
    whole: Tensor, placements: Sequence[Any], sizes: Sequence[int], coordinate: Sequence[int]
) -> Tensor:
    """The part of a tensor that the rank at a coordinate of a mesh of these sizes holds.

    ``fully_shard`` cuts what tensor parallelism has cut already, although its axis of the mesh
    comes first, and notes that as a strided shard. With uneven sizes the order matters, and torch's
    own functions do not follow it in every version.
    """
    axes, last = [sharded_axis(placement) for placement in placements], []
    for dim, axis in enumerate(axes):
        if axis is None:
            continue
        runs = split_factor(placements[dim]) or 1
        later = math.prod(sizes[at] for at in range(dim + 1, len(axes)) if axes[at] == axis)
        if runs == 1:
            whole = _chunk(whole, axis, sizes[dim], coordinate[dim])
        elif runs == later:
            last.append((axis, sizes[dim], coordinate[dim]))
        else:
            parts = (_chunk(whole, axis, runs, run) for run in range(runs))
            whole = torch.cat([_chunk(p, axis, sizes[dim], coordinate[dim]) for p in parts], axis)
    for each in reversed(last):
        whole = _chunk(whole, *each)
    return whole


def _chunk(tensor: Tensor, axis: int, count: int, index: int) -> Tensor:
    """As ``torch.chunk`` cuts, but with empty chunks where that would return too few."""
    length = tensor.shape[axis]
    size = -(-length // count)
    start = min(index * size, length)
    return tensor.narrow(axis, start, min(size, length - start))
