"""A plan: the programs that step some parameters, kept for as long as nothing changes."""

import abc
import itertools
import operator
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from basalt_npu._common import torch_private
from basalt_npu.optim import engines
from basalt_npu.optim._options import Group, Numbers, Options
from basalt_npu.optim._phases import Phase
from basalt_npu.optim._sharding import mesh
from basalt_npu.optim._sharding.agreement import Agreement
from basalt_npu.optim._sharding.exchange import Exchange, MeshExchange, ShardedParameter
from basalt_npu.optim._signature import new_signature
from basalt_npu.optim._slot import Slot
from basalt_npu.optim._survey import Entry, Place, States, expected_dtype
from basalt_npu.optim.engines import _staging
from basalt_npu.optim.engines._protocol import Gradients, Integers, Program, between_writes

_REQUIRES_GRAD, _GRAD = operator.attrgetter("requires_grad"), operator.attrgetter("grad")


class Inputs(NamedTuple):
    """One step's gradient and its address for each entry of a plan.

    Attributes:
        held: Keeps the weights and the states alive while their addresses are in use.
    """

    gradients: list[Tensor | None]
    addresses: Integers
    held: list[Tensor]


class Part:
    """One program of a plan, and what the host knows of its counts.

    Attributes:
        places: The entries that its slots belong to.
        has_table: Whether the counts are on the device, so that the host learns of skips late.
        is_settled: Whether ``steps`` and ``skips`` are known to be the program's own.
    """

    def __init__(
        self, program: Program, entries: dict[int, Entry], steps: list[int], has_table: bool
    ) -> None:
        self.program, self.has_table, self.is_settled = program, has_table, True
        self._places, self.places = list(entries), np.array(list(entries), np.int64)
        self.steps, self.skips = np.array(steps, np.int64), np.zeros(len(steps), np.int64)
        self._params = [entry.param for entry in entries.values()]
        slots = [entry.slot for entry in entries.values() if entry.slot]
        self.raises = any(slot.settings.nonfinite == "raise" for slot in slots)
        self._has_dtensors = mesh.is_dtensor(self._params[0]) and slots[0].shard is not None
        self.is_empty = not slots[0].whole_sizes[2]
        self._has_gradient = np.zeros(len(steps), bool)

    def load(self, inputs: Inputs, numbers: Sequence[Numbers]) -> bool:
        """Give the program its inputs, unless it has no gradient. Return whether it has one."""
        addresses = inputs.addresses[self.places]
        self._has_gradient = addresses != 0
        if not self._has_gradient.any():
            return False
        tensors = list(map(inputs.gradients.__getitem__, self._places))
        self.program.load(Gradients(tensors, addresses), numbers)
        return True

    def run(self, first: Phase, last: Phase) -> None:
        self.is_settled = False
        if last == Phase.PARAMETER:  # Autograd cannot see a write through a raw pointer.
            changed = list(itertools.compress(self._params, self._has_gradient.tolist()))
            if self._has_dtensors:
                changed += list(map(torch_private.local_part, changed))
            torch.autograd.graph.increment_version(changed)
        if self.has_table and last >= Phase.MOMENTUM:  # A launch may fail after another has run.
            with between_writes():
                self.program.run(first, last)
        else:
            self.program.run(first, last)

    def count(self, wait: bool) -> Integers:
        """Bring ``steps`` up to date after a step. Return how many skips are new for each slot."""
        steps, skips = self.program.counts(wait)
        new_skips, self.skips = skips - self.skips, skips.copy()
        self.is_settled = wait or not self.has_table
        if self.is_settled:
            self.steps = steps.copy()
        else:  # The host has not counted the replays of a graph, whose skips may be among these.
            self.steps = np.maximum(self.steps + self._has_gradient - new_skips, 0)
        return new_skips


class Plan(abc.ABC):
    """Binds the slots of some entries, whose states must be in ``states`` by now.

    Args:
        steps: The step count of each entry.
        outline: What the plan has assumed about the groups. It is only compared.
        misplaced: The places whose gradients need collectives before they can be read.

    Attributes:
        whole: The parts of whole parameters.
        shards: The parts of shards, which run side by side and send their sums by ``exchange``.
        misplaced: Like ``shards``, for gradients that need collectives first.
        devices: Those other than the host.
    """

    def __init__(
        self,
        entries: list[Entry],
        steps: Sequence[int],
        states: States,
        outline: object,
        exchange: Exchange | None,
        misplaced: Collection[int] = (),
    ) -> None:
        self.entries, self.states, self._outline, self.exchange = entries, states, outline, exchange
        self.devices = {e.slot.param.device for e in entries if e.slot} - {torch.device("cpu")}
        self._is_recording = torch_private.is_recording()
        self.whole: list[Part] = []
        self.shards: list[Part] = []
        self.misplaced: list[Part] = []
        self._bind(steps, set(misplaced))

    @property
    def parts(self) -> list[Part]:
        return [*self.whole, *self.shards, *self.misplaced]

    def read(self, params: list[Tensor], states: States, outline: object) -> Inputs | None:
        """This step's inputs; or None if anything has changed that the plan depends on."""
        if outline != self._outline or states is not self.states:
            return None
        if self.devices and torch_private.is_recording() != self._is_recording:
            return None  # An engine may decline what a dispatch mode could not see.
        return self._read(params)

    @abc.abstractmethod
    def _read(self, params: list[Tensor]) -> Inputs | None:
        """The inputs, unless a parameter, its gradient's format or its state has changed."""

    @abc.abstractmethod
    def write_counts(self, part: Part) -> None:
        """Write a part's step counts into the states."""

    def _bind(self, counts: Sequence[int], misplaced: set[int]) -> None:
        """Make one program for the slots that share an engine and a device."""
        kinds: dict[tuple[Any, ...], dict[int, Slot]] = defaultdict(dict)
        for at, entry in enumerate(self.entries):
            if (slot := entry.slot) is None:
                continue
            is_empty = not slot.whole_sizes[2]
            name = engines.FALLBACK if is_empty else entry.engine
            is_staged = not is_empty and _staging.needs_copies(engines.load(name), slot)
            parts = "misplaced" if at in misplaced else "shards" if slot.shard else "whole"
            kinds[name, is_staged, parts, slot.param.device, is_empty][at] = slot
        for (name, is_staged, parts, *_), slots in kinds.items():
            engine, places = engines.load(name), list(slots)
            for batch in _staging.batches(slots) if is_staged else [places]:
                entries = {at: self.entries[at] for at in batch}
                steps = [counts[at] for at in batch]
                mine = [slots[at] for at in batch]
                if is_staged:
                    staged = _staging.Staged(engine, mine, steps)
                    part = Part(staged, entries, steps, staged.has_table)
                else:
                    part = Part(engine.bind(mine, steps), entries, steps, engine.has_table)
                getattr(self, parts).append(part)


class ParameterPlan(Plan):
    """The plan for the entries of a survey, each of which is one of the optimizer's parameters."""

    def __init__(
        self,
        entries: list[Entry],
        groups: Sequence[Group],
        states: States,
        options: Sequence[Options],
        only: Place | None,
        outline: object,
        agreement: Agreement,
    ) -> None:
        self._dtensors = [e.param for e in entries if mesh.is_dtensor(e.param)]
        self._sending = self._which_send()
        exchange = self._exchange(entries, groups, options, only, agreement)
        steps = [states[entry.param]["step"] if entry.slot else 0 for entry in entries]
        misplaced = exchange.misplaced if exchange else ()
        super().__init__(entries, steps, states, outline, exchange, misplaced)
        self._signature = new_signature()
        for entry in entries:
            param, grad = entry.param, entry.param.grad
            if entry.slot is None:
                self._signature.add(param, None, None, None)
            elif grad is None:
                dtype_of = torch.empty(0, dtype=expected_dtype(param), device="cpu")
                self._signature.add(param, states[param], param, dtype_of)
            else:
                self._signature.add(param, states[param], grad, None)

    def _read(self, params: list[Tensor]) -> Inputs | None:
        if self._dtensors and self._which_send() != self._sending:
            return None
        inputs = self._signature.read(params, self.states)
        return inputs and Inputs(*inputs)

    def write_counts(self, part: Part) -> None:
        self._signature.set_steps(self.states, part.places, part.steps)

    def _which_send(self) -> list[bool]:
        """For each DTensor, whether it has a gradient here or may have one on another rank."""
        grads = map(operator.is_not, map(_GRAD, self._dtensors), itertools.repeat(None))
        return list(map(operator.or_, map(_REQUIRES_GRAD, self._dtensors), grads))

    def _exchange(
        self,
        entries: list[Entry],
        groups: Sequence[Group],
        options: Sequence[Options],
        only: Place | None,
        agreement: Agreement,
    ) -> MeshExchange | None:
        sending = set(map(id, itertools.compress(self._dtensors, self._sending)))
        sharded = {}
        for at, entry in enumerate(entries):
            if id(entry.param) in sending and entry.layout and entry.layout.size:
                group, position = entry.place
                names, row = groups[group].get("param_names", ()), group if only is None else 0
                label = names[position] if position < len(names) else only
                settings = options[row].settings
                sharded[at] = ShardedParameter(entry.param, entry.layout, settings, row, label)
            elif entry.slot and entry.slot.shard:
                entry.slot = None  # It is frozen.
        if not sharded:
            return None
        can_raise = any(each.settings.nonfinite == "raise" for each in options)
        exchange = MeshExchange(sharded, can_raise, agreement)
        for at, shard in exchange.shards.items():
            if slot := entries[at].slot:
                entries[at].slot = slot._replace(shard=shard, noise_key=exchange.noise_keys[at])
        return exchange
