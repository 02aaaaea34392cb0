"""The plan for flat partitions, in which each rectangle of each run is a slot."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from basalt_npu.optim import _checks
from basalt_npu.optim._options import Group, Options, read_options
from basalt_npu.optim._partitions import Partitions
from basalt_npu.optim._plan import Inputs, Part, Plan
from basalt_npu.optim._routing import Explanation, Route, route
from basalt_npu.optim._sharding.agreement import Agreement
from basalt_npu.optim._sharding.collectives import Axis
from basalt_npu.optim._sharding.deepspeed import Partition
from basalt_npu.optim._sharding.flat_exchange import CutParameter, FlatExchange
from basalt_npu.optim._signature import new_signature
from basalt_npu.optim._slot import Format, Shard, Slot, subkey
from basalt_npu.optim._state import flat
from basalt_npu.optim._state.flat import Packing, Piece
from basalt_npu.optim._survey import Entry, Place, States
from basalt_npu.optim.engines._protocol import Integers


class _Live(NamedTuple):
    """A piece's weights and state, as they are at the time of asking."""

    piece: Piece
    partition: Tensor
    states: States

    @property
    def param(self) -> Tensor:
        return self.piece.of(self.partition)

    @property
    def state(self) -> Mapping[str, Any]:
        return self.piece.state_in(self.states[self.partition])


class _Member:
    """One partition in a plan. Making it checks the partition, and changes nothing.

    Args:
        row: Its group's place in ``param_groups``, as the step is shown them.

    Attributes:
        entries: One for each piece of ``packing``.
        steps: The step count of each run, as the plan has last seen or written them.
    """

    def __init__(
        self, partition: Partition, names: Partitions, states: States, options: Options, row: int
    ) -> None:
        self.partition, self.options, self.row = partition, options, row
        self.packing = Packing(partition, options.settings)
        self.steps: tuple[int, ...] = ()
        self.entries: list[Entry] = []
        self.routes: list[Route] = []
        weights, pieces = partition.flat, self.packing.pieces
        grad = weights if weights.grad is None else weights.grad
        for piece in pieces:
            run, whole = partition.runs[piece.run], self.packing.layouts[piece.run]
            name = names.describe(partition.group, run.position)
            _checks.check_betas(run.shape, options, name)
            form = Format.contiguous(grad.dtype, piece.layout.shape)
            slot = Slot(_Live(piece, weights, states), form, piece.layout, options.settings, row)
            if run.cuts:  # It gets its sums later, from the plan's exchange.
                shard = Shard(whole.rows, whole.cols, whole.size, {})
                slot = slot._replace(shard=shard, noise_key=subkey(0, piece.rectangle.start))
            self.routes.append(route(slot, type(grad), name))
            place = Place(row, run.position)
            self.entries.append(Entry(weights, place, name, whole, slot, self.routes[-1].engine))
        self._shapes = [piece.layout.shape for piece in pieces]
        self._strides = [Format.contiguous(grad.dtype, shape).strides for shape in self._shapes]
        self._offsets = np.array([piece.offset for piece in pieces], np.int64)

    def gradients(self) -> tuple[Iterator[Tensor], Integers]:
        """Each piece's part of the partition's gradient, and their addresses."""
        grad = self.partition.flat.grad
        assert grad is not None
        offsets = (self._offsets + int(grad.storage_offset())).tolist()
        parts = map(grad.as_strided, self._shapes, self._strides, offsets)
        return parts, grad.data_ptr() + self._offsets * grad.element_size()

    def cut_parameters(self, first: int) -> Iterator[CutParameter]:
        """Those that lie on several ranks, if the entries start at this place of the plan."""
        pieces = enumerate(self.packing.pieces, first)
        for index, mine in itertools.groupby(pieces, lambda each: each[1].run):
            if (run := self.partition.runs[index]).cuts:
                rectangles = {at: piece.rectangle for at, piece in mine}
                layout = self.packing.layouts[index]
                yield CutParameter(run, layout, self.options.settings, self.row, rectangles)


class FlatPlan(Plan):
    """Checks and binds the partitions that the groups hold, and gives them their states."""

    def __init__(
        self,
        partitions: Partitions,
        groups: Sequence[Group],
        states: States,
        options: Sequence[Options],
        outline: object,
        agreement: Agreement,
    ) -> None:
        listed = [(row, param) for row, group in enumerate(groups) for param in group["params"]]
        for _, param in listed:
            _check(param, partitions)
        self._members = [
            _Member(partitions.found[id(param)], partitions, states, options[row], row)
            for row, param in listed
        ]
        for member, state in [(each, _state_of(each, states)) for each in self._members]:
            live = states.setdefault(member.partition.flat, {})
            for key in flat.KEYS - state.keys():
                live.pop(key, None)
            member.steps = tuple(map(int, state["steps"]))
            live.update(state, step=int(state["step"]), steps=member.steps)

        entries = [entry for member in self._members for entry in member.entries]
        exchange = self._exchange(options, agreement)
        for at, shard in exchange.shards.items() if exchange else ():
            slot = entries[at].slot
            entries[at].slot = slot and slot._replace(shard=shard)
        # The counts of all runs are one array. A run's first piece speaks for all of them.
        starts = np.cumsum([0, *(len(member.steps) for member in self._members)])
        self._spans = list(itertools.starmap(slice, itertools.pairwise(starts)))
        self._steps = np.array([step for each in self._members for step in each.steps], np.int64)
        self._run_of = np.array(
            [
                start + piece.run
                for start, member in zip(starts, self._members, strict=False)
                for piece in member.packing.pieces
            ],
            np.int64,
        )
        self._is_first = np.diff(self._run_of, prepend=-1) != 0
        for entry, is_first in zip(entries, self._is_first, strict=True):
            entry.counts_skips = is_first
        super().__init__(entries, self._steps[self._run_of].tolist(), states, outline, exchange)
        self._signature = new_signature(flat.TENSOR_KEYS)
        for _, param in listed:
            self._signature.add(param, states[param], param.grad, None)

    def _exchange(self, options: Sequence[Options], agreement: Agreement) -> FlatExchange | None:
        cut: list[CutParameter] = []
        first = 0
        for member in self._members:
            cut += member.cut_parameters(first)
            first += len(member.entries)
        partition = self._members[0].partition
        can_raise = any(each.settings.nonfinite == "raise" for each in options)
        if not (cut or (can_raise and partition.ranks.size() > 1)):
            return None
        axis = Axis.of(partition.ranks, partition.flat.device, partition.accelerator)
        return FlatExchange(cut, axis, partition.flat.device, can_raise, agreement)

    def _read(self, params: list[Tensor]) -> Inputs | None:
        read = self._signature.read(params, self.states)
        if read is None or not read[1].all():
            return None
        if any(self.states[m.partition.flat].get("steps") is not m.steps for m in self._members):
            return None
        parts, addresses = zip(*map(_Member.gradients, self._members), strict=True)
        return Inputs(list(itertools.chain(*parts)), np.concatenate(addresses), held=read[2])

    def write_counts(self, part: Part) -> None:
        is_first = self._is_first[part.places]
        self._steps[self._run_of[part.places[is_first]]] = part.steps[is_first]
        largest = []
        for member, span in zip(self._members, self._spans, strict=True):
            state, steps = self.states.get(member.partition.flat, {}), self._steps[span]
            if state.get("steps") is member.steps:  # Counts that someone else has set stay.
                state["steps"] = member.steps = tuple(steps.tolist())
            largest.append(steps.max())
        self._signature.set_steps(self.states, np.arange(len(largest)), np.array(largest))


def _check(param: Tensor, partitions: Partitions) -> None:
    if id(param) not in partitions.found:
        raise ValueError(
            f"CAME: under DeepSpeed ZeRO the groups must hold only its partitions, got another "
            f"tensor of shape {tuple(param.shape)}. Add all groups before deepspeed.initialize"
        )
    if param.grad is None or not param.grad.is_contiguous():
        raise ValueError(
            "CAME: each of DeepSpeed's partitions must have a contiguous gradient, but one does "
            "not. Call the engine's step(), not the optimizer's"
        )
    _checks.check_gradient(param, param.grad, "a partition")


def _state_of(member: _Member, states: States) -> dict[str, Any]:
    state = states.get(member.partition.flat) or {}
    if flat.KEYS.isdisjoint(state):
        return member.packing.new_state()
    return member.packing.checked(state)


@torch.no_grad()
def explain_partitions(partitions: Partitions) -> Explanation:
    """The route of each parameter that this rank has a slot for: that of its largest piece."""
    routes = Explanation()
    for partition in partitions.found.values():
        member = _Member(partition, partitions, {}, read_options(partitions.group_of(partition)), 0)
        pairs = zip(member.packing.pieces, member.routes, strict=True)
        for index, mine in itertools.groupby(pairs, lambda pair: pair[0].run):
            _, found = max(mine, key=lambda pair: pair[0].layout.size)
            name = partitions.name(partition.group, partition.runs[index].position)
            routes.append(found._replace(name=name))
    return routes
