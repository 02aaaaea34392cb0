"""Finds each optimizer's best learning rate on a problem, by one rule for all of them."""

import math
import statistics
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from basalt_npu._demo import training
from convergence_problems import ADAMW, CORRECTED, OPTIMIZERS, PLAIN, VARIANTS, Problem
from convergence_results import Results


class Point(NamedTuple):
    """One optimizer at one peak rate, with the held-out loss of each seed."""

    rate: float
    losses: list[float]
    bytes_per_weight: float

    @property
    def mean(self) -> float:
        """The mean over the seeds. It is infinite if one of them diverged."""
        mean = statistics.fmean(self.losses)
        return math.inf if math.isnan(mean) else mean


Curves = dict[str, list[Point]]


def best(points: list[Point]) -> Point:
    """The point with the lowest mean loss, of those that have every seed."""
    return min(points, key=lambda point: (-len(point.losses), point.mean))


def fit(problem: Problem, name: str, rate: float, seed: int) -> training.Run:
    """Train a new model with the optimizer of that name."""
    torch.manual_seed(seed)
    model = problem.model()
    params = [param for param in model.parameters() if param.requires_grad]
    optimizer = OPTIMIZERS[name](params, rate, weight_decay=training.WEIGHT_DECAY)
    run = training.Run(name, model, optimizer, problem.steps)
    for batch in problem.batches(problem.examples()[0], problem.batch, problem.steps, seed):
        run.step(batch)
    return run


def measure(problem: Problem, results: Results, name: str, rate: float, seeds: int) -> Point:
    """Train and evaluate a model for each seed that has no result yet."""

    def loss_and_size(seed: int) -> tuple[float, float]:
        run = fit(problem, name, rate, seed)
        run.evaluate(problem.examples()[1])
        return run.held_out_loss, run.bytes_per_weight

    key = f"{problem.title}, {problem.steps} steps: {name}, lr {rate:g}"
    runs = [
        results.get(f"{key}, seed {seed}", partial(loss_and_size, seed)) for seed in range(seeds)
    ]
    return Point(rate, [loss for loss, _ in runs], bytes_per_weight=runs[0][1])


@torch.no_grad()
def untrained_loss(problem: Problem) -> float:
    """The held-out loss before the first step."""
    torch.manual_seed(0)
    return problem.model().eval()(problem.examples()[1]).item()


def search(
    point: Callable[[float, int], Point], rates: list[float], seeds: int, repeated: int
) -> list[Point]:
    """Try the rates with one seed, and the ``repeated`` best of them with all ``seeds``.

    The rates rise by a constant factor. While the best is at an end, one more is added there.
    """
    factor = rates[1] / rates[0]
    points = [point(rate, 1) for rate in rates]
    while math.isfinite((lowest := best(points)).mean):
        if lowest is points[0] and lowest.mean < points[1].mean:
            points.insert(0, point(lowest.rate / factor, 1))
        elif lowest is points[-1]:
            points.append(point(lowest.rate * factor, 1))
        else:
            break
    leaders = [each.rate for each in sorted(points, key=lambda each: each.mean)[:repeated]]
    return [point(each.rate, seeds) if each.rate in leaders else each for each in points]


def sweep(problem: Problem, results: Results) -> Curves:
    """Search for each optimizer's best rate. Then plain CAME also runs at AdamW's."""
    point = partial(measure, problem, results)
    curves = {
        name: search(partial(point, name), rates, problem.seeds, problem.repeated)
        for name, rates in problem.rates.items()
    }
    if PLAIN in curves and (rate := best(curves[ADAMW]).rate) > curves[PLAIN][-1].rate:
        curves[PLAIN].append(point(PLAIN, rate, 1))
    return curves


def vary(problem: Problem, results: Results, curves: Curves) -> Curves:
    """Run each variant of corrected CAME with one seed, at its best rate and at twice that."""
    rates = [factor * best(curves[CORRECTED]).rate for factor in (1, 2)]
    return {name: [measure(problem, results, name, rate, 1) for rate in rates] for name in VARIANTS}
