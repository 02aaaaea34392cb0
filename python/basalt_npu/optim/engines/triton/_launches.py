"""Which kernels a step launches, in which order, and with which items. This needs no Triton."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch

from basalt_npu.optim._phases import Phase
from basalt_npu.optim._slot import Slot
from basalt_npu.optim.engines.triton._cuts import Cut, Kind, ceil_div
from basalt_npu.optim.engines.triton._table import (
    CHUNK,
    COLS,
    GRADIENT_SUMS,
    RESIDUAL_SUMS,
    ROWS,
    SUMS,
    kept_sums,
    sides_of,
)

Items = npt.NDArray[np.int32]

# Several times the blocks that a large GPU runs at once.
_ENOUGH_PROGRAMS = 2048
_LEAST_SHARE = 2**16  # In elements. Each share reads all of the block's column factors.


class Launch(NamedTuple):
    """One launch of a kernel, with a program for each item.

    Attributes:
        formats: The dtypes that the kernel is compiled for, by the names of its arguments.
        shares: The programs that share each item.
    """

    phase: Phase
    kernel: str
    formats: dict[str, torch.dtype]
    items: Items
    shares: int = 1


class _Run(NamedTuple):
    """The items (slot, first + i, j), for each i below ``outer`` and each j below ``inner``."""

    slot: int
    first: int
    outer: int
    inner: int


def launches_of(slots: Sequence[Slot], cuts: Sequence[Cut]) -> list[Launch]:
    """The launches of one step. Their number depends on the kinds and the dtypes, and no more."""
    planner = _Planner(slots, cuts)
    sweep, small = planner.sweep, planner.small
    every_slot = [_Run(index, 0, 1, 1) for index in range(len(slots))]
    parameter = sweep(Phase.PARAMETER, "matrix_parameter", Kind.MATRICES, "PARAM", "MOMENTUM")
    return [
        *sweep(Phase.GRADIENT_SUMS, "matrix_norm", Kind.MATRICES, "GRAD", where=_has_first_phase),
        *small(Phase.GRADIENT_SUMS, "add_parts", planner.parts(GRADIENT_SUMS)),
        *sweep(Phase.UPDATE_NORM, "matrix_norm", Kind.MATRICES, "GRAD"),
        *sweep(Phase.UPDATE_NORM, "filter_norm", Kind.FILTERS, "GRAD"),
        *sweep(Phase.UPDATE_NORM, "vector_norm", Kind.VECTORS, "GRAD"),
        *small(Phase.UPDATE_NORM, "add_up_norm", every_slot),
        *small(Phase.MOMENTUM, "decide", every_slot),
        *sweep(Phase.MOMENTUM, "matrix_momentum", Kind.MATRICES, "GRAD", "MOMENTUM"),
        *small(Phase.MOMENTUM, "add_parts", planner.parts(RESIDUAL_SUMS)),
        *small(Phase.PARAMETER, "store_factors", planner.factors()),
        *map(planner.shared, parameter),
        *sweep(Phase.PARAMETER, "filter_step", Kind.FILTERS, "PARAM", "GRAD", "MOMENTUM"),
        *sweep(Phase.PARAMETER, "vector_step", Kind.VECTORS, "PARAM", "GRAD", "MOMENTUM"),
    ]


def formats_of(slot: Slot) -> dict[str, torch.dtype]:
    momentum = slot.layout.momentum_dtype
    return {"PARAM": slot.param.dtype, "GRAD": slot.grad.dtype, "MOMENTUM": momentum}


def _has_first_phase(cut: Cut) -> bool:
    return not (cut.owns_rows and cut.owns_cols)


class _Planner:
    def __init__(self, slots: Sequence[Slot], cuts: Sequence[Cut]) -> None:
        self._slots, self._cuts = slots, cuts
        self._formats = [formats_of(slot) for slot in slots]
        # A GPU starts programs in their order. With the long ones first, all end at about one time.
        self._order = sorted(range(len(cuts)), key=lambda index: -cuts[index].block_cost)
        self._items: dict[tuple[_Run, ...], Items] = {}

    def sweep(
        self,
        phase: Phase,
        kernel: str,
        kind: Kind,
        *names: str,
        where: Callable[[Cut], bool] = lambda cut: True,
    ) -> list[Launch]:
        """One launch over the blocks of a kind for each combination of the named formats."""
        runs = defaultdict(list)
        for index in self._order:
            cut = self._cuts[index]
            if cut.kind == kind and cut.blocks and where(cut):
                formats = tuple((name, self._formats[index][name]) for name in names)
                runs[formats].append(_Run(index, 0, cut.stacks, cut.row_blocks * cut.col_blocks))
        return [Launch(phase, kernel, dict(key), self._listed(each)) for key, each in runs.items()]

    def shared(self, launch: Launch) -> Launch:
        """Let several programs share each block, if the blocks are too few to fill a GPU."""
        longest = self._cuts[launch.items[0, 0]].block_cost
        wanted = ceil_div(_ENOUGH_PROGRAMS, len(launch.items))
        return launch._replace(shares=min(wanted, ceil_div(longest, _LEAST_SHARE)))

    def small(self, phase: Phase, kernel: str, runs: Sequence[_Run]) -> list[Launch]:
        return [Launch(phase, kernel, {}, self._listed(runs))] if runs else []

    def parts(self, names: Iterable[str]) -> list[_Run]:
        """The chunks of those of the named sums that have several parts, the longest first."""
        runs, places = [], {name: place for place, name in enumerate(SUMS) if name in names}
        for index, (slot, cut) in enumerate(zip(self._slots, self._cuts, strict=True)):
            sides = sides_of(slot, cut)
            for name in kept_sums(cut):
                values, parts = sides[SUMS[name]]
                if name in places and parts > 1:
                    runs.append((-parts, _Run(index, places[name], 1, ceil_div(values, CHUNK))))
        return [run for _, run in sorted(runs)]

    def factors(self) -> list[_Run]:
        """The chunks of the factors that no block owns. An empty shard may have some too."""
        runs = []
        for index, (slot, cut) in enumerate(zip(self._slots, self._cuts, strict=True)):
            for side, is_owned in ((ROWS, cut.owns_rows), (COLS, cut.owns_cols)):
                values, _ = sides_of(slot, cut)[side]
                if cut.kind == Kind.MATRICES and values and not is_owned:
                    runs.append(_Run(index, side, 1, ceil_div(values, CHUNK)))
        return runs

    def _listed(self, runs: Sequence[_Run]) -> Items:
        """The items of some runs. Launches with the same runs share one array."""
        key = tuple(runs)
        if key not in self._items:
            slots, firsts, outers, inners = np.array(runs, np.int64).T
            counts = outers * inners
            run = np.repeat(np.arange(len(runs)), counts)
            i, j = np.divmod(np.arange(len(run)) - (counts.cumsum() - counts)[run], inners[run])
            self._items[key] = np.stack([slots[run], firsts[run] + i, j], 1).astype(np.int32)
        return self._items[key]
