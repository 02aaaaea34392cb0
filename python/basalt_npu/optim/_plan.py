"""A plan: the programs that step some parameters, kept for as long as nothing changes."""

import itertools
import operator
from collections import defaultdict
from collections.abc import Sequence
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
from basalt_npu.optim._sharding.exchange import Exchange, ShardedParameter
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
        self.is_sharded, self.is_empty = slots[0].shard is not None, not slots[0].whole_sizes[2]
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
            if self.is_sharded:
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


class Plan:
    """Binds the slots of a survey. The new states of its entries must be in ``states`` by now.

    Args:
        outline: What the plan has assumed about the groups. It is only compared.

    Attributes:
        whole: The parts of whole parameters.
        shards: The parts of shards, which run side by side and send their sums by ``exchange``.
        misplaced: Like ``shards``, for gradients that need collectives first.
        devices: Those other than the host.
    """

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
        self.entries, self.states, self._outline = entries, states, outline
        self._dtensors = [e.param for e in entries if mesh.is_dtensor(e.param)]
        self._sending = self._which_send()
        self.exchange = self._exchange(groups, options, only, agreement)
        self.devices = {slot.param.device for slot in self._slots().values()} - {
            torch.device("cpu")
        }
        self._is_recording = torch_private.is_recording()

        self.whole: list[Part] = []
        self.shards: list[Part] = []
        self.misplaced: list[Part] = []
        self._bind()
        self.signature = new_signature()
        for entry in entries:
            param, grad = entry.param, entry.param.grad
            if entry.slot is None:
                self.signature.add(param, None, None, None)
            elif grad is None:
                dtype_of = torch.empty(0, dtype=expected_dtype(param), device="cpu")
                self.signature.add(param, states[param], param, dtype_of)
            else:
                self.signature.add(param, states[param], grad, None)

    @property
    def parts(self) -> list[Part]:
        return [*self.whole, *self.shards, *self.misplaced]

    def read(self, params: list[Tensor], states: States, outline: object) -> Inputs | None:
        """This step's inputs; or None if anything has changed that the plan depends on."""
        if outline != self._outline or states is not self.states:
            return None
        if self.devices and torch_private.is_recording() != self._is_recording:
            return None  # An engine may decline what a dispatch mode could not see.
        if self._dtensors and self._which_send() != self._sending:
            return None
        inputs = self.signature.read(params, states)
        return inputs and Inputs(*inputs)

    def _which_send(self) -> list[bool]:
        """For each DTensor, whether it has a gradient here or may have one on another rank."""
        grads = map(operator.is_not, map(_GRAD, self._dtensors), itertools.repeat(None))
        return list(map(operator.or_, map(_REQUIRES_GRAD, self._dtensors), grads))

    def _slots(self) -> dict[int, Slot]:
        return {at: entry.slot for at, entry in enumerate(self.entries) if entry.slot}

    def _exchange(
        self,
        groups: Sequence[Group],
        options: Sequence[Options],
        only: Place | None,
        agreement: Agreement,
    ) -> Exchange | None:
        sending = set(map(id, itertools.compress(self._dtensors, self._sending)))
        sharded = {}
        for at, entry in enumerate(self.entries):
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
        exchange = Exchange(sharded, can_raise, agreement)
        for at, shard in exchange.shards.items():
            if slot := self.entries[at].slot:
                self.entries[at].slot = slot._replace(
                    shard=shard, noise_key=exchange.noise_keys[at]
                )
        return exchange

    def _bind(self) -> None:
        """Make one program for the slots that share an engine and a device."""
        misplaced = set(self.exchange.misplaced if self.exchange else ())
        kinds: dict[tuple[Any, ...], dict[int, Slot]] = defaultdict(dict)
        for at, slot in self._slots().items():
            is_empty = not slot.whole_sizes[2]
            name = engines.FALLBACK if is_empty else self.entries[at].engine
            is_staged = not is_empty and _staging.needs_copies(engines.load(name), slot)
            parts = "misplaced" if at in misplaced else "shards" if slot.shard else "whole"
            kinds[name, is_staged, parts, slot.param.device, is_empty][at] = slot
        for (name, is_staged, parts, *_), slots in kinds.items():
            engine, places = engines.load(name), list(slots)
            for batch in _staging.batches(slots) if is_staged else [places]:
                entries = {at: self.entries[at] for at in batch}
                steps = [self.states[entry.param]["step"] for entry in entries.values()]
                mine = [slots[at] for at in batch]
                if is_staged:
                    staged = _staging.Staged(engine, mine, steps)
                    part = Part(staged, entries, steps, staged.has_table)
                else:
                    part = Part(engine.bind(mine, steps), entries, steps, engine.has_table)
                getattr(self, parts).append(part)
