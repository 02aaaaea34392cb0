"""Finds each optimizer's best learning rate on a problem, by one rule for all of them."""

import math
import statistics
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from basalt_npu._demo import training
from convergence_problems import ADAMW, OPTIMIZERS, PLAIN, WITH_INT8, Problem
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


def train(problem: Problem, name: str, rate: float, seed: int) -> tuple[float, float]:
    """The held-out loss after one run, and the optimizer's bytes of state for each weight."""
    examples, held_out = problem.examples()
    torch.manual_seed(seed)
    model = problem.model()
    params = [param for param in model.parameters() if param.requires_grad]
    optimizer = OPTIMIZERS[name](params, rate, weight_decay=training.WEIGHT_DECAY)
    run = training.Run(name, model, optimizer, problem.steps)
    for batch in training.batches(examples, problem.batch, problem.steps, seed):
        run.step(batch)
    run.evaluate(held_out)
    return run.held_out_loss, run.bytes_per_weight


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
    """Search for each optimizer's best rate.

    Then int8 momentum runs at float32 momentum's best rate, and plain CAME at AdamW's.
    """

    def point(name: str, rate: float, seeds: int) -> Point:
        key = f"{problem.title}, {problem.steps} steps: {name}, lr {rate:g}"
        runs = [
            results.get(f"{key}, seed {seed}", partial(train, problem, name, rate, seed))
            for seed in range(seeds)
        ]
        return Point(rate, [loss for loss, _ in runs], bytes_per_weight=runs[0][1])

    curves = {}
    for name, rates in problem.rates.items():
        curves[name] = search(partial(point, name), rates, problem.seeds, problem.repeated)
        if int8 := WITH_INT8.get(name):
            curves[int8] = [point(int8, best(curves[name]).rate, problem.seeds)]
    if PLAIN in curves and (rate := best(curves[ADAMW]).rate) > curves[PLAIN][-1].rate:
        curves[PLAIN].append(point(PLAIN, rate, 1))
    return curves
