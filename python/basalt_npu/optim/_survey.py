"""The one checking path: looks at some parameters, and makes a slot for each that can step."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from basalt_npu.optim import _checks
from basalt_npu.optim._layout import STATE_KEYS, Layout, Shape, State, layout_of
from basalt_npu.optim._options import Group, Options
from basalt_npu.optim._overlap import Neighbours, find_overlap
from basalt_npu.optim._routing import Explanation, Route, route
from basalt_npu.optim._sharding import gradients, mesh
from basalt_npu.optim._slot import Format, Shard, Slot
from basalt_npu.optim._state.live import check_values, checked_state, new_state

States = dict[Tensor, State]


class Place(NamedTuple):
    """Where a parameter stands in ``param_groups``."""

    group: int
    position: int


def every_place(groups: Sequence[Group]) -> list[Place]:
    return [
        Place(group_index, position)
        for group_index, group in enumerate(groups)
        for position in range(len(group["params"]))
    ]


class _Live(NamedTuple):
    """A parameter and the optimizer's state for it, as they are at the time of asking."""

    whole: Tensor
    states: States

    @property
    def param(self) -> Tensor:
        return mesh.local(self.whole)

    @property
    def state(self) -> Mapping[str, Any]:
        state = self.states[self.whole]
        if not mesh.is_dtensor(self.whole):
            return state
        return {key: mesh.local(state[key]) for key in state.keys() & STATE_KEYS - {"step"}}


@dataclass
class Entry:
    """A parameter in a plan, or a part of one in a flat partition.

    Attributes:
        layout: That of the whole parameter; None if this rank has nothing to do with it.
        slot: None if the plan cannot step it, as for a parameter that has never had a gradient.
        new_state: A state that is to replace the live one, if there is none or it has another form.
        counts_skips: False for a part of a parameter whose skips another entry reports.
    """

    param: Tensor
    place: Place
    name: str
    layout: Layout | None = None
    slot: Slot | None = None
    engine: str = ""
    new_state: State | None = None
    counts_skips: bool = True


@dataclass
class Surveyor:
    """Checks parameters, and remembers what keeps a check of one from costing as much as of all.

    Attributes:
        added_shapes: The shapes of the parameters when they were added.
    """

    added_shapes: Counter[Shape] = field(default_factory=Counter)
    _vetted: dict[int, list[int]] = field(default_factory=dict)
    _places: dict[int, tuple[int, Place]] = field(default_factory=dict)
    _neighbours: Neighbours | None = None

    def locate(self, groups: Sequence[Group], param: Tensor, group: Group) -> Place:
        """Find a parameter in the group that is said to hold it."""
        for is_fresh in (False, True):
            if is_fresh:
                self._index(groups)
            _, place = self._places.get(id(param), (0, Place(len(groups), 0)))
            # The list marks a group: load_state_dict replaces the dicts, but not the lists.
            params = groups[place.group]["params"] if place.group < len(groups) else []
            there = params[place.position] if place.position < len(params) else None
            if params is group["params"] and there is param:
                return place
        raise ValueError(
            "CAME: group must be the one of this optimizer's param_groups that holds p, "
            f"but it is not for this p of shape {tuple(param.shape)}"
        )

    def _index(self, groups: Sequence[Group]) -> None:
        places = every_place(groups)
        params = [groups[group]["params"][position] for group, position in places]
        self._neighbours = Neighbours(params) if params else None
        self._places = {id(params[at]): (at, places[at]) for at in reversed(range(len(places)))}

    def survey(
        self,
        groups: Sequence[Group],
        states: States,
        options: Sequence[Options],
        only: Place | None,
    ) -> list[Entry]:
        """Check all parameters, or only one. This changes nothing in the optimizer.

        Args:
            options: Those of each group; or with ``only``, of its group alone.
        """
        entries = [
            Entry(groups[at.group]["params"][at.position], at, _name(groups, at))
            for at in (every_place(groups) if only is None else [only])
        ]
        any_gradient = any(entry.param.grad is not None for entry in entries)
        seen = set()
        for entry in entries:
            # Tied weights may be listed twice, but have one gradient and take one step.
            if (
                id(entry.param) in seen
                or is_lazy(entry.param)
                or not mesh.is_held_here(entry.param)
            ):
                continue
            seen.add(id(entry.param))
            row = entry.place.group if only is None else 0
            settings = options[row].settings
            entry.layout = layout_of(entry.param.shape, settings.factoring, settings.momentum_dtype)
            if entry.param.grad is not None:
                self._check(entry, states, options[row], row)
            elif any_gradient and _has_state(states, entry.param):
                self._check_idle(entry, states, options[row], row)
        stepping = [entry for entry in entries if entry.slot]
        is_new = (e for e in stepping if not _has_state(states, e.param))
        if any(only is None or e.param.shape not in self.added_shapes for e in is_new):
            _checks.check_not_flattened(groups, self.added_shapes)
        _check_apart(stepping, states)
        if only is not None and stepping:
            self._check_neighbours(groups, stepping[0])
        return entries

    def _check(self, entry: Entry, states: States, options: Options, row: int) -> None:
        param, name, layout = entry.param, entry.name, entry.layout
        assert layout is not None
        _checks.check_gradient(param, param if param.grad is None else param.grad, name)
        _checks.check_parameter(param, options, name)
        slot, (_, engine, _) = _routed_slot(param, layout, states, options, row, name)
        if not _has_state(states, param):
            state = entry.new_state = new_state(param, layout)
        else:
            state = checked_state(states[param], param, layout, name)
            entry.new_state = None if state is states[param] else state
            # Reading values waits for a device, so each tensor is read only once.
            if options.settings.skips_nonfinite and self._vetted.get(id(param)) != _ids(state):
                check_values(state, name)
        self._vetted[id(param)] = _ids(state)
        entry.slot, entry.engine = slot, engine

    def _check_idle(self, entry: Entry, states: States, options: Options, row: int) -> None:
        """Give a slot to a parameter whose gradient may come back, if it can step as it is."""
        try:
            self._check(entry, states, options, row)
        except (RuntimeError, TypeError, ValueError):
            return  # It may be offloaded. If a gradient comes, the next plan says what is wrong.
        if entry.new_state is not None:
            entry.slot = entry.new_state = None

    def _check_neighbours(self, groups: Sequence[Group], entry: Entry) -> None:
        assert self._neighbours is not None
        if others := self._neighbours.overlapping(self._places[id(entry.param)][0]):
            self._index(groups)  # What is remembered may be out of date.
            places = every_place(groups)
            others = self._neighbours.overlapping(self._places[id(entry.param)][0])
            for group, position in (places[other] for other in others):
                other = groups[group]["params"][position]
                if other.requires_grad or other.grad is not None:
                    raise _overlap_error(entry.name, _name(groups, Place(group, position)))


def explain(groups: Sequence[Group], options: Sequence[Options]) -> Explanation:
    """The route of each parameter, whether or not it has a gradient yet."""
    routes = Explanation()
    for place in every_place(groups):
        group, mine = groups[place.group], options[place.group]
        param, name = group["params"][place.position], _name(groups, place)
        if is_lazy(param):
            param = torch.empty(0, dtype=param.dtype, device=param.device)
        _checks.check_parameter(param, mine, name)
        layout = layout_of(param.shape, mine.settings.factoring, mine.settings.momentum_dtype)
        _, found = _routed_slot(param, layout, {}, mine, place.group, name)
        if len(names := group.get("param_names", ())) == len(group["params"]):
            found = found._replace(name=names[place.position])
        routes.append(found)
    return routes


def expected_dtype(param: Tensor) -> torch.dtype:
    """The dtype that backward gives a parameter's gradient."""
    return getattr(param, "grad_dtype", None) or param.dtype


def _routed_slot(
    param: Tensor, layout: Layout, states: States, options: Options, row: int, name: str
) -> tuple[Slot, Route]:
    """The slot of a shard gets its sums and its noise key later, from the plan's exchange."""
    grad = mesh.local(param if param.grad is None else param.grad)
    form, shard = Format.of(grad) if grad.layout is torch.strided else None, None
    if form is None or param.grad is None:
        form = Format.of(mesh.local(param))._replace(dtype=expected_dtype(param))
    if mesh.is_dtensor(param) and layout.size:
        shard = Shard(layout.rows, layout.cols, layout.size, {})
        if param.grad is not None and mesh.is_dtensor(param.grad) and gradients.is_misplaced(param):
            form = gradients.placed_format(param)
    mine = mesh.local_layout(param, layout)
    if not mine.size:  # An empty part of a gradient can have other sizes than the weights'.
        form = Format.contiguous(form.dtype, mine.shape)._replace(is_plain=form.is_plain)
    slot = Slot(_Live(param, states), form, mine, options.settings, row, shard=shard)
    return slot, route(slot, type(grad), name)


def _name(groups: Sequence[Group], place: Place) -> str:
    return _checks.describe(groups[place.group], *place)


def _has_state(states: States, param: Tensor) -> bool:
    return not STATE_KEYS.isdisjoint(states.get(param) or ())


def _tensors(state: State) -> list[tuple[str, Tensor]]:
    return [(key, state[key]) for key in sorted(state.keys() & STATE_KEYS - {"step"})]


def _ids(state: State) -> list[int]:
    return [id(tensor) for _, tensor in _tensors(state)]


def _check_apart(entries: Sequence[Entry], states: States) -> None:
    """Refuse weights or states that share memory."""
    written = [(entry, "weights", entry.param) for entry in entries]
    written += [
        (entry, key, tensor)
        for entry in entries
        for key, tensor in _tensors(entry.new_state or states[entry.param])
    ]
    if pair := find_overlap([tensor for _, _, tensor in written]):
        if max(pair) < len(entries):
            raise _overlap_error(*(entries[at].name for at in pair))
        first, second = (f"the {written[at][1]} of {written[at][0].name}" for at in pair)
        raise ValueError(f"CAME: {first} and {second} must not share memory. Clone one of them")


def _overlap_error(first: str, second: str) -> ValueError:
    return ValueError(
        f"CAME: {first} and {second} must not share memory, or it would take two steps, each on "
        "part of its gradient. To tie them, make them one Parameter before you make the optimizer, "
        "as in `head.weight = embedding.weight`, and again after load_state_dict(assign=True)"
    )
