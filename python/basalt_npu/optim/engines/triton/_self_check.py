"""The check that the kernels must pass on a device before they are given a user's tensors."""

import dataclasses
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from basalt_npu._verify.trials import HOST, Trial
from basalt_npu.optim import engines
from basalt_npu.optim._layout import layout_of
from basalt_npu.optim._slot import Format, Held, Slot
from basalt_npu.optim.engines._protocol import Engine
from basalt_npu.optim.engines.triton._cuts import Kind, kind_of
from basalt_sim.conformance.verdicts import judge
from basalt_sim.contract import Array

# These reach each shape of tile, and each way to cut a parameter into blocks.
SHAPES = {
    Kind.VECTORS: ((4120,), (33,)),
    Kind.FILTERS: ((70, 8, 8), (30, 9, 16), (30, 20, 3, 3), (2100, 1, 1)),
    Kind.MATRICES: (
        *((20, 208), (4100, 16), (2, 45, 48), (7, 1040)),  # Whole rows.
        *((520, 272), (3, 2304), (256, 2064)),  # Blocks of rows, strips, and both.
    ),
}


class Variant(NamedTuple):
    """What decides which compiled kernels a slot needs."""

    kind: Kind
    dtype: torch.dtype
    grad_dtype: torch.dtype
    momentum_dtype: torch.dtype


def variants_of(slot: Slot) -> list[Variant]:
    """A shard is offered before it has its sums, which may show that its filters are shared."""
    kind = kind_of(slot)
    kinds = [kind, Kind.MATRICES] if slot.shard and kind == Kind.FILTERS else [kind]
    dtype, grad_dtype = (  # float64 reaches the kernels as a float32 copy.
        torch.float32 if each == torch.float64 else each
        for each in (slot.param.dtype, slot.grad.dtype)
    )
    return [Variant(each, dtype, grad_dtype, slot.layout.momentum_dtype) for each in kinds]


@dataclass(frozen=True)
class KernelTrial(Trial):
    """A trial whose gradients may have another dtype than the weights.

    Attributes:
        is_scattered: Whether the tensors lie so that the kernels go one element at a time.
    """

    grad_dtype: torch.dtype = torch.float32
    is_scattered: bool = False

    def slots(self, device: torch.device) -> tuple[list[Slot], list[Tensor]]:
        slots, grads = super().slots(device)
        for index, slot in enumerate(slots):
            param, grad = slot.param, grads[index].to(self.grad_dtype)
            if self.is_scattered:
                param, grad = _scattered(param, index % 2 == 0), _scattered(grad, index % 3 == 0)
            slots[index] = slot._replace(tensors=Held(param, slot.state), grad=Format.of(grad))
            grads[index] = grad
        return slots, grads


def _scattered(tensor: Tensor, is_reordered: bool) -> Tensor:
    """A copy at an odd address, which may be channels-last or transposed."""
    axis = max(0, min(1, tensor.ndim - 2)) if is_reordered else -1
    memory = tensor.new_empty(tensor.numel() + 1)[1:]
    return memory.view(tensor.movedim(axis, -1).shape).movedim(-1, axis).copy_(tensor)


def _some_not_finite(position: int, grad: Array) -> None:
    if position in (1, 2):
        grad.flat[-1] = (np.inf, np.nan)[position - 1]


def trials_of(variant: Variant) -> list[KernelTrial]:
    """Trials that reach all the code of a variant's kernels, and compile no others."""
    kind, dtype, grad_dtype, momentum = variant
    shapes = tuple(
        shape
        for shape in SHAPES[kind]
        if layout_of(shape, "last_two", momentum).momentum_dtype == momentum
    )
    formats = "-".join(str(each).removeprefix("torch.") for each in (dtype, momentum))
    name, options = f"step-{kind.value}-{formats}", {"momentum_dtype": momentum}
    plain = KernelTrial(name, dtype, options, shapes, grad_dtype=grad_dtype)
    others = {"stochastic_rounding": False, "maximize": True}
    others["bias_correction"] = momentum != torch.int8  # Its bound is for the plain rate.
    return [
        plain,
        dataclasses.replace(
            plain, name=f"{name}-scattered", options=options | others, is_scattered=True
        ),
        dataclasses.replace(
            plain,
            name=f"{name}-skip",
            edit_gradient=_some_not_finite,
            as_shards=kind == Kind.MATRICES,  # Shards of the other kinds run no code of their own.
        ),
    ]


def check(engine: Engine, device: torch.device, variant: Variant) -> None:
    """Raise unless the variant's kernels build, and agree with the ``torch`` engine."""
    trials = trials_of(variant)
    if device == HOST:  # The interpreter is slow and generates no code. It only has to work.
        trials = [dataclasses.replace(trials[0], shapes=trials[0].shapes[:1])]
    for trial in trials:
        got, want = trial.run(engine, device), trial.run(engines.load(engines.FALLBACK), HOST)
        if not (verdict := judge(got, want, trial.error_bounds(want))).passed:
            raise RuntimeError(
                f"its self-check {trial.name} differs from the torch engine in {verdict.detail}"
            )


# For `basalt-npu verify`: each kind with each format of weights and of momentum.
TRIALS = tuple(
    trial
    for kind in Kind
    for dtype, momentum in (
        (torch.float32, torch.float32),
        (torch.float16, torch.bfloat16),
        (torch.bfloat16, torch.float32 if kind == Kind.VECTORS else torch.int8),
    )
    for trial in trials_of(Variant(kind, dtype, dtype, momentum))
)
