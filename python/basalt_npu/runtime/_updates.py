"""In-place updates of torch tensors from their gradients. No gradient counts as a zero one."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch.optim.adamw import adamw as torch_adamw

from basalt_sim.common import scalars

from ._training_state import TrainingState


class Moments(NamedTuple):
    exp_avg: torch.Tensor
    exp_avg_sq: torch.Tensor

    @classmethod
    def zeros_like(cls, value: torch.Tensor) -> "Moments":
        return cls(torch.zeros_like(value), torch.zeros_like(value))

    @classmethod
    def read(cls, state: TrainingState, name: str, value: torch.Tensor) -> "Moments":
        return cls(
            state.tensor(f"exp_avg/{name}", value.shape),
            state.tensor(f"exp_avg_sq/{name}", value.shape, non_negative=True),
        )

    def save(self, state: TrainingState, name: str) -> None:
        state.put_tensor(f"exp_avg/{name}", self.exp_avg)
        state.put_tensor(f"exp_avg_sq/{name}", self.exp_avg_sq)


class AdamOptions(NamedTuple):
    beta1: float
    beta2: float
    epsilon: float
    weight_decay: float

    def checked(self) -> "AdamOptions":
        return AdamOptions(
            scalars.fraction("beta1", self.beta1),
            scalars.fraction("beta2", self.beta2),
            scalars.positive("epsilon", self.epsilon),
            scalars.non_negative("weight_decay", self.weight_decay),
        )


def require_updatable(name: str, value: torch.Tensor) -> None:
    if not value.is_leaf:
        raise ValueError(f"{name} must be a parameter, got the result of an operator")
    # The fused kernels walk memory in order.
    if not value.is_contiguous():
        raise ValueError(f"{name} must be contiguous, got strides {value.stride()}")


def gradient(value: torch.Tensor) -> torch.Tensor:
    grad = value.grad if value.is_leaf else None
    return torch.zeros_like(value) if grad is None else grad.resolve_neg().contiguous()


def norm(values: Iterable[torch.Tensor]) -> float:
    """The L2 norm over all values, summed in float64, where no float32 square overflows."""
    norms = (torch.linalg.vector_norm(value.detach(), dtype=torch.float64) for value in values)
    return math.hypot(*map(float, norms))


@torch.no_grad()
def sgd(values: Iterable[torch.Tensor], learning_rate: float, weight_decay: float) -> None:
    for value in values:
        change = gradient(value)
        if weight_decay:
            change = change.add(value, alpha=weight_decay)
        value.sub_(change, alpha=learning_rate)


@torch.no_grad()
def adamw(
    values: list[torch.Tensor],
    moments: Sequence[Moments],
    learning_rate: float,
    options: AdamOptions,
    step: int,
) -> None:
    # torch adds one to each counter before it uses it.
    counters = torch.full((len(values),), float(step - 1), dtype=torch.float32, device="cpu")
    # The fused kernel cannot update a tensor with torch's lazy negation bit, so it gets a copy.
    resolved = [value.resolve_neg() for value in values]
    torch_adamw(
        resolved,
        [gradient(value) for value in values],
        [pair.exp_avg for pair in moments],
        [pair.exp_avg_sq for pair in moments],
        [],
        list(counters.unbind()),
        fused=True,
        amsgrad=False,
        beta1=options.beta1,
        beta2=options.beta2,
        lr=learning_rate,
        weight_decay=options.weight_decay,
        eps=options.epsilon,
        maximize=False,
    )
    for value, updated in zip(values, resolved, strict=True):
        if value.is_neg():
            value.copy_(updated)
    # The fused kernel does not tell autograd, which would then differentiate an old graph with
    # the new weights.
    torch.autograd.graph.increment_version(values)
