"""What a device and the emulator share: which slots the kernel takes, and its table for them."""

import abc
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from basalt_npu.optim._layout import Shape
from basalt_npu.optim._options import Numbers
from basalt_npu.optim._phases import Phase
from basalt_npu.optim._slot import Format, Slot
from basalt_npu.optim.engines._protocol import Counts, Gradients
from basalt_npu.optim.engines._step_arrays import StepArrays
from basalt_sim import planner

_DTYPE_CODES = {getattr(torch, name): code for name, code in planner.DTYPE_CODES.items()}


class KernelRules:
    """The part of an engine that follows from the kernel alone."""

    has_table = True

    def declines(self, slot: Slot) -> str | None:
        if slot.layout.factored and slot.whole_sizes[1] > planner.MAX_COLS:
            return "the Ascend kernel takes matrices of fewer than 2^30 columns"
        return None

    def takes_strides(self, slot: Slot, strides: Sequence[int]) -> bool:
        """Whether the strides are channels-last, with filters that are not too large."""
        shape = slot.layout.shape
        if len(shape) < 3 or math.prod(shape[2:]) > planner.MAX_POSITIONS:
            return False
        order = (0, *range(2, len(shape)), 1)
        moved = Format(torch.float32, tuple(strides[axis] for axis in order))
        return moved.is_contiguous(tuple(shape[axis] for axis in order))


@dataclass(frozen=True)
class Spread:
    """How a plan spreads its work over a chip. This changes no bit of the results.

    Attributes:
        cores: The cores to plan for, if not all of the chip's.
        launched_cores: The most that a launch may use, if fewer than planned.
        cached_bytes: See ``planner.Plan``.
    """

    cores: int | None = None
    launched_cores: int = planner.MAX_CORES
    cached_bytes: int = planner.CACHED_BYTES


class TableProgram(abc.ABC):
    """The kernel's table, workspace and step arrays for some slots, on their device."""

    def __init__(
        self, slots: Sequence[Slot], steps: Sequence[int], chip_cores: int, spread: Spread
    ) -> None:
        device = slots[0].param.device
        tensors = list(map(_describe, slots))
        self.plan = plan = planner.Plan(tensors, spread.cores or chip_cores, spread.cached_bytes)
        self.cores = min(spread.cores or chip_cores, spread.launched_cores)
        self.arrays = StepArrays(slots, steps)
        self.workspace = torch.empty(plan.workspace_bytes, dtype=torch.uint8, device=device)
        addresses = (getattr(self.arrays, name).data_ptr() for name in planner.Arrays._fields)
        table = plan.table(self.workspace.data_ptr(), planner.Arrays(*addresses))
        self.table = torch.from_numpy(table).to(device)

    def load(self, gradients: Gradients, numbers: Sequence[Numbers]) -> None:
        self.arrays.send(gradients, numbers)

    def run(self, first: Phase, last: Phase) -> None:
        launches = [each for each in self.plan.launches if first <= each.phase <= last]
        self.launch(launches, starts=first == Phase.GRADIENT_SUMS, ends=last == Phase.PARAMETER)

    def counts(self, wait: bool) -> Counts:
        return self.arrays.counts(wait)

    @abc.abstractmethod
    def launch(self, launches: list[planner.Launch], *, starts: bool, ends: bool) -> None:
        """Start launches in order, after all earlier work. They may start a step, and end it."""


def written_tensors(slot: Slot) -> dict[str, Tensor]:
    """All of a slot's memory that the kernel writes, by its field of ``planner.TENSOR``."""
    state = slot.state
    tensors = {"param": slot.param, **{entry.key: state[entry.key] for entry in slot.layout.state}}
    if not slot.layout.factored:
        tensors["exp_avg_sq_col"] = tensors.pop("exp_avg_sq")
    return tensors | (slot.shard.sums if slot.shard else {})


def _describe(slot: Slot) -> dict[str, int]:
    layout, param = slot.layout, Format.of(slot.param)
    global_rows, global_cols, global_size = slot.whole_sizes
    return {
        "factored": layout.factored,
        "batch": layout.batch,
        "rows": layout.rows,
        "cols": layout.cols,
        "global_rows": global_rows,
        "global_cols": global_cols,
        "global_size": global_size,
        "group": slot.group,
        "noise_key": slot.noise_key,
        "param_dtype": _DTYPE_CODES[param.dtype],
        "grad_dtype": _DTYPE_CODES[slot.grad.dtype],
        "momentum_dtype": _DTYPE_CODES[layout.momentum_dtype],
        "stochastic_rounding": slot.settings.stochastic_rounding,
        "skips_nonfinite": slot.settings.skips_nonfinite,
        **_channels_last(layout.shape, param, slot.grad),
        **{name: tensor.data_ptr() for name, tensor in written_tensors(slot).items()},
    }


def _channels_last(shape: Shape, param: Format, grad: Format) -> dict[str, int]:
    """Whatever is not contiguous has passed ``takes_strides``."""
    flags = {
        "param_channels_last": not param.is_contiguous(shape),
        "grad_channels_last": not grad.is_contiguous(shape),
    }
    if not any(flags.values()):
        return {}
    return {"channels": shape[1], "positions": math.prod(shape[2:]), **flags}
