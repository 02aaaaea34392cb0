"""The convergence benchmark's tables."""

import math
import statistics

import torch

from convergence_problems import ADAMW
from convergence_steps import Ratios
from convergence_sweep import Curves, Point, best
from harness import markdown

LISTED_STEPS = (1, 10, 100, 1000, 10_000)


def loss_table(sweeps: dict[str, Curves]) -> str:
    """For each problem, each optimizer at its best rate, and at AdamW's."""
    rows = []
    for title, curves in sweeps.items():
        adamw_rate = best(curves[ADAMW]).rate
        for name, points in curves.items():
            lowest, shared = best(points), _at(points, adamw_rate)
            at_adamw_rate = f"{shared.mean:.3f}" if shared else ""
            if shared and len(shared.losses) < len(lowest.losses):
                at_adamw_rate += " (one seed)"
            problem = title if name == ADAMW else ""
            rows.append([problem, name, f"{lowest.rate:g}", *_losses(lowest), at_adamw_rate])
    head = ("Problem", "Optimizer", "Best rate", "Loss", "Seeds' range", "At AdamW's rate")
    return markdown(head, rows)


def rate_table(curves: Curves) -> str:
    """Each seed's loss at every rate that was tried."""
    rates = sorted({point.rate for points in curves.values() for point in points})
    rows = []
    for name, points in curves.items():
        losses = (point.losses if (point := _at(points, rate)) else [] for rate in rates)
        rows.append([name, *(", ".join(f"{loss:.3f}" for loss in each) for each in losses)])
    return markdown(["Optimizer", *(f"{rate:g}" for rate in rates)], rows)


def rounding_table(points: dict[tuple[torch.dtype, str], Point]) -> str:
    """The loss and the state's size for each dtype of the weights and each optimizer."""
    rows = (
        [str(dtype).removeprefix("torch."), name, *_losses(point), f"{point.bytes_per_weight:.2f}"]
        for (dtype, name), point in points.items()
    )
    return markdown(("Weights", "Optimizer", "Loss", "Seeds' range", "Bytes a weight"), rows)


def step_table(sources: dict[str, Ratios]) -> str:
    """The ratio to AdamW's step at some steps, and its median and range over all of them."""
    head = ["Gradients", "Optimizer", *(f"{step:,}" for step in LISTED_STEPS), "Median", "Range"]
    rows = []
    for source, ratios in sources.items():
        for name, each in ratios.items():
            figures = [*(each[step - 1] for step in LISTED_STEPS), statistics.median(each)]
            spread = f"{min(each):.2f} to {max(each):.2f}"
            rows.append([source, name, *(f"{figure:.2f}" for figure in figures), spread])
    return markdown(head, rows)


def _at(points: list[Point], rate: float) -> Point | None:
    return next((point for point in points if math.isclose(point.rate, rate)), None)


def _losses(point: Point) -> tuple[str, str]:
    spread = f"{min(point.losses):.3f} to {max(point.losses):.3f}"
    return f"{point.mean:.3f}", spread if len(point.losses) > 1 else "one seed"
