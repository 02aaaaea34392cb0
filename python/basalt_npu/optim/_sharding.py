"""Turns the tasks of DTensors into tasks of this rank's shards, and adds up their sums."""

import enum
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from basalt_npu._common.torch_private import has_values, sharded_axis
from basalt_npu.optim._agreement import Agreement
from basalt_npu.optim._collectives import Axes, Axis, Term
from basalt_npu.optim._layout import Layout
from basalt_npu.optim._mesh import local, local_layout
from basalt_npu.optim._options import Options
from basalt_npu.optim._phases import Phase
from basalt_npu.optim._task import Shard, Task, subkey


class Role(enum.Enum):
    """What a mesh axis does to a parameter."""

    BATCH = "cuts between its matrices, or between a vector's elements"
    ROWS = "gives each rank some rows"
    COLS = "gives each rank some columns"
    COPIES = "holds copies"


# After each phase: the sums to add up, and along which kinds of axis they are partial.
_PARTIAL_ALONG = {
    Phase.GRADIENT_SUMS: {
        "grad_rows": {Role.COLS},
        "grad_cols": {Role.ROWS},
        "grad_mean": {Role.ROWS, Role.COLS},
    },
    Phase.UPDATE_NORM: {"norm": {Role.BATCH, Role.ROWS, Role.COLS}},
    Phase.MOMENTUM: {
        "res_rows": {Role.COLS},
        "res_cols": {Role.ROWS},
        "res_total": {Role.ROWS, Role.COLS},
        "res_row_total": {Role.ROWS},
    },
}


class Member(NamedTuple):
    """A DTensor parameter. ``task`` is None if this rank has no gradient for it.

    Such a parameter still sends zeros, so that the ranks' all-reduces have one size and can carry
    the news that they disagree. ``label`` is whatever tells it from others of its shape.
    """

    param: Any
    options: Options
    layout: Layout
    label: object
    task: Task | None


class Exchange:
    """What the shards of one step send each other. All ranks of the meshes make one together.

    Attributes:
        tasks: The members' tasks, on this rank's tensors.
        another_rank_raises: Known after the last round.
    """

    def __init__(self, members: Sequence[Member], can_raise: bool, confirmed: set[bytes]) -> None:
        self._axes = Axes(member.param for member in members)
        self._can_raise = can_raise
        self._members = [
            (member, roles, _zero_sums(member, roles))
            for member in members
            for roles in [_roles(member, self._axes)]
        ]
        self._agreement = Agreement(
            {axis: self._describe(axis) for axis in self._axes.all()}, confirmed
        )
        stepping = [(m.task, roles, sums) for m, roles, sums in self._members if m.task]
        grads = _local_gradients([task for task, _, _ in stepping], self._axes)
        self.tasks = [_local_task(*each, grad) for each, grad in zip(stepping, grads, strict=True)]
        self.another_rank_raises = False

    def _describe(self, axis: Axis) -> str:
        parts: list[object] = [self._can_raise]
        for (_, options, layout, label, task), roles, _ in self._members:
            if axis in roles:
                parts += (label, layout.shape, layout.first_col_axis, roles[axis].name, not task)
                parts += (options.bias_correction, options.nonfinite)
        return repr(parts)

    def add_up(self, phase: Phase, raising: bool) -> None:
        """Add up the sums that a phase has left. ``raising`` says that this rank will raise."""
        terms = [
            term
            for member, roles, sums in self._members
            if member.task or phase != Phase.MOMENTUM
            for term in _terms(phase, roles, sums)
        ]
        if phase != Phase.MOMENTUM:
            for axis in self._axes.all():
                if along := [term for term in terms if term.axis is axis]:
                    self._axes.add_up([self._agreement.term(axis), *along])
            self._agreement.check(last=phase == Phase.UPDATE_NORM)
        elif self._can_raise:
            flag = torch.tensor([float(raising)], dtype=torch.float32, device="cpu")
            self._axes.add_up([*terms, *(Term(axis, flag) for axis in self._axes.all())])
            self.another_rank_raises = has_values(flag) and flag.tolist() != [0]
        else:
            self._axes.add_up(terms)


def _roles(member: Member, axes: Axes) -> dict[Axis, Role]:
    roles, first_col_axis = {}, member.layout.first_col_axis
    for axis, placement in zip(axes.of(member.param), member.param.placements, strict=True):
        if axis is None:
            continue
        cut = sharded_axis(placement)
        if cut is None:
            roles[axis] = Role.COPIES
        elif not member.layout.factored or cut < first_col_axis - 1:
            roles[axis] = Role.BATCH
        else:
            roles[axis] = Role.COLS if cut >= first_col_axis else Role.ROWS
    return roles


def _zero_sums(member: Member, roles: dict[Axis, Role]) -> dict[str, Tensor]:
    shapes = local_layout(member.param, member.layout).sums()
    if {Role.ROWS, Role.COLS}.isdisjoint(roles.values()):
        shapes = {"norm": shapes["norm"]}
    sizes = [math.prod(shape) for shape in shapes.values()]
    memory = torch.zeros(sum(sizes), dtype=torch.float32, device=local(member.param).device)
    return dict(zip(shapes, memory.split(sizes), strict=True))


def _local_gradients(tasks: Sequence[Task], axes: Axes) -> list[Tensor]:
    """Each gradient's part for this rank's shard.

    Sequence parallelism leaves the gradients of replicated weights as partial sums. They are added
    up together; any other gradient that lies otherwise than its parameter is redistributed.
    """
    grads, terms = [], []
    for task in tasks:
        param: Any = task.param
        grad: Any = task.grad
        pending = [
            has.is_partial() and has.reduce_op in ("sum", "avg") and wants.is_replicate()
            for has, wants in zip(grad.placements, param.placements, strict=True)
        ]
        layout = tuple(
            has if waits else wants
            for has, wants, waits in zip(grad.placements, param.placements, pending, strict=True)
        )
        mine = local(grad if grad.placements == layout else grad.redistribute(placements=layout))
        if any(pending):
            mine = mine.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
            for axis, placement, waits in zip(axes.of(param), layout, pending, strict=True):
                if waits and axis is not None:
                    if placement.reduce_op == "avg":
                        mine /= axis.group.size()
                    terms.append(Term(axis, mine.view(-1)))
        # A redistributed gradient may be a wrapper that waits for its collective.
        grads.append(mine.wait() if hasattr(mine, "wait") else mine)
    axes.add_up(terms)
    return grads


def _local_task(task: Task, roles: dict[Axis, Role], sums: dict[str, Tensor], grad: Tensor) -> Task:
    # Shards round independently of each other, and copies alike.
    key = task.noise_key - task.state["step"]
    for axis, role in roles.items():
        if role != Role.COPIES:
            key = subkey(key, axis.position)
    whole, layout = task.layout, local_layout(task.param, task.layout)
    state = {entry.key: local(task.state[entry.key]) for entry in layout.state}
    return task._replace(
        param=local(task.param),
        # An empty part of a gradient can have other sizes than the parameter's.
        grad=grad if layout.size else grad.reshape(layout.shape),
        state={"step": task.state["step"], **state},
        layout=layout,
        noise_key=(key + task.state["step"]) % 2**63,
        shard=Shard(whole.rows, whole.cols, whole.size, sums),
    )


def _terms(phase: Phase, roles: dict[Axis, Role], sums: dict[str, Tensor]) -> list[Term]:
    terms = []
    for name, partial in _PARTIAL_ALONG[phase].items():
        # Copies also share every sum that was added up, since two groups of ranks need not add in
        # the same order; and the norm, so that they take one decision on a non-finite gradient.
        if name == "norm" or not partial.isdisjoint(roles.values()):
            terms += [
                Term(axis, sums[name], replicated=role == Role.COPIES)
                for axis, role in roles.items()
                if role == Role.COPIES or role in partial
            ]
    return terms
