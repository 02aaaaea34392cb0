"""What the tests of the Ascend package share."""

import os
import subprocess
from pathlib import Path

from basalt_sim.contract import Operands

ROOT = Path(__file__).resolve().parents[2]
CXX = os.environ.get("CXX", "c++")


def describe(rows, cols, dtypes=("float32",) * 3, **changes):
    """The 12 inputs as the host side sees them: (dtype, shape), or None for an absent one."""
    param, m, factor = map(str, dtypes)
    scalar = ("float32", [1])
    return Operands(
        (param, [rows, cols]), (m, [rows, cols]), (factor, [rows]), (factor, [cols]),
        scalar, scalar, scalar, ("float32", [rows]), ("float32", [cols]), scalar,
    )._replace(**changes)  # fmt: skip


def compile_program(source, output, *flags):
    command = [CXX, "-std=c++17", "-ffp-contract=off", *flags, source, "-o", output]
    subprocess.run(command, check=True)
    return output
