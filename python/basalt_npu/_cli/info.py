"""``basalt-npu info``: what is installed, and what can run."""

import argparse

import torch

from basalt_npu import __version__, _cpu
from basalt_npu._common.host import ISA_VARIABLE
from basalt_npu._npu import soc
from basalt_npu.ops.backends import BACKENDS
from basalt_npu.optim import engines
from basalt_sim.common.commands import simulator_versions


def register(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser(
        "info", help="print versions, threads, and the engines and back ends that run"
    )
    parser.set_defaults(run=run)


def versions() -> dict[str, str]:
    """Return the versions that results depend on; torch_npu's and CANN's only beside an NPU."""
    found = {"basalt-npu": __version__, **simulator_versions(), "torch": str(torch.__version__)}
    return found if soc.absent_reason() else found | soc.versions()


def soc_name() -> str | None:
    """Return the name of the NPU's chip, or None if there is no NPU."""
    return None if soc.absent_reason() else soc.name()


def device_name(engine: str) -> str:
    """Name the device that an engine would use. The engine must be able to run."""
    device = engines.load(engine).device()
    if device.type == "cpu":
        return "the CPU"
    return f"{device} ({torch.get_device_module(device).get_device_name(device)})"


def run(_: argparse.Namespace) -> int:
    choices = ", ".join(_cpu.instruction_sets())
    threads = f"{torch.get_num_threads()} (follows torch.set_num_threads)"
    facts = {
        **versions(),
        "SoC": soc_name() or "no NPU",
        "instruction set": f"{_cpu.instruction_set()} ({ISA_VARIABLE} can be: {choices})",
        "threads": threads if _cpu.HAS_OPENMP else "1 (built without OpenMP)",
    }
    for name in engines.ENGINES:
        reason = engines.load(name).unavailable_reason()
        facts[f"engine {name}"] = (
            f"cannot run: {reason}" if reason else f"can run on {device_name(name)}"
        )
    for name, backend in BACKENDS.items():
        reason = backend.unavailable_reason()
        facts[f"back end {name}"] = f"cannot run: {reason}" if reason else "can run the operator"
    for name, value in facts.items():
        print(f"{name:<20}{value}")
    return 0
