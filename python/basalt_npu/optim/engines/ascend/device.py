"""Compiles the step kernel for this machine's chip, and launches it through torch_npu's queue."""

import ctypes
import os
import platform
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import cast

import torch
from torch import Tensor

from basalt_npu._npu import binding, cache, soc
from basalt_npu.optim._options import Numbers
from basalt_npu.optim._slot import Slot
from basalt_npu.optim.engines._protocol import Gradients
from basalt_npu.optim.engines.ascend.table import KernelRules, Spread, TableProgram, written_tensors
from basalt_sim.planner import Launch

_ARCHITECTURES: dict[soc.Family, str] = {"950": "dav-3510", "a2": "dav-2201"}


@dataclass(frozen=True)
class DeviceEngine(KernelRules):
    """The kernel on one NPU, with no self-check and nothing to fall back on.

    Attributes:
        function: The address of ``launch_came_step``.
    """

    npu: torch.device
    cores: int
    function: int
    spread: Spread = field(default_factory=Spread)

    @classmethod
    def compiled_for(cls, npu: torch.device) -> "DeviceEngine":
        """Load the kernel and its binding, and compile whatever the cache does not have."""
        cores = int(soc.torch_npu().npu.get_device_properties(npu).vector_core_num)
        library = cache.compiled_library("came_step", _compile_command(), soc.versions())
        # ctypes never unloads a library, so the address stays valid.
        function = ctypes.cast(ctypes.CDLL(str(library)).launch_came_step, ctypes.c_void_p).value
        binding.load("step_binding")
        return cls(npu, cores, function or 0)

    def unavailable_reason(self) -> str | None:
        return None

    def device(self) -> torch.device:
        return self.npu

    def declines(self, slot: Slot) -> str | None:
        if binding.load("step_binding").is_blocked(slot.param):
            return "torch_npu stores its weights in a blocked format"
        return super().declines(slot)

    def bind(self, slots: Sequence[Slot], steps: Sequence[int]) -> "DeviceProgram":
        return DeviceProgram(self, slots, steps)


class DeviceProgram(TableProgram):
    """Its launcher, in csrc/npu/step_binding.cpp, keeps memory alive while launches are queued."""

    def __init__(self, engine: DeviceEngine, slots: Sequence[Slot], steps: Sequence[int]) -> None:
        ops = binding.load("step_binding")
        tensors = [tensor for slot in slots for tensor in written_tensors(slot).values()]
        for tensor in filter(ops.is_blocked, tensors):  # Only a state that a user has put there.
            tensor.data = _plain_copy(tensor)
        super().__init__(slots, steps, engine.cores, engine.spread)
        tensors += [self.workspace, self.arrays.gradients, self.arrays.steps]
        self._launcher = ops.new_launcher(engine.function, self.cores, self.table, tensors)

    def load(self, gradients: Gradients, numbers: Sequence[Numbers]) -> None:
        if blocked := self._launcher.hold(gradients.tensors):
            tensors, addresses = list(gradients.tensors), gradients.addresses.copy()
            for position in blocked:
                tensors[position] = copy = _plain_copy(cast(Tensor, tensors[position]))
                addresses[position] = copy.data_ptr()
            gradients = Gradients(tensors, addresses)
            self._launcher.hold(tensors)
        super().load(gradients, numbers)

    def launch(self, launches: list[Launch], *, starts: bool, ends: bool) -> None:
        work, lists = [each.work for each in launches], [each.lists for each in launches]
        self._launcher.launch(work, lists, ends)


def _plain_copy(tensor: Tensor) -> Tensor:
    """A copy whose memory follows its strides. ``empty_like`` would take over a blocked format."""
    copy = torch.empty_strided(
        tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device
    )
    return copy.copy_(tensor)


def _compile_command() -> list[str]:
    architecture = _ARCHITECTURES[soc.family()]
    return [
        _find_compiler(),
        *("-std=c++17", "-shared", "-fPIC", "-O3", f"--npu-arch={architecture}"),
        "-ffp-contract=off",  # A fused multiply-add would round once where the emulator does twice.
        *("-mllvm", "-cce-aicore-jump-expand=true"),  # A plain jump may not span the kernel.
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
