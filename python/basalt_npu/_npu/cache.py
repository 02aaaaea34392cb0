"""Compiles the NPU sources in the wheel on first use, and keeps the libraries for later runs.

The ranks of a job start together and share the cache, often over a network. One of them compiles
while the others wait, and a library appears under its name only when it is whole.
"""

import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from filelock import FileLock

from basalt_npu import _cpu
from basalt_sim.common.files import atomic_write

# CMake installs the sources beside the extension, which an editable install keeps apart from us.
SOURCES = Path(_cpu.__file__).with_name("_npu_sources")


def folder() -> Path:
    """Return the cache's folder, which lies among torch's own compiled extensions."""
    from torch.utils.cpp_extension import get_default_build_root

    return Path(os.environ.get("TORCH_EXTENSIONS_DIR") or get_default_build_root(), "basalt_npu")


def compiled_library(name: str, command: Sequence[str], versions: Mapping[str, str]) -> Path:
    """Return the shared library that a command builds from ``SOURCES``, and build it if need be.

    Args:
        name: Starts the file's name, and stands for the library in errors.
        command: The compiler and its arguments, without ``-o``.
        versions: Of all else that the library depends on. Other versions get another library.

    Raises:
        RuntimeError: The compiler failed. The message has its first error and the path of its log.
        OSError: The compiler cannot be started, or the cache cannot be written.
    """
    library = folder() / f"{name}-{_fingerprint(command, versions)}.so"
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        # The system releases this lock when its holder dies, so a killed job leaves none behind.
        with FileLock(library.with_suffix(".lock")):
            if not library.exists():
                _compile(name, command, library)
    return library


def _fingerprint(command: Sequence[str], versions: Mapping[str, str]) -> str:
    compiler_version = subprocess.run([command[0], "--version"], capture_output=True).stdout
    sources = [(path.name, path.read_bytes()) for path in sorted(SOURCES.rglob("*.*"))]
    facts = (list(command), dict(versions), platform.machine(), compiler_version, sources)
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:20]


def _compile(name: str, command: Sequence[str], library: Path) -> None:
    with tempfile.TemporaryDirectory(prefix="basalt-npu-") as scratch:
        built = Path(scratch, library.name)
        result = subprocess.run(
            [*command, "-o", built], cwd=scratch, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
        if result.returncode == 0:
            with atomic_write(library) as file:
                file.write(built.read_bytes())
            return
    log = library.with_suffix(".log")
    with atomic_write(log) as file:
        file.write(shlex.join(command).encode() + b"\n" + result.stdout)
    errors = (
        line for line in result.stdout.decode(errors="replace").splitlines() if "error" in line
    )
    first_error = next(errors, f"exit status {result.returncode}")
    raise RuntimeError(f"{command[0]} cannot compile {name}: {first_error} (see {log})")
