"""Small steps on fixed data, for the self-check on an NPU and for ``basalt-npu verify``.

Together they reach every stage of the Ascend kernel. Each is one step from a given state, so
rounding errors cannot build up and the bounds can be tight. Nothing in this module is public.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from basalt_npu.ops.backends.convert import to_array
from basalt_npu.optim._layout import Layout, Shape, layout_of
from basalt_npu.optim._options import Options, read_options
from basalt_npu.optim._task import Shard, Task
from basalt_npu.optim.engines.protocol import Engine, Run
from basalt_sim.contract import Array

HOST = torch.device("cpu")

# Two matrices and a vector that fit one core's buffer; then a matrix of many tiles, one of several
# panels, one of narrow rows, a stack of matrices, and a long vector.
_SMALL_SHAPES = ((16, 100), (97, 5), (33,))
_SHAPES = (*_SMALL_SHAPES, (131, 333), (4, 4133), (1500, 9), (3, 70, 65), (9001,))
# The step is about as large as the weights, so that their rounding cannot hide a wrong one. The
# factors forget quickly for the same reason.
_OPTIONS = {"lr": 0.5, "weight_decay": 0.1, "betas": (0.8, 0.6, 0.7), "clip_threshold": 0.9}
_FLOAT32_BOUND = 2.0**-15


@dataclass(frozen=True)
class Trial:
    """One step of several parameters.

    Attributes:
        dtype: Of weights and gradients.
        options: Those of CAME that differ from the other trials'.
        is_first_step: Whether the state starts as zeros, and not as random numbers.
        as_shards: Whether each parameter steps as its own only shard, phase by phase.
        edit_gradient: Changes the gradient of the parameter at a position.
    """

    name: str
    dtype: torch.dtype = torch.float32
    options: Mapping[str, Any] = field(default_factory=dict)
    shapes: tuple[Shape, ...] = _SHAPES
    is_first_step: bool = False
    as_shards: bool = False
    edit_gradient: Callable[[int, Array], None] | None = None

    @property
    def momentum_dtype(self) -> torch.dtype:
        return self._options().momentum_dtype

    @torch.no_grad()
    def run(self, engine: Engine, device: torch.device) -> dict[str, Array]:
        """Take the step. Return the weights and state by name, and a flag for each skipped one."""
        tasks = self._tasks(device)
        batches, declined = engine.prepare(tasks)
        if declined:
            raise RuntimeError(f"the engine declined a tensor of shape {declined[0].layout.shape}")
        skipped = np.zeros(len(tasks), np.float32)
        for batch in batches:
            skipped[[batch.tasks[index].position for index in _run_alone(batch.run())]] = 1
        return {"skipped": skipped} | _arrays(tasks)

    @np.errstate(invalid="ignore")
    def error_bounds(self, want: Mapping[str, Array]) -> dict[str, Array]:
        """Return how far each element of another correct result may be from ``want``."""
        bounds = {"skipped": np.zeros(())}
        momentum = _rounding_bound(self.momentum_dtype)
        # Rounding at random moves each of the two results by up to a whole step, not half of one.
        weights = _rounding_bound(self.dtype) * (2 if self._options().stochastic_rounding else 1)
        extra = {"exp_avg": momentum, "param": momentum + weights}
        for name, before in _arrays(self._tasks(HOST)).items():
            size = abs(before.astype(np.float64)) + abs(want[name].astype(np.float64))
            # A result can be small because large terms cancel, so the tensor's mean size counts.
            mean = np.where(np.isfinite(size), size, 0).mean()
            bounds[name] = _FLOAT32_BOUND * (size + mean) + extra.get(name.split()[0], 0) * size
        return bounds

    def _options(self) -> Options:
        return read_options({**_OPTIONS, **self.options})

    def _tasks(self, device: torch.device) -> list[Task]:
        # NumPy's generator, since torch's belongs to the user.
        rng, options = np.random.default_rng(list(self.name.encode())), self._options()

        def tensor(values: Array, dtype: torch.dtype) -> Tensor:
            return torch.from_numpy(values).to(dtype).to(device)

        tasks = []
        for position, shape in enumerate(self.shapes):
            layout = layout_of(shape, options.factoring, options.momentum_dtype)
            weights, grad = rng.standard_normal((2, *shape), np.float32)
            grad *= rng.uniform(0.2, 1.5, shape[-1]) * (0.5, 3)[position % 2]  # Clips every other.
            if self.edit_gradient:
                self.edit_gradient(position, grad)
            state: dict[str, Any] = {"step": 0 if self.is_first_step else 7}
            for entry in layout.state:
                values = rng.uniform(-1 if entry.key == "exp_avg" else 0.5, 1, entry.shape)
                if self.is_first_step:
                    values.fill(0)
                state[entry.key] = tensor(values, entry.dtype)
            shard = _only_shard(layout, device) if self.as_shards else None
            param, gradient = tensor(weights, self.dtype), tensor(grad, self.dtype)
            key = int(rng.integers(2**63))
            tasks.append(Task(param, gradient, state, options, layout, key, shard, 0, position))
        return tasks


def _only_shard(layout: Layout, device: torch.device) -> Shard:
    sums = {
        name: torch.zeros(math.prod(shape), dtype=torch.float32, device=device)
        for name, shape in layout.sums().items()
    }
    return Shard(layout.rows, layout.cols, layout.size, sums)


def _run_alone(run: Run) -> list[int]:
    """Run a batch through all its phases. With no other shard, its sums are the totals."""
    try:
        while True:
            next(run)
    except StopIteration as end:
        skipped: list[int] = end.value
        return skipped


def _arrays(tasks: list[Task]) -> dict[str, Array]:
    arrays = {}
    for task in tasks:
        tensors = {entry.key: task.state[entry.key] for entry in task.layout.state}
        for key, tensor in (tensors | {"param": task.param}).items():
            arrays[f"{key} of shape {task.layout.shape}"] = to_array(tensor.cpu())
    return arrays


def _rounding_bound(dtype: torch.dtype) -> float:
    """Two engines may round a 16-bit value to different neighbours."""
    return 0.0 if dtype == torch.float32 else torch.finfo(dtype).eps


def _zero_rows(position: int, grad: Array) -> None:
    grad[::3] = 0


def _one_not_finite(position: int, grad: Array) -> None:
    if position % 3 != 1:
        grad.flat[-1] = np.inf if position % 3 else np.nan


def _one_nan(position: int, grad: Array) -> None:
    grad.flat[0] = np.nan


_NARROW = {"momentum_dtype": torch.bfloat16, "stochastic_rounding": True}
TRIALS = (
    Trial("step-f32"),
    Trial("step-f16", torch.float16, {"maximize": True, "factoring": "matrix"}),
    Trial("step-bf16", torch.bfloat16),
    Trial("step-stochastic", torch.bfloat16, _NARROW),
    Trial("step-zero-rows", is_first_step=True, edit_gradient=_zero_rows),
    Trial("step-shards", as_shards=True),
    Trial("step-skip", options={"nonfinite": "skip"}, edit_gradient=_one_not_finite),
    # A saturating cast would make 0 of a NaN.
    Trial("step-nan-f16", torch.float16, shapes=_SMALL_SHAPES, edit_gradient=_one_nan),
)
