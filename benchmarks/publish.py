"""Runs every benchmark, then rewrites docs/performance.md and its chart."""

import multiprocessing
import platform
import re
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from pathlib import Path
from typing import TypeVar

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

import came_step
import core_kernels
import part4_operator
import runtime_step
import sharded_step
import step_memory
from basalt_npu import _cpu
from basalt_npu._common.files import atomic_write
from harness import THREADS, Comparison, table

HERE = Path(__file__).parent
DOCS = HERE.parent / "docs"
PACKAGES = ("torch", "numpy", "came-pytorch", "pytorch_optimizer", "scikit-learn")
T = TypeVar("T")


def alone(function: Callable[[], T]) -> T:
    """Run in a new process, so that no benchmark inherits another's heap or thread pools."""
    print(f"{function.__module__}.{function.__name__}", flush=True)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function).result()


def machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    software = ", ".join(f"{name} {version(name)}" for name in PACKAGES)
    return (
        f"{model[1] if model else platform.machine()}, {multiprocessing.cpu_count()} logical "
        f"cores, {THREADS} threads, instruction set `{_cpu.instruction_set()}`; "
        f"Python {platform.python_version()}, {software}"
    )


def draw(comparisons: list[Comparison], path: Path) -> None:
    """Every bar is the peer's time over ours, whichever way its table states the ratio."""
    figure = Figure(figsize=(8, 0.9 + 0.26 * len(comparisons)), dpi=100, layout="constrained")
    axes = figure.subplots()
    for position, each in enumerate(comparisons):
        low, median, high = sorted(1 / q if each.at_most else q for q in each.quartiles())
        spread = [[median - low], [high - median]]
        axes.barh(position, median - 1, left=1, xerr=spread, color="tab:blue", height=0.7)
        axes.annotate(f" {median:.2f}×", (max(high, 1), position), va="center", fontsize=8)
    labels = [f"{each.case}: {each.peer}".replace("`", "") for each in comparisons]
    axes.set_yticks(range(len(labels)), labels, fontsize=8)
    axes.set(xscale="log", ylim=(len(labels) - 0.4, -0.6))
    axes.set_xlim(0.7, 1.4 * axes.get_xlim()[1])
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_xlabel("times as fast as the peer (median and quartiles)")
    axes.axvline(1, color="black", linewidth=0.8)
    with atomic_write(path) as file:
        figure.savefig(file, format="png")


def main() -> None:
    steps, operator = alone(came_step.run), alone(part4_operator.run)
    page = (
        (HERE / "performance.md.in")
        .read_text(encoding="utf-8")
        .format(
            machine=machine(),
            steps=table(steps + alone(step_memory.run)),
            memory=alone(step_memory.memory_table),
            operator=table(operator),
            sharding=alone(sharded_step.sharding_table),
            core=table(alone(core_kernels.run)),
            runtime=table(alone(runtime_step.run)),
        )
    )
    charted = [each for each in steps if each.peer in came_step.PEERS]
    draw(
        charted + [each for each in operator if "4096×4096" in each.case], DOCS / "performance.png"
    )
    with atomic_write(DOCS / "performance.md") as file:
        file.write(page.encode())


if __name__ == "__main__":
    main()
