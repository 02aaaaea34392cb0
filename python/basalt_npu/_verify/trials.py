"""Small steps on fixed data, for the engines' self-checks and for ``basalt-npu verify``.

Each starts from a given state, so rounding errors cannot build up and the bounds can be tight.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from basalt_npu.ops.backends.convert import to_array
from basalt_npu.optim._layout import SCALE_COLS, Layout, Shape, layout_of
from basalt_npu.optim._options import Options, read_options
from basalt_npu.optim._phases import Phase
from basalt_npu.optim._slot import Format, Held, Shard, Slot
from basalt_npu.optim.engines._protocol import Engine, Gradients
from basalt_sim.contract import Array

HOST = torch.device("cpu")

# Two matrices and a vector that fit one core's buffer; then a matrix of many tiles, one of several
# panels, one of narrow rows, a stack of matrices, and a long vector.
_SMALL_SHAPES = ((16, 100), (97, 5), (33,))
_SHAPES = (*_SMALL_SHAPES, (131, 333), (4, 4133), (1500, 9), (3, 70, 65), (9001,))
# The step is about as large as the weights, so that their rounding cannot hide a wrong one. The
# factors forget quickly for the same reason.
_LR = 0.5
_OPTIONS = {"lr": _LR, "weight_decay": 0.1, "betas": (0.8, 0.6, 0.7), "clip_threshold": 0.9}
_INT8_NAMES = ("exp_avg", "param")
_FLOAT32_BOUND = 2.0**-15


@dataclass(frozen=True)
class Trial:
    """One step of several parameters.

    Attributes:
        dtype: Of weights and gradients.
        options: Those of CAME that differ from the other trials'.
        is_first_step: Whether the state starts as zeros, and not as random numbers.
        steps: How many steps one program takes, on the same gradients.
        as_shards: Whether each parameter steps as its own only shard, phase by phase.
        edit_gradient: Changes the gradient of the parameter at a position.
    """

    name: str
    dtype: torch.dtype = torch.float32
    options: Mapping[str, Any] = field(default_factory=dict)
    shapes: tuple[Shape, ...] = _SHAPES
    is_first_step: bool = False
    steps: int = 1
    as_shards: bool = False
    edit_gradient: Callable[[int, Array], None] | None = None

    @property
    def momentum_dtype(self) -> torch.dtype:
        return self._options().settings.momentum_dtype

    @torch.no_grad()
    def run(self, engine: Engine, device: torch.device) -> dict[str, Array]:
        """Take the step. Return the weights and state by name, and a flag for each skipped one."""
        slots, grads = self.slots(device)
        for slot in slots:
            if reason := engine.declines(slot):
                raise RuntimeError(f"the engine declined shape {slot.layout.shape}: {reason}")
        program = engine.bind(slots, [slot.state["step"] for slot in slots])
        phases = [(each, each) for each in Phase] if self.as_shards else [(min(Phase), max(Phase))]
        for _ in range(self.steps):
            for sums in (sums for slot in slots if slot.shard for sums in slot.shard.sums.values()):
                sums.zero_()
            program.load(Gradients.of(grads), [self._options().numbers])
            for first, last in phases:  # With no other shard, a shard's sums are the totals.
                program.run(first, last)
        steps, skips = (each.astype(np.float32) for each in program.counts(wait=True))
        return {"skipped": skips, "steps": steps} | _arrays(slots)

    @np.errstate(invalid="ignore")
    def error_bounds(self, want: Mapping[str, Array]) -> dict[str, Array]:
        """Return how far each element of another correct result may be from ``want``."""
        bounds = dict.fromkeys(("skipped", "steps"), np.zeros(()))
        momentum = _rounding_bound(self.momentum_dtype)
        # Rounding at random moves each of the two results by up to a whole step, not half of one.
        at_random = self._options().settings.stochastic_rounding
        weights = _rounding_bound(self.dtype) * (2 if at_random else 1)
        extra = {"exp_avg": momentum, "param": momentum + weights}
        slots, _ = self.slots(HOST)
        for name, before in _arrays(slots).items():
            size = abs(before.astype(np.float64)) + abs(want[name].astype(np.float64))
            # A result can be small because large terms cancel, so the tensor's mean size counts.
            mean = np.where(np.isfinite(size), size, 0).mean()
            bounds[name] = _FLOAT32_BOUND * (size + mean) + extra.get(name.split()[0], 0) * size
        for slot in slots:
            if slot.layout.momentum_dtype == torch.int8:
                codes, weight = (f"{key} of shape {slot.layout.shape}" for key in _INT8_NAMES)
                bounds[codes] = np.ones(())  # The two results may be different neighbours.
                bounds[weight] = bounds[weight] + _move_for_one_code(slot, want)
        return bounds

    def _options(self) -> Options:
        return read_options({**_OPTIONS, **self.options})

    def slots(self, device: torch.device) -> tuple[list[Slot], list[Tensor]]:
        """The slots before the step, and their gradients."""
        # NumPy's generator, since torch's belongs to the user.
        rng, settings = np.random.default_rng(list(self.name.encode())), self._options().settings

        def tensor(values: Array, dtype: torch.dtype) -> Tensor:
            return torch.from_numpy(values).to(dtype).to(device)

        slots, grads = [], []
        for position, shape in enumerate(self.shapes):
            layout = layout_of(shape, settings.factoring, settings.momentum_dtype)
            weights, grad = rng.standard_normal((2, *shape), np.float32)
            grad *= rng.uniform(0.2, 1.5, shape[-1]) * (0.5, 3)[position % 2]  # Clips every other.
            if self.edit_gradient:
                self.edit_gradient(position, grad)
            state: dict[str, Any] = {"step": 0 if self.is_first_step else 7}
            for entry in layout.state:
                values = rng.uniform(-1 if entry.key == "exp_avg" else 0.5, 1, entry.shape)
                if layout.momentum_dtype == torch.int8:
                    values *= {"exp_avg": 127, "exp_avg_scale": 1 / 127}.get(entry.key, 1)
                if self.is_first_step:
                    values.fill(0)
                state[entry.key] = tensor(values, entry.dtype)
            shard = _only_shard(layout, device) if self.as_shards else None
            grads.append(tensor(grad, self.dtype))
            held, key = Held(tensor(weights, self.dtype), state), int(rng.integers(2**63))
            slots.append(Slot(held, Format.of(grads[-1]), layout, settings, 0, key, shard))
        return slots, grads


def _only_shard(layout: Layout, device: torch.device) -> Shard:
    sums = {
        name: torch.zeros(math.prod(shape), dtype=torch.float32, device=device)
        for name, shape in layout.sums().items()
    }
    return Shard(layout.rows, layout.cols, layout.size, sums)


def _arrays(slots: list[Slot]) -> dict[str, Array]:
    arrays = {}
    for slot in slots:
        tensors = {entry.key: slot.state[entry.key] for entry in slot.layout.state}
        for key, tensor in (tensors | {"param": slot.param}).items():
            on_the_host = tensor.float().cpu() if tensor.dtype == torch.int8 else tensor.cpu()
            arrays[f"{key} of shape {slot.layout.shape}"] = to_array(on_the_host)
    return arrays


def _move_for_one_code(slot: Slot, want: Mapping[str, Array]) -> Array:
    """How far each weight moves for one step of its int8 momentum, with a margin of 1%."""
    layout = slot.layout
    scales, row, col = (
        want[f"{entry.key} of shape {layout.shape}"].astype(np.float64).reshape(entry.as_matrices)
        for key in ("exp_avg_scale", "exp_avg_res_row", "exp_avg_res_col")
        for entry in layout.state
        if entry.key == key
    )
    code = scales.repeat(SCALE_COLS, -1)[..., : layout.cols]
    move: Array = 1.01 * _LR * code / np.sqrt(row * col / row.mean(-2, keepdims=True))
    return move.reshape(layout.shape)


def _rounding_bound(dtype: torch.dtype) -> float:
    """Two engines may round a 16-bit value to different neighbours."""
    return 0.0 if dtype in (torch.float32, torch.int8) else torch.finfo(dtype).eps


def _zero_rows(position: int, grad: Array) -> None:
    grad[::3] = 0


def _one_not_finite(position: int, grad: Array) -> None:
    if position % 3 != 1:
        grad.flat[-1] = np.inf if position % 3 else np.nan


def _one_nan(position: int, grad: Array) -> None:
    grad.flat[0] = np.nan


_NEAREST = {"stochastic_rounding": False}
TRIALS = (
    Trial("step-f32"),
    Trial("step-f16", torch.float16, {"maximize": True, "factoring": "matrix"} | _NEAREST),
    Trial("step-bf16", torch.bfloat16, _NEAREST),
    Trial("step-stochastic", torch.bfloat16, {"momentum_dtype": torch.bfloat16}),
    Trial("step-int8", options={"momentum_dtype": torch.int8}),
    Trial("step-corrected", options={"bias_correction": True}, is_first_step=True, steps=2),
    Trial("step-zero-rows", is_first_step=True, edit_gradient=_zero_rows),
    Trial("step-shards", as_shards=True),
    Trial("step-skip", edit_gradient=_one_not_finite),
    # A saturating cast would make 0 of a NaN.
    Trial(
        "step-nan-f16",
        torch.float16,
        {"nonfinite": "propagate"} | _NEAREST,
        _SMALL_SHAPES,
        edit_gradient=_one_nan,
    ),
)
