"""The convergence benchmark's tables and figure."""

import math
import statistics
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from basalt_sim.common.files import atomic_write
from convergence_problems import ADAMW, AUTO, AUTO_INT8, CORRECTED, INT8, PLAIN
from convergence_steps import Ratios
from convergence_sweep import Curves, best

COLOURS = {ADAMW: "black", PLAIN: "tab:red"}
COLOURS |= dict.fromkeys((CORRECTED, INT8), "tab:blue") | dict.fromkeys((AUTO, AUTO_INT8), "green")
LISTED_STEPS = (1, 10, 100, 1000, 10_000)


def loss_table(curves: Curves) -> str:
    """Each optimizer at its best rate, and at AdamW's."""
    adamw_rate = best(curves[ADAMW]).rate
    rows = [["Optimizer", "Best rate", "Loss", "Seeds' range", "At AdamW's rate", "Bytes a weight"]]
    for name, points in curves.items():
        rate, losses, size = lowest = best(points)
        shared = next((each for each in points if math.isclose(each.rate, adamw_rate)), None)
        spread = f"{min(losses):.3f} to {max(losses):.3f}" if len(losses) > 1 else "one seed"
        at_adamw_rate = f"{shared.mean:.3f}" if shared else ""
        if shared and len(shared.losses) < len(losses):
            at_adamw_rate += " (one seed)"
        rows.append([name, f"{rate:g}", f"{lowest.mean:.3f}", spread, at_adamw_rate, f"{size:.2f}"])
    return _markdown(rows)


def step_table(sources: dict[str, Ratios]) -> str:
    """The ratio to AdamW's step at some steps, and its median and range over all of them."""
    rows = [["Gradients", "Optimizer", *(f"{step:,}" for step in LISTED_STEPS), "Median", "Range"]]
    for source, ratios in sources.items():
        for name, each in ratios.items():
            figures = [*(each[step - 1] for step in LISTED_STEPS), statistics.median(each)]
            spread = f"{min(each):.2f} to {max(each):.2f}"
            rows.append([source, name, *(f"{figure:.2f}" for figure in figures), spread])
    return _markdown(rows)


def draw(sweeps: dict[str, Curves], sources: dict[str, Ratios], path: Path) -> None:
    """A panel of loss against rate for each problem, and one of step sizes."""
    figure = Figure(figsize=(12, 7), dpi=90, layout="constrained")
    *panels, last = figure.subplots(2, 3).flat
    for axes, (title, curves) in zip(panels, sweeps.items(), strict=True):
        _draw_losses(axes, curves)
        axes.set_title(title)
    legend = {line.get_label(): line for axes in panels for line in axes.lines}
    figure.legend(legend.values(), legend.keys(), loc="outside lower center", ncols=len(legend))
    _draw_steps(last, sources)
    with atomic_write(path) as file:
        figure.savefig(file, format="png")


def _draw_losses(axes: Axes, curves: Curves) -> None:
    for name, points in curves.items():
        style = "-" if len(points) > 1 else "x"
        # Only the first seed ran at every rate, so only its losses compare along a line.
        rates, losses = [point.rate for point in points], [point.losses[0] for point in points]
        axes.plot(rates, losses, style, color=COLOURS[name], label=name, markersize=9)
        if len(points) > 1:
            seeds = [(point.rate, loss) for point in points for loss in point.losses]
            axes.scatter(*zip(*seeds, strict=True), s=9, color=COLOURS[name])
    axes.set(xscale="log", xlabel="peak learning rate", ylabel="held-out loss")
    tried = sorted({point.rate for points in curves.values() for point in points})
    ticks = tried[:: math.ceil(len(tried) / 5)]
    axes.set_xticks(ticks, [f"{rate:g}" for rate in ticks])
    axes.minorticks_off()
    axes.grid(alpha=0.3)


def _draw_steps(axes: Axes, sources: dict[str, Ratios]) -> None:
    for (source, ratios), style in zip(sources.items(), ("--", "-"), strict=True):
        for name, each in ratios.items():
            label = source if name == CORRECTED else None
            steps = range(1, len(each) + 1)
            axes.loglog(steps, each, style, color=COLOURS[name], linewidth=0.8, label=label)
    axes.axhline(1, color=COLOURS[ADAMW], linewidth=0.8)
    axes.set(title="Step size at one rate", xlabel="step", ylabel="times AdamW's")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.grid(alpha=0.3)
    axes.legend()


def _markdown(rows: list[list[str]]) -> str:
    head, *body = ("| " + " | ".join(row) + " |" for row in rows)
    return "\n".join([head, "|---" * len(rows[0]) + "|", *body])
