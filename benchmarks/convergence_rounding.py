"""A fine-tune at a small rate, in which most steps are below half a step of a bfloat16 weight."""

import copy
import dataclasses
import functools

import torch
from torch import Tensor, nn

from convergence_problems import ADAMW, CORRECTED, INT8, NEAREST, PROBLEMS, Problem
from convergence_results import Results
from convergence_sweep import Point, fit, measure

RATE = 5e-5
RUNS = (
    (torch.float32, CORRECTED),
    (torch.bfloat16, CORRECTED),
    (torch.bfloat16, INT8),
    (torch.bfloat16, NEAREST),
    (torch.float32, ADAMW),
    (torch.bfloat16, ADAMW),
)


@functools.cache
@torch.enable_grad()
def pretrained() -> nn.Module:
    """The smaller transformer after 1,000 steps on English, with weights that bfloat16 holds."""
    run = fit(dataclasses.replace(PROBLEMS["long"], steps=1000), ADAMW, 4e-3, seed=0)
    return run.model.bfloat16()


class StoredAs(nn.Module):
    """The pretrained model with weights and gradients of one dtype. It computes in float32."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.network = copy.deepcopy(pretrained()).to(dtype)

    def forward(self, windows: Tensor) -> Tensor:
        weights = {name: weight.float() for name, weight in self.network.named_parameters()}
        return torch.func.functional_call(self.network, weights, windows)


def fine_tune(dtype: torch.dtype) -> Problem:
    return dataclasses.replace(
        PROBLEMS["source"],
        title=f"A fine-tune with {dtype} weights",
        model=functools.partial(StoredAs, dtype),
        batch=4,
        steps=600,
    )


def compare(results: Results) -> dict[tuple[torch.dtype, str], Point]:
    """The held-out losses for each dtype of the weights and each optimizer."""
    return {
        (dtype, name): measure(fine_tune(dtype), results, name, RATE, fine_tune(dtype).seeds)
        for dtype, name in RUNS
    }
