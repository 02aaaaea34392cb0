"""Runs every benchmark, then rewrites docs/performance.md, its chart and the README's table."""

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

import ascend_estimates
import came_step
import core_kernels
import device_counts
import offloaded_step
import part4_operator
import runtime_step
import shape_sweep
import sharded_step
import step_memory
from basalt_npu import _cpu
from basalt_sim.common.files import atomic_write
from basalt_sim.emulator import plan_step
from harness import THREADS, Comparison, markdown, rounded, table

HERE = Path(__file__).parent
DOCS, README = HERE.parent / "docs", HERE.parent / "README.md"
# The README's table stands between two of these lines.
MARK = "<!-- Written by ./build.sh bench. -->\n"
PACKAGES = ("torch", "numpy", "came-pytorch", "pytorch_optimizer", "scikit-learn")
T = TypeVar("T")


def alone(function: Callable[..., T], *arguments: object) -> T:
    """Run in a new process, so that no benchmark inherits another's heap or thread pools."""
    print(f"{function.__module__}.{function.__name__}", *arguments, flush=True)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    software = ", ".join(f"{name} {version(name)}" for name in PACKAGES)
    return (
        f"{model[1] if model else platform.machine()}, {multiprocessing.cpu_count()} logical "
        f"cores, {THREADS} threads, instruction set `{_cpu.instruction_set()}`; "
        f"Python {platform.python_version()}, {software}"
    )


def draw(comparisons: list[Comparison], path: Path) -> None:
    figure = Figure(figsize=(8, 0.9 + 0.26 * len(comparisons)), dpi=100, layout="constrained")
    axes = figure.subplots()
    for position, each in enumerate(comparisons):
        low, median, high = each.quartiles()
        spread = [[median - low], [high - median]]
        axes.barh(position, median - 1, left=1, xerr=spread, color="tab:blue", height=0.7)
        axes.annotate(f" {rounded(median)}×", (max(high, 1), position), va="center", fontsize=8)
    labels = [f"{each.case}: {each.peer}".replace("`", "") for each in comparisons]
    axes.set_yticks(range(len(labels)), labels, fontsize=8)
    axes.set(xscale="log", ylim=(len(labels) - 0.4, -0.6))
    axes.set_xlim(min(0.7, axes.get_xlim()[0]), 1.4 * axes.get_xlim()[1])
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_xlabel("times as fast as the peer (median and quartiles)")
    axes.axvline(1, color="black", linewidth=0.8)
    with atomic_write(path) as file:
        figure.savefig(file, format="png")


def slowest(comparisons: list[Comparison]) -> Comparison:
    """The comparison in which we do worst, which is that with the fastest peer."""
    return min(comparisons, key=lambda each: each.speed)


def headline(adamw: list[Comparison], cames: list[Comparison]) -> str:
    """A row for each kind of hardware, which says how its figure was found."""
    rows = []
    for work in came_step.MODELS:
        fused = next(each for each in adamw if each.case == work.name)
        other = slowest([each for each in cames if each.case == work.name])
        result = (
            f"{rounded(fused.speed)}× the speed of fused AdamW, and "
            f"{rounded(other.speed)}× that of the fastest other CAME"
        )
        hardware = "CPU, two x86 cores" if work is came_step.GPT2 else f"CPU: {work.name}"
        rows.append((hardware, result, "measured"))
    bytes_moved = "28 to 32 bytes a weight to fused AdamW's 28, in 13 launches at most"
    rows.append(("GPU", bytes_moved, "counted by the tests; no time has been measured"))
    for soc, chip in (("950", "Ascend 950"), ("a2", "Atlas A2 and A3")):
        cost = plan_step(came_step.GPT2.shapes, soc=soc)
        seconds = cost.stats.estimated_seconds
        result = (
            f"{seconds * 1e3:.1f} ms, {seconds / cost.floor_seconds:.2f}× the time that the "
            "memory needs for 28 bytes a weight"
        )
        rows.append((chip, result, "estimated"))
    return markdown(("Hardware", "Result", "Kind of figure"), rows)


def shapes_table() -> str:
    rows = []
    for kind in shape_sweep.KINDS:
        found = alone(shape_sweep.run, [kind])
        worst, best = slowest(found), max(each.speed for each in found)
        rows.append((kind, len(found), f"{rounded(worst.speed)}×", worst.case, f"{rounded(best)}×"))
    return markdown(("Kind of shape", "Shapes", "Our least speed", "On", "Our greatest"), rows)


def rewrite(path: Path, text: str) -> None:
    with atomic_write(path) as file:
        file.write(text.encode())


def main() -> None:
    adamw, cames, engines = (alone(came_step.run, name) for name in came_step.CASES)
    operator = alone(part4_operator.run, ["large", "formulas", "fresh_output", "tiny"])
    template = (HERE / "performance.md.in").read_text(encoding="utf-8")
    page = template.format(
        machine=machine(),
        adamw=table(adamw),
        cames=table(cames),
        shapes=shapes_table(),
        memory=alone(step_memory.memory_table),
        counts=alone(device_counts.counts_table),
        engines=table(engines),
        estimates=alone(ascend_estimates.estimates_table),
        operator=table(operator),
        sharding=alone(sharded_step.sharding_table),
        offloading=alone(offloaded_step.offload_table),
        core=table(alone(core_kernels.run)),
        runtime=table(alone(runtime_step.run)),
    )
    draw(adamw + cames, DOCS / "performance.png")
    rewrite(DOCS / "performance.md", page)
    before, _, after = README.read_text(encoding="utf-8").split(MARK)
    rewrite(README, f"{before}{MARK}\n{headline(adamw, cames)}\n\n{MARK}{after}")


if __name__ == "__main__":
    main()
