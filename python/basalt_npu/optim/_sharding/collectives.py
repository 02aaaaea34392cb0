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

    @classmethod
    def of(cls, group: dist.ProcessGroup, lying: torch.device, own: torch.device) -> "Axis":
        """The axis for tensors that are ``lying`` on one device, in a job whose ``own`` may differ.

        Offloaded shards lie on the host, but an NCCL or HCCL group can send only from its device.
        """
        served = [entry.partition(":")[0] for entry in dist.get_backend_config(group).split(",")]
        device = own if lying.type not in served and own.type in served else lying
        return cls(group, dist.get_rank(group), device)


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
        key = (mesh.device_type, *dist.get_process_group_ranks(group))
        return self._by_ranks.setdefault(
            key, Axis.of(group, device, torch.device(mesh.device_type))
        )

    def of(self, tensor: Any) -> list[Axis | None]:
        """One entry for each placement of a DTensor; None where the axis has just this rank."""
        return self._by_mesh[id(tensor.device_mesh)]

    def all(self) -> list[Axis]:
        return self._ordered


class Round:
    """One all-reduce along one axis, with a buffer that serves every step.

    Args:
        terms: Those along other axes are left out.

    Attributes:
        header: Floats that travel in front of the terms. The caller fills and reads them.
    """

    def __init__(self, axis: Axis, terms: Sequence[Term], header_size: int = 0) -> None:
        self._axis, self.terms = axis, [term for term in terms if term.axis is axis]
        sizes = [header_size, *(len(term.values) for term in self.terms)]
        self._packed = torch.zeros(sum(sizes), dtype=torch.float32, device=axis.device)
        self.header, *self._parts = self._packed.split(sizes)

    def add_up(self) -> None:
        if not len(self._packed):
            return
        for term, part in zip(self.terms, self._parts, strict=True):
            # Only a copy from the host can go on while we do: its source is read at once.
            part.copy_(term.values, non_blocking=term.values.is_cpu)
            if term.replicated and self._axis.position:
                part.mul_(0)
        dist.all_reduce(self._packed, group=self._axis.group)
        for term, part in zip(self.terms, self._parts, strict=True):
            term.values.copy_(part)


def _spans(axes: Sequence[Axis | None]) -> list[int]:
    """How far the first and the last rank of each axis lie apart, which all ranks see alike."""
    ranks = [dist.get_process_group_ranks(axis.group) for axis in axes if axis]
    return [max(each) - min(each) for each in ranks]
