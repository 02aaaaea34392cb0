"""``basalt-npu emulate``: run an Ascend C kernel of one's own on the emulator."""

import argparse
import contextlib
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  It teaches NumPy the name "bfloat16".
import numpy as np

from basalt_sim import emulator
from basalt_sim.common.files import atomic_write
from basalt_sim.contract import Array

_ARGUMENTS = """\
Give one ARGUMENT for each parameter of the entry, in order:
  FILE                  an input, or the bytes of a struct
  out:FILE:DTYPE:SHAPE  an output, such as out:z.npy:float16:8x2048
  inout:FILE            a file that is read, and then replaced
  workspace:BYTES       uninitialised memory
  null                  a null pointer
  NUMBER                a number
A FILE that ends in .npy is in NumPy's format; any other holds raw bytes."""


def register(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    """Add the command to the parser."""
    parser = commands.add_parser(
        "emulate",
        help="run an Ascend C kernel of your own on the emulator",
        description="Compile an Ascend C kernel for the host, and run it with every check.",
        epilog=_ARGUMENTS,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("source", type=Path, metavar="SOURCE")
    add("arguments", nargs="+", metavar="ARGUMENT")
    add("--entry", help="the function to launch (default: the only __global__ one)")
    add("--soc", choices=("950", "a2"), default="950", help="the chip (default: %(default)s)")
    add("--cores", type=int, default=1, help="blocks to launch (default: %(default)s)")
    add("-D", dest="macros", action="append", default=[], metavar="MACRO", help="define a macro")
    add("-I", dest="folders", action="append", default=[], metavar="FOLDER", help="find headers")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    """Launch the kernel, and write its outputs only if the emulator has nothing to report."""
    parsed = [_parse(text) for text in args.arguments]
    flags = [f"-D{macro}" for macro in args.macros] + [f"-I{folder}" for folder in args.folders]
    kernel = emulator.Kernel(args.source, args.entry, soc=args.soc, flags=flags)
    stats = kernel.launch(*(value for value, _ in parsed), cores=args.cores)
    for value, path in parsed:
        if path is not None:
            _write(path, value.array)
    lines = {
        "checks": "passed",
        "unified buffer": f"{stats.ub_bytes_used:,} bytes",
        "bytes read": f"{stats.gm_bytes_read:,}",
        "bytes written": f"{stats.gm_bytes_written:,}",
        "copy calls": f"{stats.copies:,}",
        "vector calls": f"{stats.vector_calls:,}",
        "estimated time": f"{stats.estimated_seconds * 1e6:,.1f} µs",
    }
    for label, text in lines.items():
        print(f"{label:<16}{text}")
    return 0


def _parse(text: str) -> tuple[Any, str | None]:
    """An argument of the launch, and the file that it goes to afterwards, if any."""
    kind, _, rest = text.partition(":")
    if kind == "inout":
        return emulator.InPlace(_read(rest)), rest
    try:
        if kind == "out":
            path, dtype, shape = rest.rsplit(":", 2)
            return emulator.Output(np.empty([int(size) for size in shape.split("x")], dtype)), path
        if kind == "workspace":
            return emulator.Workspace(np.empty(int(rest), np.uint8)), None
    except (ValueError, TypeError, MemoryError) as error:
        form = "out:FILE:DTYPE:SHAPE" if kind == "out" else "workspace:BYTES"
        raise ValueError(f"emulate: expected {form}, got {text!r} ({error})") from None
    if text == "null":
        return None, None
    for number in (int, float):
        with contextlib.suppress(ValueError):
            return number(text), None
    return _read(text), None


def _read(path: str) -> Array:
    if not path.endswith(".npy"):
        return np.fromfile(path, np.uint8)
    try:
        array = np.load(path)
    except (ValueError, EOFError) as error:
        raise ValueError(f"emulate: {path} must hold a NumPy array of numbers ({error})") from None
    return np.asarray(array, array.dtype.newbyteorder("="), order="C")


def _write(path: str, array: Array) -> None:
    with atomic_write(path) as file:
        if path.endswith(".npy"):
            np.save(file, array)
        else:
            file.write(array.tobytes())
