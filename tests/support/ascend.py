"""What the tests of the Ascend package share."""

import os
import subprocess
from pathlib import Path

import numpy as np

from basalt_sim.contract import Operands

ROOT = Path(__file__).resolve().parents[2]
CXX = os.environ.get("CXX", "c++")
PART4_FLOATS = [f"-DDTYPE_{name}=float" for name in ("PARAM_IN", "M", "R_IN")]


def describe(rows, cols, dtypes=("float32",) * 3, **changes):
    """The 12 inputs as the host side sees them: (dtype, shape), or None for an absent one."""
    param, m, factor = map(str, dtypes)
    scalar = ("float32", [1])
    return Operands(
        (param, [rows, cols]), (m, [rows, cols]), (factor, [rows]), (factor, [cols]),
        scalar, scalar, scalar, ("float32", [rows]), ("float32", [cols]), scalar,
    )._replace(**changes)  # fmt: skip


def c_string(text):
    """An array from which a test's kernel can read the name of what it is to do."""
    return np.frombuffer(text.encode() + b"\0", np.uint8)


def compile_program(source, output, *flags):
    command = [CXX, "-std=c++17", "-ffp-contract=off", *flags, source, "-o", output]
    subprocess.run(command, check=True)
    return output
