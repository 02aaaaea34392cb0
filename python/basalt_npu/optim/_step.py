"""Running a planned step, and committing each batch as soon as it has run."""

from collections.abc import Callable, MutableMapping, Sequence

import torch
from torch import Tensor

from basalt_npu._common.signals import deferred_signals
from basalt_npu.optim._checks import Group, describe
from basalt_npu.optim._layout import STATE_KEYS
from basalt_npu.optim._phases import PHASES_WITH_SUMS, Phase
from basalt_npu.optim._plan import Plan
from basalt_npu.optim._task import State, Task
from basalt_npu.optim.engines.protocol import Batch, finish

_MOST_NAMES = 3


class Step:
    """Takes a planned step. However it ends, each parameter has taken all of its step or none."""

    def __init__(
        self, plan: Plan, groups: list[Group], states: MutableMapping[Tensor, State]
    ) -> None:
        self._plan, self._groups, self._states = plan, groups, states
        self._to_raise_for: list[Task] = []

    def run(self) -> None:
        exchange = self._plan.exchange

        def reduce(phase: Phase) -> None:
            assert exchange is not None
            exchange.add_up(phase, raising=bool(self._to_raise_for))
            # Now the ranks are known to agree, and a round is left to tell them if this one raises.
            if phase == Phase.UPDATE_NORM:
                self._run_whole_parameters()

        if exchange is None:
            self._run_whole_parameters()
        else:
            self._run(self._plan.shards, reduce)
        if self._to_raise_for or (exchange is not None and exchange.another_rank_raises):
            raise FloatingPointError(
                f"CAME: non-finite gradient or state for {self._names()}. Such a parameter and its "
                "state are unchanged; the others have taken their step"
            )

    def _run_whole_parameters(self) -> None:
        for batch in self._plan.whole:
            self._run([batch], None)

    def _run(self, batches: Sequence[Batch], reduce: Callable[[Phase], None] | None) -> None:
        """Run batches side by side, phase by phase, so that they share each ``reduce``."""
        runs = [batch.run() for batch in batches]
        with deferred_signals():
            if reduce is not None:
                for phase in PHASES_WITH_SUMS:
                    for run in runs:
                        next(run)
                    reduce(phase)
            for batch, run in zip(batches, runs, strict=True):
                self._commit(batch.tasks, finish(run))

    def _commit(self, tasks: Sequence[Task], skipped: Sequence[int]) -> None:
        """Count the steps that were taken and those that were skipped, and store new states."""
        if skipped:
            left_out = set(skipped)
            for task in (tasks[index] for index in skipped):
                group = self._groups[task.group_index]
                group["nonfinite_count"] = group.get("nonfinite_count", 0) + 1
                if task.options.nonfinite == "raise":
                    self._to_raise_for.append(task)
            tasks = [task for index, task in enumerate(tasks) if index not in left_out]
        changed = [task.param for task in tasks]
        for task in tasks:
            task.state["step"] += 1
        for task in tasks if self._plan.states else ():
            if new := self._plan.states.get((task.group_index, task.position)):
                param = self._groups[task.group_index]["params"][task.position]
                # The dict stays, since a wrapper may hold it and keep entries of its own there.
                live = self._states.setdefault(param, {})
                for key in STATE_KEYS - new.keys():
                    live.pop(key, None)
                live.update(new, step=task.state["step"])
                changed.append(param)
        # Autograd cannot see a write through a raw pointer.
        torch.autograd.graph.increment_version(changed)

    def _names(self) -> str:
        places = sorted((task.group_index, task.position) for task in self._to_raise_for)
        names = [describe(self._groups[group], group, at) for group, at in places[:_MOST_NAMES]]
        more = f" and {len(places) - _MOST_NAMES} more" if len(places) > _MOST_NAMES else ""
        return ", ".join(names) + more or "a parameter on another rank"
