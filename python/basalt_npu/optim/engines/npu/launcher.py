"""Compiles the step kernel for this machine's chip, and launches it through torch_npu's queue."""

import ctypes
import os
import platform
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from basalt_npu._npu import binding, cache, soc
from basalt_npu.optim.engines.ascend import AscendEngine, Memory
from basalt_sim.contract import Array
from basalt_sim.emulator.step import Launch

_ARCHITECTURES: dict[soc.Family, str] = {"950": "dav-3510", "a2": "dav-2201"}


def unchecked_engine(device: torch.device) -> AscendEngine:
    """Return the Ascend engine for an NPU. This compiles whatever the cache does not have."""
    return AscendEngine(DeviceLauncher(device))


class DeviceLauncher:
    """One NPU, with the kernel and the binding loaded."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.cores = int(soc.torch_npu().npu.get_device_properties(device).vector_core_num)
        library = cache.compiled_library("came_step", _compile_command(), soc.versions())
        # ctypes never unloads a library, so the address stays valid.
        function = ctypes.CDLL(str(library)).launch_came_step
        self._function = ctypes.cast(function, ctypes.c_void_p).value
        self._ops = binding.load("step_binding")

    def takes(self, tensor: Tensor) -> bool:
        """``NpuEngine`` has already set blocked formats aside, in one call for all tensors."""
        return tensor.device == self._device

    def load(self, table: Array, memory: Memory) -> "_Program":
        """Start the table's copy to the device."""
        # From pinned memory the copy does not wait for the device, and torch keeps that memory
        # until the copy has run.
        uploaded = torch.from_numpy(table).pin_memory().to(self._device, non_blocking=True)
        tensors = [*memory.read, *memory.written, memory.workspace]
        return _Program(self._ops.launch, self._function, uploaded, tensors)


class _Program(NamedTuple):
    """``enqueue`` keeps the table and the tensors alive until their launches have been issued."""

    enqueue: Callable[..., None]
    function: int | None
    table: Tensor
    tensors: list[Tensor]

    def launch(self, launches: Sequence[Launch]) -> None:
        if launches:
            stages, cores, work, _ = zip(*launches, strict=True)
            self.enqueue(self.function, self.table, stages, cores, work, self.tensors)


def _compile_command() -> list[str]:
    architecture = _ARCHITECTURES[soc.family()]
    return [
        _find_compiler(),
        *("-std=c++17", "-shared", "-fPIC", "-O3", f"--npu-arch={architecture}"),
        "-ffp-contract=off",  # A fused multiply-add would round once where the emulator does twice.
        "-DASCENDC_DUMP=0",  # Leaves out the support for printing, which slows each launch.
        f"-I{cache.SOURCES}",
        str(cache.SOURCES / "step_launch.asc"),
    ]


def _find_compiler() -> str:
    folders = os.get_exec_path()
    if cann := os.environ.get("ASCEND_HOME_PATH"):
        folders.append(str(Path(cann, f"{platform.machine()}-linux", "ccec_compiler", "bin")))
    if compiler := shutil.which("bisheng", path=os.pathsep.join(folders)):
        return os.path.abspath(compiler)
    raise FileNotFoundError(
        "CANN's compiler, bisheng, is neither on the PATH nor under ASCEND_HOME_PATH. Install the "
        "CANN toolkit, and source its set_env.sh"
    )
