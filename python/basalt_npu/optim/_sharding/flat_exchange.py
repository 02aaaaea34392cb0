"""The sums that the rectangles of flat partitions send each other between the phases."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from basalt_npu._common.torch_private import add_each, copy_each
from basalt_npu.optim._layout import Layout
from basalt_npu.optim._options import Settings
from basalt_npu.optim._phases import Phase
from basalt_npu.optim._sharding.agreement import Agreement, digest
from basalt_npu.optim._sharding.collectives import Axis, Term
from basalt_npu.optim._sharding.exchange import SUMS_AFTER, AlongAxis, Exchange
from basalt_npu.optim._sharding.runs import Rectangle, Run, SharedSums
from basalt_npu.optim._slot import Shard


class CutParameter(NamedTuple):
    """A parameter that lies on several ranks, with the layout of the whole.

    Attributes:
        group: Its row in the numbers that each step brings.
        rectangles: This rank's, by their places in the plan.
    """

    run: Run
    layout: Layout
    settings: Settings
    group: int
    rectangles: dict[int, Rectangle]


class _Totals:
    """One phase's shared sums of all parameters, and the rectangles' own sums that belong to them.

    Engines overwrite their sums, so the rectangles of a run cannot add into the same memory.

    Attributes:
        shared: What the all-reduce adds up.
        own: The memory of all rectangles' sums, which ``shards`` are given parts of.
    """

    def __init__(
        self,
        names: Sequence[str],
        parameters: Sequence[CutParameter],
        shards: dict[int, Shard],
        device: torch.device,
    ) -> None:
        sums, end = [], 0
        for run, layout, _, _, rectangles in parameters:
            shared = SharedSums(layout, run.cuts)
            for name in names:
                for turn, (at, rectangle) in enumerate(rectangles.items()):
                    links = shared.links(rectangle)
                    if name == "norm" or "grad_cols" in links:
                        size = math.prod(rectangle.layout(layout).sums()[name])
                        sums.append((shards[at], name, size, turn, end, links.get(name)))
                end += shared.sizes[name]
        sizes = [size for _, _, size, *_ in sums]
        self.shared = torch.zeros(end, dtype=torch.float32, device=device)
        self.own = torch.zeros(sum(sizes), dtype=torch.float32, device=device)
        # A run's rectangles add in turns, so that no call writes a total twice.
        self._turns: dict[int, tuple[list[Tensor], list[Tensor]]] = defaultdict(lambda: ([], []))
        self._totals: list[Tensor] = []
        self._receivers: list[Tensor] = []
        for (shard, name, size, turn, start, link), values in zip(
            sums, self.own.split(sizes), strict=True
        ):
            shard.sums[name] = values
            if link is not None:
                total = self.shared.narrow(0, start + link.at, size)
                self._totals.append(total)
                self._receivers.append(values)
                if link.adds:
                    self._turns[turn][0].append(total)
                    self._turns[turn][1].append(values)

    def collect(self) -> None:
        self.shared.zero_()
        for totals, values in self._turns.values():
            add_each(totals, values)

    def hand_out(self) -> None:
        if self._receivers:
            copy_each(self._receivers, self._totals)


class FlatExchange(Exchange):
    """The exchange of the parameters that flat partitions cut. All ranks list the same ones.

    Args:
        device: That of the partitions.
    """

    def __init__(
        self,
        parameters: Sequence[CutParameter],
        axis: Axis,
        device: torch.device,
        can_raise: bool,
        agreement: Agreement,
    ) -> None:
        shards = {
            at: Shard(each.layout.rows, each.layout.cols, each.layout.size, {})
            for each in parameters
            for at in each.rectangles
        }
        self._totals = {
            phase: _Totals(names, parameters, shards, device) for phase, names in SUMS_AFTER.items()
        }
        terms = {
            phase: [Term(axis, totals.shared)] if len(totals.shared) else []
            for phase, totals in self._totals.items()
        }
        facts = [
            (run.position, run.cuts, layout, settings._replace(backend="", capturable=False))
            for run, layout, settings, _, _ in parameters
        ]
        # A partition has one gradient for all its parameters, so the claim need not list them.
        none = np.zeros(0, np.int64)
        groups = list(dict.fromkeys(each.group for each in parameters))
        along = AlongAxis(digest(repr((can_raise, facts)).encode()), none, none, groups)
        blocks = [totals.own for totals in self._totals.values()]
        super().__init__(shards, blocks, terms, {axis: along}, can_raise, agreement)

    def add_up(self, phase: Phase, *, raising: bool = False, again: bool = False) -> None:
        self._totals[phase].collect()
        super().add_up(phase, raising=raising, again=again)
        self._totals[phase].hand_out()
