"""The state of a flat partition, which holds the states of all its rectangles.

=================  ================================================================================
``exp_avg``        The momentum, element for element beside the partition.
``packed_<key>``   Each other entry of the rectangles' states, one rectangle after another. Under
                   int8, ``packed_exp_avg`` has the momentum that stays float32: that of small
                   parameters, and of the rows that are cut.
``steps``          The step count of each run. They differ once a parameter has been skipped.
``step``           The largest of them.
``runs``           Which parameters the runs belong to, and where they lie.
=================  ================================================================================
"""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from basalt_npu import _cpu
from basalt_npu.optim._layout import STATE_KEYS, Layout, State, layout_of
from basalt_npu.optim._options import MOMENTUM_DTYPES, Settings
from basalt_npu.optim._sharding.deepspeed import Partition
from basalt_npu.optim._sharding.runs import Rectangle, rectangles
from basalt_npu.optim._state.live import check_values, steps_taken, with_momentum_format

_PACKED = "packed_"
TENSOR_KEYS = ("exp_avg", "runs", *(_PACKED + key for key in sorted(STATE_KEYS - {"step"})))
KEYS = frozenset(("step", "steps", *TENSOR_KEYS))
WAY_TO_RESUME = (
    "Under DeepSpeed ZeRO, a state resumes only with the same parameters, ranks and partitioning, "
    "and not from an elastic or universal checkpoint. Otherwise load the weights alone, with "
    "load_checkpoint(..., load_module_only=True) or, at stage 3, from zero_to_fp32.py"
)


class Piece(NamedTuple):
    """Where a rectangle lies in its partition and in the partition's state.

    Attributes:
        run: Its place among the partition's runs.
        offset: That of its first element in the partition.
        places: For each entry of its layout's state, a key of the partition's and an offset there.
    """

    run: int
    rectangle: Rectangle
    layout: Layout
    offset: int
    places: tuple[tuple[str, int], ...]

    def of(self, flat: Tensor) -> Tensor:
        return flat.detach().narrow(0, self.offset, self.layout.size).view(self.layout.shape)

    def state_in(self, state: Mapping[str, Any]) -> dict[str, Tensor]:
        return {
            entry.key: state[key].narrow(0, offset, math.prod(entry.shape)).view(entry.shape)
            for entry, (key, offset) in zip(self.layout.state, self.places, strict=True)
        }


class Packing:
    """The pieces of a partition under a group's settings, and the state that they make up.

    Attributes:
        layouts: That of each run's whole parameter.
        sizes: Those of the state's flat tensors, which have ``dtypes``.
    """

    def __init__(self, partition: Partition, settings: Settings) -> None:
        self._partition, self._settings = partition, settings
        self.layouts = [
            layout_of(run.shape, settings.factoring, settings.momentum_dtype)
            for run in partition.runs
        ]
        self.pieces: list[Piece] = []
        self.sizes = Counter({"exp_avg": len(partition.flat)})
        self.dtypes = {"exp_avg": settings.momentum_dtype}
        for index, (run, whole) in enumerate(zip(partition.runs, self.layouts, strict=True)):
            mine = list(rectangles(whole, run.start, run.stop))
            # An empty shard learns, as the others do, whether the parameter is skipped.
            for rectangle in mine or [Rectangle(run.start, 1, 1, 0)] * bool(run.cuts):
                self._add(index, rectangle, whole, run.offset + rectangle.start - run.start)

    def _add(self, run: int, rectangle: Rectangle, whole: Layout, offset: int) -> None:
        layout, places = rectangle.layout(whole), []
        for entry in layout.state:
            if entry.key == "exp_avg" and entry.dtype == self._settings.momentum_dtype:
                places.append(("exp_avg", offset))
            else:
                key = _PACKED + entry.key
                places.append((key, self.sizes[key]))
                self.sizes[key] += math.prod(entry.shape)
                self.dtypes[key] = entry.dtype
        self.pieces.append(Piece(run, rectangle, layout, offset, tuple(places)))

    def _runs(self) -> list[int]:
        return [
            number
            for run, whole in zip(self._partition.runs, self.layouts, strict=True)
            for number in (run.position, whole.rows, whole.cols, run.start, run.stop, run.offset)
        ]

    @torch.inference_mode(False)  # Or it could never be written outside that mode.
    @torch.no_grad()
    def new_state(self) -> State:
        device = self._partition.flat.device
        state: State = {"step": 0, "steps": (0,) * len(self.layouts)}
        state["runs"] = torch.tensor(self._runs(), dtype=torch.int64, device=device)
        for key, size in self.sizes.items():
            state[key] = torch.empty(size, dtype=self.dtypes[key], device=device)
            _cpu.ask_for_huge_pages(state[key])
            state[key].zero_()
        return state

    def checked(self, state: State) -> State:
        """Check a live state. Return it, or a copy with the momentum in the settings' format."""
        stored = self._of(state)
        for key in stored.sizes:
            value, device = state[key], self._partition.flat.device
            if value.device != device or not value.is_contiguous():
                raise ValueError(
                    f"CAME: the {key} of a partition must be contiguous and lie on {device}, got "
                    f"the strides {value.stride()} on {value.device}"
                )
        if self._settings.skips_nonfinite:
            packed = {key.removeprefix(_PACKED): state[key] for key in state if _PACKED in key}
            for entries in ({"exp_avg": state["exp_avg"]}, packed):
                check_values(entries, "a partition")
        return state if stored is self else self._copy(state, stored)

    def adopted(self, saved: Mapping[str, Any]) -> State:
        """Check a saved state, and copy it."""
        return self._copy(saved, self._of(saved))

    def _of(self, state: Mapping[str, Any]) -> "Packing":
        """Check that a state belongs to these runs. Return the packing of its momentum's format."""
        runs, steps = state.get("runs"), state.get("steps")
        if not (isinstance(runs, Tensor) and runs.dtype == torch.int64) or (
            runs.tolist() != self._runs()
        ):
            raise ValueError(
                "CAME: the state of a partition must be that of the same runs of the same "
                f"parameters, factored alike, but is another's. {WAY_TO_RESUME}"
            )
        if not isinstance(steps, (tuple, list)) or len(steps) != len(self.layouts):
            raise ValueError(
                f"CAME: the steps of a partition must be {len(self.layouts)} counts, got {steps!r}"
            )
        for step in (state.get("step"), *steps):
            steps_taken({"step": step}, "a partition")
        dtype, stored = getattr(state.get("exp_avg"), "dtype", self._settings.momentum_dtype), self
        if dtype != self._settings.momentum_dtype and dtype in MOMENTUM_DTYPES.values():
            stored = Packing(self._partition, self._settings._replace(momentum_dtype=dtype))
        for key, size in stored.sizes.items():
            value, want = state.get(key), (stored.dtypes[key], (size,))
            got = (value.dtype, tuple(value.shape)) if isinstance(value, Tensor) else value
            if got != want:
                raise ValueError(
                    f"CAME: the {key} of a partition must have the dtype and shape {want}, "
                    f"got {got}"
                )
        return stored

    @torch.no_grad()
    def _copy(self, state: Mapping[str, Any], stored: "Packing") -> State:
        copy = self.new_state()
        copy.update(step=int(state["step"]), steps=tuple(map(int, state["steps"])))
        for old, new in zip(stored.pieces, self.pieces, strict=True):
            if new.layout.size:
                mine = old.state_in(state)
                mine = with_momentum_format(mine, mine["exp_avg"], old.layout, new.layout)
                for key, target in new.state_in(copy).items():
                    target.copy_(mine[key])
        return copy
