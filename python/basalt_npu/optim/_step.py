"""Taking a step: find or make the plan, then load, run and commit each of its parts."""

import contextlib
import itertools
import operator
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from basalt_npu._common import torch_private
from basalt_npu._common.signals import deferred_signals
from basalt_npu.optim import _capture
from basalt_npu.optim._flat_plan import FlatPlan
from basalt_npu.optim._layout import STATE_KEYS
from basalt_npu.optim._options import Group, Numbers, Options, OptionsReader
from basalt_npu.optim._partitions import Partitions
from basalt_npu.optim._phases import Phase
from basalt_npu.optim._plan import Inputs, ParameterPlan, Part, Plan
from basalt_npu.optim._sharding.agreement import Agreement
from basalt_npu.optim._sharding.exchange import MeshExchange
from basalt_npu.optim._skips import Skips
from basalt_npu.optim._survey import Entry, Place, States, Surveyor
from basalt_npu.optim.engines._protocol import Gradients, between_writes

_PARAMS = operator.itemgetter("params")


class Stepper:
    """Keeps an optimizer's plans: one for ``step``, and one for each ``step_parameter``.

    DeepSpeed ZeRO shows ``step`` its partitions in turns, and each turn has a plan of its own.
    """

    def __init__(self) -> None:
        self.surveyor = Surveyor()
        self.partitions = Partitions()
        # By the place of the one parameter that is stepped, or the id of the first partition.
        self._plans: dict[Place | int | None, Plan] = {}
        # A graph points into its plan and its tensors, and moves the counts without the host.
        self._captured: list[tuple[Plan, list[Tensor]]] = []
        self._readers: dict[int, OptionsReader] = defaultdict(OptionsReader)
        self._agreement = Agreement()
        self._skips = Skips()

    def step(self, groups: list[Group], states: States, only: Place | None) -> None:
        """Step all parameters that have a gradient, or only one."""
        if only is None:
            options = [self._readers[index].read(group) for index, group in enumerate(groups)]
            lists = list(map(_PARAMS, groups))
        else:
            options = [self._readers[only.group].read(groups[only.group])]
            lists = [[groups[only.group]["params"][only.position]]]
        params = list(itertools.chain.from_iterable(lists))
        outline = (
            [(settings, numbers.can_step_matrices) for settings, numbers in options],
            list(map(len, lists)),
            torch_private.is_faking(),
        )
        plan = self._plans.get(self._key(params, only))
        inputs = plan and plan.read(params, states, outline)
        if plan and inputs:
            raising = self._run(plan, inputs, groups, options)
        else:
            _capture.check_not_capturing(params, options)
            plan = None  # The old plan's memory is free before the new one takes its own.
            self.settle(groups, only)
            self._plans.pop(self._key(params, only), None)
            with self._new_plan(groups, states, options, outline, only) as plan:
                inputs = plan.read(params, states, outline)
                assert inputs is not None, "a plan must fit the step that it was made for"
                self._plans[self._key(params, only)] = plan
                raising = self._run(plan, inputs, groups, options)
        self._skips.report(raising)

    def _key(self, params: list[Tensor], only: Place | None) -> Place | int | None:
        return id(params[0]) if only is None and self.partitions.found else only

    @contextlib.contextmanager
    def _new_plan(
        self,
        groups: list[Group],
        states: States,
        options: Sequence[Options],
        outline: object,
        only: Place | None,
    ) -> Iterator[Plan]:
        """Check and plan, for a block that takes the plan's first step."""
        if only is None:
            self.partitions.look(groups, states)
        is_flat = only is None and bool(self.partitions.found)
        entries = [] if is_flat else self.surveyor.survey(groups, states, options, only)
        agreement = self._agreement
        with _new_states(entries, states):
            # What a plan keeps must be writable outside inference mode too.
            with torch.inference_mode(False), torch.no_grad():
                plan = (
                    FlatPlan(self.partitions, groups, states, options, outline, agreement)
                    if is_flat
                    else ParameterPlan(entries, groups, states, options, only, outline, agreement)
                )
            yield plan

    def settle(self, groups: list[Group], only: Place | None = None) -> None:
        """Wait for the counts on devices: all of them, or those that one parameter may be in."""
        if only is None:
            plans = list(self._plans.values())
        else:
            plans = [self._plans[key] for key in (None, only) if key in self._plans]
        for plan, _ in self._captured:
            plans.append(plan)
            for part in plan.parts:
                part.is_settled = False
        for plan in plans:
            for part in plan.parts:
                if not part.is_settled:
                    self._commit(plan, part, groups, wait=True)

    def finish(self, groups: list[Group]) -> None:
        """Make the counts in states and groups exact, and warn of the skips that this shows."""
        self.settle(groups)
        self._skips.report(False)

    def forget_plans(self) -> None:
        """Let go of all plans, and of the old states that captured ones have kept."""
        self._plans.clear()
        self._captured.clear()

    def _run(
        self, plan: Plan, inputs: Inputs, groups: list[Group], options: Sequence[Options]
    ) -> bool:
        """Take the step. Return whether another rank raises for a non-finite gradient."""
        numbers = [each.numbers for each in options]
        if _capture.is_captured(plan, inputs, options):
            self._captured.append((plan, inputs.held))
            for part in plan.whole:
                if part.load(inputs, numbers):
                    part.run(Phase.GRADIENT_SUMS, Phase.PARAMETER)
            return False
        try:
            if plan.exchange is None:
                self._run_whole(plan, inputs, groups, numbers)
                return False
            with deferred_signals():
                self._run_shards(plan, inputs, groups, numbers)
            return plan.exchange.another_rank_raises
        except BaseException:
            # Its programs may be in the middle of a step, and hold gradients.
            self._plans = {key: each for key, each in self._plans.items() if each is not plan}
            with contextlib.suppress(RuntimeError):  # The device itself may have failed.
                for part in plan.parts:
                    if not part.is_settled:
                        self._commit(plan, part, groups, wait=True)
            raise

    def _run_whole(
        self, plan: Plan, inputs: Inputs, groups: list[Group], numbers: Sequence[Numbers]
    ) -> None:
        for part in plan.whole:
            if part.load(inputs, numbers):
                with deferred_signals():
                    part.run(Phase.GRADIENT_SUMS, Phase.PARAMETER)
                    self._commit(plan, part, groups, wait=part.raises)

    def _run_shards(
        self, plan: Plan, inputs: Inputs, groups: list[Group], numbers: Sequence[Numbers]
    ) -> None:
        """Run the parts of shards side by side, so that they share each all-reduce."""
        exchange = plan.exchange
        assert exchange is not None

        def run(parts: list[Part], phase: Phase) -> list[Part]:
            for part in parts:
                part.run(phase, phase)
            return parts

        def start(parts: list[Part]) -> list[Part]:
            return run([part for part in parts if part.load(inputs, numbers)], Phase.GRADIENT_SUMS)

        exchange.begin(inputs.addresses, numbers)
        if isinstance(exchange, MeshExchange) and inputs.addresses[exchange.misplaced].any():
            misplaced = [at for at in exchange.misplaced if inputs.addresses[at]]
            # The first round shows whether all ranks have these gradients. If they are needed for
            # its sums, it runs twice.
            runs_twice = exchange.has_gradient_sums(misplaced)
            parts = [] if runs_twice else start(plan.shards)
            exchange.add_up(Phase.GRADIENT_SUMS)
            placed = Gradients.of(exchange.place_gradients(misplaced))
            inputs.addresses[misplaced] = placed.addresses
            for at, gradient in zip(misplaced, placed.tensors, strict=True):
                inputs.gradients[at] = gradient
            parts += start(plan.misplaced + plan.shards if runs_twice else plan.misplaced)
            if runs_twice:
                exchange.add_up(Phase.GRADIENT_SUMS, again=True)
        else:
            parts = start(plan.shards)
            exchange.add_up(Phase.GRADIENT_SUMS)
        run(parts, Phase.UPDATE_NORM)
        exchange.add_up(Phase.UPDATE_NORM)
        # Now the ranks are known to agree, and a round is left to tell them if this one raises.
        with between_writes():
            self._run_whole(plan, inputs, groups, numbers)
            run(parts, Phase.MOMENTUM)
            exchange.add_up(Phase.MOMENTUM, raising=self._skips.will_raise)
            for part in run(parts, Phase.PARAMETER):
                self._commit(plan, part, groups, wait=part.raises)

    def _commit(self, plan: Plan, part: Part, groups: list[Group], wait: bool) -> None:
        """Write a part's counts into the states and the groups."""
        new_skips = part.count(wait)
        plan.write_counts(part)
        for at in np.flatnonzero(new_skips).tolist():
            self._skips.add(plan.entries[part.places[at]], int(new_skips[at]), groups)


@contextlib.contextmanager
def _new_states(entries: Sequence[Entry], states: States) -> Iterator[None]:
    """Put the entries' new states in place, and take back those that then take no step."""
    replaced = []
    try:
        for entry in entries:
            if (new := entry.new_state) is not None:
                old = states.get(entry.param)
                replaced.append((entry.param, None if old is None else dict(old), new["step"]))
                # The dict stays, since a wrapper may hold it and keep entries of its own there.
                live = states.setdefault(entry.param, {})
                for key in STATE_KEYS - new.keys():
                    live.pop(key, None)
                live.update(new)
                entry.new_state = None
        yield
    finally:
        for param, old, steps in replaced:
            if states[param].get("step") == steps:
                states[param].clear()
                states[param].update(old or {})
                if old is None:
                    del states[param]
