"""Running a user's own Ascend C kernel."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from basalt_sim import _emulator
from basalt_sim.common.scalars import integer
from basalt_sim.contract import Array
from basalt_sim.emulator._compile import compile_entry
from basalt_sim.emulator._stats import Stats


@dataclass(frozen=True)
class Output:
    """An argument that starts unwritten, and of which the kernel must write every byte."""

    array: Array


@dataclass(frozen=True)
class InPlace:
    """An argument that the kernel may read and write."""

    array: Array


@dataclass(frozen=True)
class Workspace:
    """An argument that starts unwritten, and that the kernel may use as it likes."""

    array: Array


_USES = {Output: "output", InPlace: "in place", Workspace: "workspace"}


class Kernel:
    """An Ascend C source, compiled for the emulator with the compiler in ``CXX``, or ``c++``.

    Args:
        source: The kernel's file.
        entry: The function to launch, with its template arguments if it has any. By default it is
            the file's only ``__global__`` function.
        soc: ``"950"``, or ``"a2"`` for Atlas A2 and A3.
        flags: More arguments for the compiler, such as ``"-DDTYPE_X=half"``.

    Raises:
        RuntimeError: The source does not compile. The message has the compiler's output.
    """

    def __init__(
        self,
        source: str | os.PathLike[str],
        entry: str | None = None,
        *,
        soc: str = "950",
        flags: Sequence[str] = (),
    ) -> None:
        if isinstance(flags, str):
            raise TypeError(f"flags must be a list of strings, got the string {flags!r}")
        self._soc = soc
        self._entry = compile_entry(Path(source), entry, soc, flags)

    def launch(self, *arguments: Any, cores: int = 1, ub_bytes: int | None = None) -> Stats:
        """Run the kernel on each core, with every check.

        Args:
            arguments: One for each parameter of the entry. A pointer takes a read-only array, an
                array in :class:`Output`, :class:`InPlace` or :class:`Workspace`, or ``None``. A
                number takes a number, and a struct takes an array that holds its bytes.
            cores: The number of blocks to launch, at most the chip's cores.
            ub_bytes: The unified buffer of each core, if it is not the chip's.

        Raises:
            KernelError: The kernel did something that is wrong or undefined on a device.
        """
        entry, chip = self._entry, _emulator.chip(self._soc)
        ub_bytes = chip["ub_bytes"] if ub_bytes is None else ub_bytes
        integer(f"{entry.name}: cores", cores, 1, chip["cores"])
        integer(f"{entry.name}: ub_bytes", ub_bytes, 1, MAX_UB_BYTES)
        if len(arguments) != len(entry.parameters):
            raise TypeError(
                f"{entry.name} takes {len(entry.parameters)} arguments, got {len(arguments)}"
            )
        device = _emulator.Device(self._soc, chip["cores"], ub_bytes)
        packed = b""
        for index, (code, value) in enumerate(zip(entry.parameters, arguments, strict=True), 1):
            name = f"argument {index}"
            packed += _pointer(device, name, value) if code[0] == "P" else pack(name, code, value)
        device.launch(cores, entry.address, packed)
        return Stats(**device.stats())


MAX_UB_BYTES = 2**24


def pack(name: str, code: str, value: Any) -> bytes:
    """The bytes of an argument that is passed by value."""
    dtype = np.dtype(code)
    if dtype.kind == "V":
        if not isinstance(value, np.ndarray | np.void):
            raise TypeError(f"{name} is a struct and needs an array, got {type(value).__name__}")
        if value.nbytes != dtype.itemsize:
            raise ValueError(f"{name} is a struct of {dtype.itemsize} bytes, got {value.nbytes}")
        return value.tobytes()
    integers = int | np.integer | np.bool_
    if not isinstance(value, integers | float | np.floating if dtype.kind == "f" else integers):
        raise TypeError(f"{name} must be a number of type {dtype}, got {type(value).__name__}")
    if dtype.kind in "iu" and not np.iinfo(dtype).min <= value <= np.iinfo(dtype).max:
        raise ValueError(f"{name} must fit in {dtype}, got {value}")
    return np.array(value, dtype).tobytes()


def _pointer(device: _emulator.Device, name: str, value: Any) -> bytes:
    """Give the device an argument's array, and return the bytes of its address."""
    if value is None:
        return np.uintp(0).tobytes()
    use = _USES.get(type(value), "input")
    array = value if use == "input" else value.array
    if not isinstance(array, np.ndarray) or array.dtype.hasobject:
        raise TypeError(f"{name} is a pointer and needs an array, got {type(array).__name__}")
    if not array.flags.c_contiguous:
        raise ValueError(f"{name} must be C-contiguous, got strides {array.strides}")
    if not array.dtype.isnative:
        raise ValueError(f"{name} must be in the machine's byte order, got {array.dtype}")
    if use != "input" and not array.flags.writeable:
        raise ValueError(f"{name} must be writeable, got a read-only array")
    device.add(name, array.ctypes.data, array.nbytes, use)
    return np.uintp(array.ctypes.data).tobytes()
