"""The emulator's time estimate against the device times that the vendor has published.

It prints the table in docs/ascend/emulator.md. With --fit it first fits the constants of
simulator/emulator/device/chip.cpp again, on the fitting half of the cases.

The times are from the READMEs under examples/01_simd_cpp_api/05_best_practices in the vendor's
asc-devkit repository: add_high_performance, data_copy and gelu_high_performance.
"""

import argparse
import functools
from pathlib import Path
from typing import NamedTuple

import numpy as np

from basalt_sim import _emulator
from basalt_sim.emulator import Stats
from basalt_sim.emulator._compile import Entry, compile_entry
from basalt_sim.emulator._kernel import pack

SOURCE = Path(__file__).with_name("published_kernels.cpp")
# The published kernels lay out the buffer by hand, and use the part that CANN's calls reserve too.
UB_BYTES = 2**18
FIT, HELD_OUT = True, False


class Work(NamedTuple):
    """An entry of SOURCE and its numbers. One core does 1/`repeats` of the work, to save time."""

    entry: str
    numbers: tuple[int, ...]
    one_core: bool = False
    repeats: int = 1


class Case(NamedTuple):
    name: str
    fitted_on: bool
    microseconds: float
    work: Work


def add(tile: int, buffers: int = 1, bypass: bool = False, gap: int = 0) -> Work:
    return Work("add", (8192**2, tile, buffers, bypass, gap, False))


def add_on_one_core(scalar: bool) -> Work:
    repeats = 1024 if scalar else 1
    return Work("add", (8192**2 // repeats, 4096, 1, False, 0, scalar), True, repeats)


def load(tile: tuple[int, int], cols: int = 12288, slices: int = 1, passes: int = 1) -> Work:
    return Work("load", (12288, cols, *tile, slices, passes))


def cases(soc: str) -> list[Case]:
    large, wide = {"a2": 16384, "950": 21760}[soc], (64, 1024)
    table = [
        ("Add on one core, scalar loop", FIT, 1239689, 1228475, add_on_one_core(scalar=True)),
        ("Add on one core, 8 KiB tiles", FIT, 6910, 8924, add_on_one_core(scalar=False)),
        ("Add, 8 KiB tiles", FIT, 306.6, 310.5, add(4096)),
        ("Add, large tiles", HELD_OUT, 268.5, 251.7, add(large)),
        ("and double-buffered", HELD_OUT, 264.0, 247.7, add(large, 2)),
        ("and inputs bypass L2", HELD_OUT, 187.7, 182.0, add(large, 2, True)),
        ("and no bank conflicts", HELD_OUT, 184.5, None, add(large, 2, True, 256)),
        ("Load, 1 × 64 tiles", FIT, 564.8, 884.1, load((1, 64))),
        ("Load, 64 × 64 tiles", HELD_OUT, 233.5, 208.6, load((64, 64))),
        ("Load, 64 × 1024 tiles", FIT, 215.8, 188.5, load(wide)),
        ("with misaligned rows", FIT, 275.3, 192.1, load(wide, cols=12287)),
        ("all of it four times", HELD_OUT, 828.1, 741.6, load(wide, passes=4)),
        ("each quarter four times", HELD_OUT, 365.7, 355.0, load(wide, slices=4, passes=4)),
        ("GELU", FIT, None, 351.5, Work("gelu", (8192**2, 8192))),
    ]
    return [
        Case(name, half, time, work)
        for name, half, on_a2, on_950, work in table
        if (time := on_a2 if soc == "a2" else on_950) is not None
    ]


@functools.cache
def compiled(name: str, soc: str) -> Entry:
    return compile_entry(SOURCE, name, soc, [])


def run(work: Work, soc: str, constants: dict[str, float]) -> Stats:
    """Any of the chip's constants that are not given keep their values."""
    entry = compiled(work.entry, soc)
    cores = 1 if work.one_core else _emulator.chip(soc)["cores"]
    device = _emulator.Device(soc, cores, UB_BYTES, computes=False, fitted=constants)
    addresses = [(i + 1) << 40 for i in range(len(entry.parameters) - len(work.numbers))]
    for address in addresses:
        device.add("a matrix", address, 2**32, "in place")
    values = zip(entry.parameters, [*addresses, *work.numbers], strict=True)
    arguments = [pack(work.entry, code.replace("P", "u"), value) for code, value in values]
    device.launch(cores, entry.address, b"".join(arguments))
    return Stats(**device.stats())


def estimate(work: Work, soc: str, constants: dict[str, float]) -> float:
    """In microseconds."""
    return run(work, soc, constants).estimated_seconds * 1e6 * work.repeats


def fit(soc: str) -> dict[str, float]:
    """Least squares on the logarithms of the times."""
    from scipy.optimize import least_squares

    start = _emulator.chip(soc)["fitted"]

    def constants(logs: np.ndarray) -> dict[str, float]:
        return {name: start[name] * np.exp(log) for name, log in zip(start, logs, strict=True)}

    def errors(logs: np.ndarray) -> list[float]:
        return [
            np.log(estimate(case.work, soc, constants(logs)) / case.microseconds)
            for case in cases(soc)
            if case.fitted_on
        ]

    return constants(least_squares(errors, np.zeros(len(start)), xtol=1e-3, ftol=1e-3).x)


def table(constants: dict[str, dict[str, float]]) -> str:
    rows: dict[str, list[str]] = {}
    for column, soc in enumerate(("a2", "950")):
        for case in cases(soc):
            error = estimate(case.work, soc, constants.get(soc, {})) / case.microseconds - 1
            half = "fitted" if case.fitted_on else "held out"
            row = rows.setdefault(case.name, [case.name, half, "", "", "", ""])
            row[2 + 2 * column : 4 + 2 * column] = (
                f"{case.microseconds:,}",
                f"{round(100 * error):+}%",
            )
    header = ["Case", "Half", "A2, published µs", "Error", "950, published µs", "Error"]
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * 6, *rows.values()])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--fit", action="store_true", help="fit the constants again")
    constants = {soc: fit(soc) for soc in ("a2", "950")} if parser.parse_args().fit else {}
    for soc, values in constants.items():
        print(soc, *(f"{name}={value:.4g}" for name, value in values.items()))
    print(table(constants))


if __name__ == "__main__":
    main()
