"""The size of CAME's steps over AdamW's, when both get the same gradients and learning rate."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from basalt_npu._demo import training
from convergence_problems import ADAMW, CORRECTED, OPTIMIZERS, PLAIN, PROBLEMS

STEPS = 10_000
TRAINING_RATE = 1e-3
Ratios = dict[str, list[float]]


def noise(steps: int = STEPS) -> Iterator[list[Tensor]]:
    """Independent normal gradients for one matrix."""
    generator = torch.Generator().manual_seed(0)
    for _ in range(steps):
        yield [torch.randn(128, 128, generator=generator)]


def transformer(steps: int = STEPS) -> Iterator[list[Tensor]]:
    """The gradients of the smaller transformer's matrices while AdamW trains it."""
    problem = PROBLEMS["long"]
    torch.manual_seed(0)
    model = problem.model()
    optimizer = OPTIMIZERS[ADAMW](model.parameters(), TRAINING_RATE)
    for batch in training.batches(problem.examples()[0], problem.batch, steps, seed=0):
        optimizer.zero_grad()
        model(batch).backward()
        yield [param.grad for param in model.parameters() if param.ndim == 2]
        optimizer.step()


def ratios(gradients: Iterable[list[Tensor]]) -> Ratios:
    """For plain and corrected CAME, the L2 norm of each step over that of AdamW's."""
    optimizers = {}
    norms: Ratios = {ADAMW: [], PLAIN: [], CORRECTED: []}
    for grads in gradients:
        for name, history in norms.items():
            if name not in optimizers:
                zeros = [torch.zeros_like(grad, requires_grad=True) for grad in grads]
                optimizers[name] = OPTIMIZERS[name](zeros, 1.0, weight_decay=0.0)
            params = optimizers[name].param_groups[0]["params"]
            # From zero, the weights after a step are that step.
            for param, grad in zip(params, grads, strict=True):
                param.detach().zero_()
                param.grad = grad
            optimizers[name].step()
            history.append(torch.nn.utils.get_total_norm(params).item())
    adamw = norms.pop(ADAMW)
    return {
        name: [round(ours / theirs, 4) for ours, theirs in zip(history, adamw, strict=True)]
        for name, history in norms.items()
    }
