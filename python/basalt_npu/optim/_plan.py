"""Planning a step: every check is made and every engine chosen, and nothing is written."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from basalt_npu.optim import _checks, _mesh, _seeds, engines
from basalt_npu.optim._checks import Group
from basalt_npu.optim._layout import STATE_KEYS, Layout, Shape, layout_of
from basalt_npu.optim._options import Options, OptionsReader
from basalt_npu.optim._routine import is_routine
from basalt_npu.optim._sharding import Exchange, Member
from basalt_npu.optim._task import State, Task
from basalt_npu.optim.engines import cpu
from basalt_npu.optim.engines.protocol import Batch, NothingToCompute
from basalt_npu.optim.state import fit_for_a_step, new_state

Place = tuple[int, int]


@dataclass
class History:
    """What an optimizer remembers beside its groups and state.

    Attributes:
        shapes: The shapes of the parameters when they were added.
        unsettled_seeds: By group, the rounding seeds with which no step has been taken.
        confirmed: See ``Agreement``.
        positions: By ``id``, where each parameter was last seen in its group.
        readers: By group, what reads its options.
    """

    shapes: Counter[Shape] = field(default_factory=Counter)
    unsettled_seeds: dict[int, int] = field(default_factory=dict)
    confirmed: set[bytes] = field(default_factory=set)
    positions: dict[int, int] = field(default_factory=dict)
    readers: dict[int, OptionsReader] = field(default_factory=lambda: defaultdict(OptionsReader))


class Plan:
    """The batches of one step, and what is to be stored once they have run.

    Args:
        only: The group and position of the one parameter to step; by default, all of them.

    Attributes:
        whole: The batches of whole parameters.
        shards: The batches of shards, which run side by side and send their sums by ``exchange``.
        states: The states of the tasks that do not hold the optimizer's own, by place.
        seeds: By group, the rounding seeds that are new.
    """

    def __init__(
        self,
        groups: list[Group],
        states: Mapping[Tensor, State],
        history: History,
        only: Place | None = None,
    ) -> None:
        self.whole: list[Batch] = []
        self.shards: list[Batch] = []
        self.exchange: Exchange | None = None
        self.states: dict[Place, State] = {}
        self.seeds: dict[int, int] = {}
        self._groups, self._live, self._history, self._only = groups, states, history, only
        self._options: dict[int, Options] = {}
        self._corrected: dict[tuple[int, int, bool], Options] = {}
        self._seen: set[int] = set()
        self._has_new_states = False

        quick: list[Task] = []
        others: list[Place] = []
        for group_index in range(len(groups)) if only is None else only[:1]:
            self._collect(group_index, quick, others)
        batches, declined = cpu.take_as_they_are(quick)
        self.whole += batches
        if others or declined:
            self._check_and_route(sorted([*others, *(task[-2:] for task in declined)]))

    def _collect(self, group_index: int, quick: list[Task], others: list[Place]) -> None:
        """Sort a group's parameters into those that the extension may check, and the others.

        With hundreds of small tensors, checking each in Python would take longer than stepping it.
        """
        group = self._groups[group_index]
        options = self._options[group_index] = self._history.readers[group_index].read(group)
        seed = self._seed(group_index)
        may_be_quick = engines.starts_with_cpu(options.backend) and options.can_step_matrices
        is_plain = seed is None and not options.bias_correction
        params, seen, states = group["params"], self._seen, self._live
        layouts: dict[Shape, Layout] = {}
        for position in range(len(params)) if self._only is None else self._only[1:]:
            param = params[position]
            # Tied weights may be listed twice, but have one gradient and take one step.
            if id(param) in seen:
                continue
            seen.add(id(param))
            grad = param.grad
            if grad is None:
                if self._only is None and _mesh.is_dtensor(param) and param.requires_grad:
                    others.append((group_index, position))
                continue
            state = states.get(param)
            if not (may_be_quick and state and type(state.get("step")) is int):
                others.append((group_index, position))
                continue
            layout = layouts.get(shape := param.shape)
            if layout is None:
                layout = layout_of(shape, options.factoring, options.momentum_dtype)
                layouts[shape] = layout
            if is_plain:
                fields = (param, grad, state, options, layout, 0, None, group_index, position)
                quick.append(tuple.__new__(Task, fields))
            else:
                quick.append(self._task(param, grad, state, layout, group_index, position, seed))

    def _seed(self, group_index: int) -> int | None:
        """The seed of a group's rounding noise, or None if it rounds nothing at random."""
        group, options = self._groups[group_index], self._options[group_index]
        if not options.stochastic_rounding:
            narrow = options.momentum_dtype != torch.float32
            return _seeds.fixed_seed(group_index) if narrow else None
        seed: int | None = self.seeds.get(group_index, group.get("rounding_seed"))
        unsettled = self._history.unsettled_seeds.get(group_index)
        if group_index not in self.seeds and seed in (None, unsettled):
            drawn = _seeds.draw_seed() if seed is None else seed
            seed = self.seeds[group_index] = _seeds.settle_seed(group, group_index, drawn)
        assert seed is not None
        return _seeds.stream_of(group, group_index, seed)

    def _task(
        self,
        param: Tensor,
        grad: Tensor,
        state: State,
        layout: Layout,
        group_index: int,
        position: int,
        seed: int | None,
    ) -> Task:
        options, steps = self._options[group_index], state["step"]
        if options.bias_correction and steps >= 0:
            kind = (group_index, steps, layout.factored)
            if kind not in self._corrected:
                self._corrected[kind] = options.corrected(steps, layout.factored)
            options = self._corrected[kind]
        key = 0 if seed is None else (seed + (position << 32) + steps) % 2**63
        fields = (param, grad, state, options, layout, key, None, group_index, position)
        return tuple.__new__(Task, fields)

    def _check_and_route(self, places: list[Place]) -> None:
        whole: list[Task] = []
        members: list[Member] = []
        devices = set()
        for group_index, position in places:
            group, options = self._groups[group_index], self._options[group_index]
            param = group["params"][position]
            layout = layout_of(param.shape, options.factoring, options.momentum_dtype)
            if _mesh.is_dtensor(param) and not (layout.size and _mesh.is_held_here(param)):
                continue
            task = None if param.grad is None else self._checked(group_index, position, layout)
            devices.add(param.device.type)
            if _mesh.is_dtensor(param):
                names = group.get("param_names", ())
                label = names[position] if position < len(names) else self._only
                members.append(Member(param, options, layout, label, task))
            elif task:
                whole.append(task)
        if self._has_new_states:
            _checks.check_not_flattened(self._groups, self._history.shapes)
        _checks.check_not_captured(devices)

        if empty := [task for task in whole if not task.layout.size]:
            self.whole.append(NothingToCompute(empty))
        self.whole += self._route(task for task in whole if task.layout.size)
        if members:
            can_raise = any(options.nonfinite == "raise" for options in self._options.values())
            self.exchange = Exchange(members, can_raise, self._history.confirmed)
            self.shards = self._route(self.exchange.tasks)

    def _checked(self, group_index: int, position: int, layout: Layout) -> Task:
        group, options = self._groups[group_index], self._options[group_index]
        param, name = group["params"][position], _checks.describe(group, group_index, position)
        live = self._live.get(param)
        if live and is_routine(param, live, layout):
            _checks.check_parameter(param, options, name)
            engines.check_backend(options.backend, param, param.grad, name)
            seed = self._seed(group_index)
            return self._task(param, param.grad, live, layout, group_index, position, seed)
        _checks.check_gradient(param, param.grad, name)
        _checks.check_parameter(param, options, name)
        engines.check_backend(options.backend, _mesh.local(param), _mesh.local(param.grad), name)
        if not live or STATE_KEYS.isdisjoint(live):
            state = new_state(param, layout)
            self._has_new_states = True
        else:
            state = fit_for_a_step(live, param, layout, name)
        if state is not live or _mesh.is_dtensor(param):
            self.states[group_index, position] = state
        seed = self._seed(group_index)
        return self._task(param, param.grad, state, layout, group_index, position, seed)

    @staticmethod
    def _route(tasks: Iterable[Task]) -> list[Batch]:
        """Offer each task to its back end's engines in turn, until one takes it."""
        by_backend: dict[str, list[Task]] = {}
        for task in tasks:
            by_backend.setdefault(task.options.backend, []).append(task)
        batches: list[Batch] = []
        for backend, declined in by_backend.items():
            for name in engines.BACKENDS[backend].engines:
                if declined:
                    taken, declined = engines.load(name).prepare(declined)
                    batches += taken
            assert not declined, "check_backend has refused what the last engine cannot take"
        return batches
