"""How a DTensor parameter lies on its mesh, and how its state lies beside it."""

import sys
from typing import TYPE_CHECKING, Any, TypeGuard

from torch import Tensor

from basalt_npu._common.torch_private import as_dtensor, cut, sharded_axis
from basalt_npu.optim._layout import Entry, Layout

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


def is_dtensor(tensor: Tensor) -> "TypeGuard[DTensor]":
    # The module is slow to import, and until someone has imported it there are no DTensors.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a tensor. Gradients must be off."""
    return tensor.to_local() if is_dtensor(tensor) else tensor


def is_held_here(param: Tensor) -> bool:
    """False for a DTensor on a mesh that this rank is no part of."""
    return not is_dtensor(param) or param.device_mesh.get_coordinate() is not None


def local_layout(param: Tensor, layout: Layout) -> Layout:
    """The layout of this rank's part of a parameter."""
    if not is_dtensor(param):
        return layout
    return layout.of_shard(local(param).shape if is_held_here(param) else (0,) * param.dim())


def place_like(param: Tensor, entry: Entry, mine: Tensor) -> Tensor:
    """Wrap this rank's part of a state tensor, sharded along the axes that the parameter is."""
    if not is_dtensor(param):
        return mine
    from torch.distributed.tensor import Replicate

    placements: list[Any] = []
    for placement in param.placements:
        axis = sharded_axis(placement)
        if axis is None or axis not in entry.axes:
            placements.append(Replicate())
        else:
            split = {k: getattr(placement, k) for k in ("split_factor",) if hasattr(placement, k)}
            kind: Any = type(placement)
            placements.append(kind(entry.axes.index(axis), **split))
    if not is_held_here(param):
        mine = mine.new_zeros(0)
    return as_dtensor(mine, param.device_mesh, placements, entry.shape)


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
        for dim, placement in enumerate(target.placements):
            if sharded_axis(placement) is not None:
                saved = cut(saved, placement, mesh.size(dim), mesh.get_local_rank(dim))
    if is_held_here(target):
        # The empty part of a tensor that is cut twice can have other sizes than the target's.
        local(target).copy_(local(saved).reshape(local(target).shape))
