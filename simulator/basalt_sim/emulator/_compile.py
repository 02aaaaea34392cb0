"""Compiling an Ascend C source for the host, and loading its entry."""

import ctypes
import os
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from basalt_sim import _emulator

ARCHITECTURES = {"950": 3510, "a2": 2201}

_HEADERS = Path(_emulator.__file__).with_name("_headers")
_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_ENTRY = re.compile(r"\b__global__\b[^;{]*?(\w+)\s*\([^()]*\)\s*\{")


class Entry(NamedTuple):
    """A loaded entry. ``parameters`` has a code for each, as ``emulator/entry.cpp`` describes."""

    name: str
    address: int
    parameters: list[str]


def compile_entry(source: Path, name: str | None, soc: str, flags: Sequence[str]) -> Entry:
    """Build ``source`` into a library that calls the emulator, and load it."""
    if soc not in ARCHITECTURES:
        raise ValueError(f"soc must be '950' or 'a2', got {soc!r}")
    # Read it even if the entry is named, so that a missing file gets Python's own message.
    text = source.read_text(encoding="utf-8", errors="replace")
    name = name or _only_entry(source, text)
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    if shutil.which(compiler[0]) is None:
        raise RuntimeError(
            f"a kernel needs a C++17 compiler, and {compiler[0]!r} was not found; set CXX to one"
        )
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "kernel.so")
        command: list[str | Path] = [
            *compiler, "-std=c++17", "-O1", "-ffp-contract=off", "-shared", "-fPIC",
            "-fvisibility=hidden", f"-D__NPU_ARCH__={ARCHITECTURES[soc]}", f"-DEMU_ENTRY={name}",
            # The vendor's samples hide their <<<...>>> launch from host compilers behind these.
            "-DASCENDC_CPU_DEBUG", "-D__CCE_KT_TEST__",
            "-I", _HEADERS / "include", *flags, "-include", source.resolve(),
            _HEADERS / "entry.cpp", _emulator.__file__, "-o", library,
        ]  # fmt: skip
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if result.returncode != 0:
            raise RuntimeError(f"{source} does not compile for the emulator:\n{result.stderr}")
        loaded = ctypes.CDLL(str(library))
    loaded.emu_parameters.restype = ctypes.c_char_p
    address = ctypes.cast(loaded.emu_call, ctypes.c_void_p).value
    assert address is not None
    return Entry(name, address, loaded.emu_parameters().decode().split())


def _only_entry(source: Path, text: str) -> str:
    names: list[str] = _ENTRY.findall(_COMMENT.sub("", text))
    if len(set(names)) != 1:
        raise ValueError(
            f"{source} must define one __global__ function unless the entry is named, "
            f"got {', '.join(names) or 'none'}"
        )
    return names[0]
