"""The demo's plot. Only this module needs matplotlib."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from basalt_npu._demo.training import Run
from basalt_sim.common.files import atomic_write


def check_path(path: Path) -> None:
    """Fail now, not after the training."""
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise ValueError(f"--plot must end in an image type such as .png or .svg, got {path}")
    if path.is_dir() or not path.parent.is_dir():
        raise ValueError(f"--plot must name a file in a folder that exists, got {path}")


def save(runs: Sequence[Run], path: Path) -> None:
    """Draw each run's training loss against the step."""
    figure = Figure(figsize=(7, 4), dpi=130, layout="constrained")
    axes = figure.subplots()
    for run in runs:
        axes.plot(
            run.losses, linewidth=0.9, label=f"{run.name} (held out: {run.held_out_loss:.3f})"
        )
    axes.set(
        xlabel="step", ylabel="training loss (nats per byte)", title="A byte-level transformer"
    )
    axes.grid(alpha=0.3)
    axes.legend()
    with atomic_write(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower())
