"""Adds up many small tensors over the axes of device meshes, with one collective for each axis."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Axis:
    """The ranks along one axis of a mesh that this rank is among, and where their sums travel."""

    group: dist.ProcessGroup
    position: int
    device: torch.device


class Term(NamedTuple):
    """A flat float32 tensor to be replaced with its sum along an axis.

    If ``replicated``, the ranks hold the same values but perhaps for their last bits. All but the
    first then send their values times zero: every rank gets the first one's bits, and NaN where any
    rank had NaN or inf.
    """

    axis: Axis
    values: Tensor
    replicated: bool = False


class Axes:
    """The axes of all meshes in a step. Meshes that have ranks in common share an ``Axis``."""

    def __init__(self, tensors: Iterable[Any]) -> None:
        self._by_ranks: dict[tuple[Any, ...], Axis] = {}
        self._by_mesh: dict[int, list[Axis | None]] = {}
        examples = {id(tensor.device_mesh): tensor for tensor in tensors}
        for tensor in examples.values():
            mesh = tensor.device_mesh
            self._by_mesh[id(mesh)] = [
                self._axis(mesh, dim, tensor.device) for dim in range(mesh.ndim)
            ]
        # Every rank must come to the same order, however it lists its tensors. It runs from the
        # inner axis to the outer one, so that replicas, which are outermost by convention, agree on
        # sums that are complete.
        self._ordered: list[Axis] = []
        for axes in sorted(self._by_mesh.values(), key=lambda axes: (-len(axes), _spans(axes))):
            self._ordered += [a for a in reversed(axes) if a and a not in self._ordered]

    def _axis(self, mesh: Any, dim: int, device: torch.device) -> Axis | None:
        if mesh.size(dim) == 1:
            return None
        group = mesh.get_group(dim)
        # Offloaded shards lie on the host, but an NCCL or HCCL group can send only from its device.
        served = [entry.partition(":")[0] for entry in dist.get_backend_config(group).split(",")]
        if device.type not in served and mesh.device_type in served:
            device = torch.device(mesh.device_type)
        key = (mesh.device_type, *dist.get_process_group_ranks(group))
        return self._by_ranks.setdefault(key, Axis(group, dist.get_rank(group), device))

    def of(self, tensor: Any) -> list[Axis | None]:
        """One entry for each placement of a DTensor; None where the axis has just this rank."""
        return self._by_mesh[id(tensor.device_mesh)]

    def all(self) -> list[Axis]:
        return self._ordered

    def add_up(self, terms: Sequence[Term]) -> None:
        for axis in self._ordered:
            mine = [term for term in terms if term.axis is axis]
            parts = [
                term.values * 0 if term.replicated and axis.position else term.values
                for term in mine
            ]
            sizes = [len(part) for part in parts]
            if sum(sizes):
                # Only a copy from the host can go on while we do: its source is read at once.
                packed = torch.cat([p.to(axis.device, non_blocking=p.is_cpu) for p in parts])
                dist.all_reduce(packed, group=axis.group)
                for term, part in zip(mine, packed.split(sizes), strict=True):
                    term.values.copy_(part)


def _spans(axes: Sequence[Axis | None]) -> list[int]:
    """How far the first and the last rank of each axis lie apart, which all ranks see alike."""
    ranks = [dist.get_process_group_ranks(axis.group) for axis in axes if axis]
    return [max(each) - min(each) for each in ranks]
