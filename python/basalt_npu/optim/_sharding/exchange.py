"""The sums that the shards of a plan send each other between the phases."""

import enum
import math
import zlib
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from basalt_npu._common.torch_private import has_values, sharded_axis
from basalt_npu.optim._layout import Layout
from basalt_npu.optim._options import Numbers, Settings
from basalt_npu.optim._phases import Phase
from basalt_npu.optim._sharding import gradients
from basalt_npu.optim._sharding.agreement import HEADER_SIZE, Agreement, Claim, digest
from basalt_npu.optim._sharding.collectives import Axes, Axis, Round, Term
from basalt_npu.optim._sharding.mesh import local, local_layout
from basalt_npu.optim._slot import Shard, subkey
from basalt_npu.optim.engines._protocol import Integers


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
SUMS_AFTER = {phase: tuple(sums) for phase, sums in _PARTIAL_ALONG.items()}


class ShardedParameter(NamedTuple):
    """A DTensor parameter, with the layout of the whole.

    One without a gradient still sends zeros, so that the ranks' all-reduces have one size and can
    carry the news that they disagree.

    Attributes:
        group: Its row in the numbers that each step brings.
        label: Whatever tells it from others of its shape.
    """

    param: Any
    layout: Layout
    settings: Settings
    group: int
    label: object


class AlongAxis(NamedTuple):
    """The parameters that use an axis.

    Attributes:
        ways: For each, a number that tells how its gradient is placed.
    """

    digest: bytes
    places: Integers
    ways: Integers
    groups: list[int]


class Exchange:
    """The buffers and rounds of a plan's shards. All ranks step with one together.

    Args:
        blocks: The memory of the shards' sums.
        terms: What travels after each phase.
        along: The axes, in the order of their rounds.

    Attributes:
        shards: The sums of each shard, by its place in the plan.
        another_rank_raises: Known after the last round.
    """

    def __init__(
        self,
        shards: dict[int, Shard],
        blocks: list[Tensor],
        terms: dict[Phase, list[Term]],
        along: dict[Axis, AlongAxis],
        can_raise: bool,
        agreement: Agreement,
    ) -> None:
        self.shards, self._blocks, self._along = shards, blocks, along
        self._agreement, self._can_raise = agreement, can_raise
        self.another_rank_raises = False
        header_sizes = {**dict.fromkeys(terms, HEADER_SIZE), Phase.MOMENTUM: int(can_raise)}
        self._rounds = {
            phase: {axis: Round(axis, terms[phase], size) for axis in along}
            for phase, size in header_sizes.items()
        }
        self._abandoned: set[Axis] = set()

    def begin(self, addresses: Integers, numbers: Sequence[Numbers]) -> None:
        """Start a step with the gradients at these addresses, which are 0 where there is none."""
        claims = {
            axis: Claim(
                digest(along.digest + (along.ways * (addresses[along.places] != 0)).tobytes()),
                [numbers[group] for group in along.groups],
            )
            for axis, along in self._along.items()
        }
        self._agreement.begin(claims)
        self._abandoned = set()
        for block in self._blocks:
            block.zero_()

    def add_up(self, phase: Phase, *, raising: bool = False, again: bool = False) -> None:
        """Add up the sums that a phase has left.

        Args:
            raising: That this rank will raise for a non-finite gradient.
            again: That this round has run before, for the digest alone.
        """
        if phase == Phase.MOMENTUM:
            for sums in self._rounds[phase].values():
                sums.header.fill_(raising)
                sums.add_up()
                raising = self._can_raise and has_values(sums.header) and bool(sums.header)
            self.another_rank_raises = raising
            return
        for axis, sums in self._rounds[phase].items():
            if sums.terms and axis not in (self._agreement.broken if again else self._abandoned):
                self._agreement.add_up(axis, sums)
        self._agreement.check(last=phase == Phase.UPDATE_NORM)


class MeshExchange(Exchange):
    """The exchange of DTensors.

    Args:
        parameters: By their places in the plan, which the attributes use too.

    Attributes:
        noise_keys: Shards round independently of each other, and copies alike.
        misplaced: The places whose gradients need collectives before they can be read.
    """

    def __init__(
        self, parameters: dict[int, ShardedParameter], can_raise: bool, agreement: Agreement
    ) -> None:
        self._parameters = parameters
        self._axes = Axes(each.param for each in parameters.values())
        self._roles = {at: _roles(each, self._axes) for at, each in parameters.items()}
        self.noise_keys = {at: _noise_key(roles) for at, roles in self._roles.items()}
        self.misplaced = [
            at for at, each in parameters.items() if gradients.is_misplaced(each.param)
        ]
        shards = {
            at: Shard(each.layout.rows, each.layout.cols, each.layout.size, {})
            for at, each in parameters.items()
        }
        along = {axis: self._along_axis(axis, can_raise) for axis in self._axes.all()}
        super().__init__(shards, *self._place_sums(shards), along, can_raise, agreement)

    def _place_sums(self, shards: dict[int, Shard]) -> tuple[list[Tensor], dict[Phase, list[Term]]]:
        """Make the sums. Those that travel alike lie in one block, which is copied in one call."""
        blocks: dict[tuple[Any, ...], list[tuple[int, str, int]]] = defaultdict(list)
        for at, each in self._parameters.items():
            roles, shapes = self._roles[at], local_layout(each.param, each.layout).sums()
            for phase, sums in _PARTIAL_ALONG.items():
                for name, partial in sums.items():
                    if name == "norm" or _cuts_matrices(roles):
                        kind = (phase, local(each.param).device, _travel(name, partial, roles))
                        blocks[kind].append((at, name, math.prod(shapes[name])))
        terms: dict[Phase, list[Term]] = {phase: [] for phase in _PARTIAL_ALONG}
        memory = []
        for (phase, device, travel), parts in blocks.items():
            sizes = [size for _, _, size in parts]
            block = torch.zeros(sum(sizes), dtype=torch.float32, device=device)
            for (at, name, _), values in zip(parts, block.split(sizes), strict=True):
                shards[at].sums[name] = values
            memory.append(block)
            terms[phase] += [Term(axis, block, replicated) for axis, replicated in travel]
        return memory, terms

    def _along_axis(self, axis: Axis, can_raise: bool) -> AlongAxis:
        places = [at for at, roles in self._roles.items() if axis in roles]
        facts: list[object] = [can_raise]
        for at in places:
            param, layout, settings, _, label = self._parameters[at]
            facts += (label, layout.shape, layout.first_col_axis, local(param).is_cpu)
            facts += (self._roles[at][axis].name, settings._replace(backend="", capturable=False))
        ways = [
            zlib.crc32(repr(param.grad.placements).encode()) if gradients.is_misplaced(param) else 1
            for param in (self._parameters[at].param for at in places)
        ]
        groups = list(dict.fromkeys(self._parameters[at].group for at in places))
        return AlongAxis(
            digest(repr(facts).encode()), np.array(places, np.int64), np.array(ways), groups
        )

    def has_gradient_sums(self, places: Sequence[int]) -> bool:
        """Whether any of these parameters sends something in the first round."""
        return any(_cuts_matrices(self._roles[at]) for at in places)

    def place_gradients(self, places: Sequence[int]) -> list[Tensor]:
        """This rank's parts of misplaced gradients. The first round must have run.

        A rank that lacks such a gradient cannot know of its collectives, so the ranks must have
        compared their digests before. Along an axis that had no first round, that rank is in the
        second one by now, and this one joins it there with zeros.
        """
        for axis, first in self._rounds[Phase.GRADIENT_SUMS].items():
            if not first.terms:
                self._agreement.add_up(axis, self._rounds[Phase.UPDATE_NORM][axis])
                self._abandoned |= self._agreement.broken & {axis}
        self._agreement.check(last=False)
        params = [self._parameters[at].param for at in places]
        return gradients.place(params, self._axes, self._agreement.broken)


def _roles(sharded: ShardedParameter, axes: Axes) -> dict[Axis, Role]:
    roles, first_col_axis = {}, sharded.layout.first_col_axis
    for axis, placement in zip(axes.of(sharded.param), sharded.param.placements, strict=True):
        if axis is None:
            continue
        cut = sharded_axis(placement)
        if cut is None:
            roles[axis] = Role.COPIES
        elif not sharded.layout.factored or cut < first_col_axis - 1:
            roles[axis] = Role.BATCH
        else:
            roles[axis] = Role.COLS if cut >= first_col_axis else Role.ROWS
    return roles


def _cuts_matrices(roles: dict[Axis, Role]) -> bool:
    return not {Role.ROWS, Role.COLS}.isdisjoint(roles.values())


def _noise_key(roles: dict[Axis, Role]) -> int:
    key = 0
    for axis, role in roles.items():
        if role != Role.COPIES:
            key = subkey(key, axis.position)
    return key


def _travel(
    name: str, partial: set[Role], roles: dict[Axis, Role]
) -> tuple[tuple[Axis, bool], ...]:
    """The axes along which a sum travels, each with whether the ranks there hold copies of it.

    Copies also share every sum that was added up, since two groups of ranks need not add in the
    same order; and the norm, so that they take one decision on a non-finite gradient.
    """
    if name != "norm" and partial.isdisjoint(roles.values()):
        return ()
    return tuple(
        (axis, role == Role.COPIES)
        for axis, role in roles.items()
        if role == Role.COPIES or role in partial
    )
