"""The ``"npu"`` back end: Ascend NPUs, through torch_npu. Safe to import without it."""

import functools
import importlib
import importlib.util
import os
import warnings
from pathlib import Path

import torch
from torch import Tensor

from basalt_npu.ops.backends.base import TensorBackend, Tracing
from basalt_npu.ops.backends.convert import dense
from basalt_npu.ops.backends.npu import binding, soc
from basalt_sim.contract import Operands

_VENDOR = "basalt_npu"


class NpuBackend(TensorBackend):
    """Runs our vendor package on the Ascend 950, and the built-in operator on Atlas A2 and A3."""

    device_type = "npu"
    tracing = Tracing.TORCH_OP

    def unavailable_reason(self) -> str | None:
        return unavailable_reason()

    def is_exact(self) -> bool:
        return soc.route(soc.soc_name()) == "package"

    def compute(self, x: Operands) -> tuple[Tensor, Tensor, Tensor]:
        return apply(x)


@functools.cache
def unavailable_reason() -> str | None:
    """Say why the operator cannot run on an NPU here, or give None if it can."""
    if importlib.util.find_spec("torch_npu") is None:
        return "torch_npu is not installed"
    try:
        if not importlib.import_module("torch_npu").npu.is_available():
            return "torch_npu finds no device"
        route = soc.route(soc.soc_name())
    except (ImportError, OSError) as error:
        return f"torch_npu does not load: {error}"
    except RuntimeError as error:
        return str(error)
    if route == "package" and not _package_is_installed():
        return (
            f"the Ascend 950 needs the vendor package {_VENDOR}, which is in neither "
            "ASCEND_CUSTOM_OPP_PATH nor ASCEND_OPP_PATH; `./build.sh package` builds it"
        )
    return None


def _package_is_installed() -> bool:
    folders = [Path(entry) for entry in os.environ.get("ASCEND_CUSTOM_OPP_PATH", "").split(":")]
    folders.append(Path(os.environ.get("ASCEND_OPP_PATH", ""), "vendors", _VENDOR))
    return any(
        folder.name == _VENDOR and (folder / "op_api" / "lib" / "libcust_opapi.so").exists()
        for folder in folders
    )


def apply(x: Operands) -> tuple[Tensor, Tensor, Tensor]:
    """Run the operator on checked operands that are not empty, and all tensors on one NPU."""
    x = Operands._make(None if tensor is None else dense(tensor) for tensor in x)
    if soc.route(soc.soc_name()) == "package":
        param, r, c = binding.load().run_package(*x)
        return param, r, c
    inputs = soc.builtin_inputs(x, torch.clone, Tensor.float)
    param, r, c = inputs["param"], inputs["r"], inputs["c"]
    binding.load().run_builtin(list(inputs.values()), param, r, c)
    return param.to(x.param_in.dtype), r.to(x.r_in.dtype), c.to(x.c_in.dtype)


def register_converter() -> None:
    """Teach torchair the torch ops. Does nothing without torch_npu."""
    if importlib.util.find_spec("torch_npu") is None:
        return
    try:
        importlib.import_module("torch_npu")  # It brings torchair.
        importlib.import_module("basalt_npu.ops.backends.npu.converter").register()
    except Exception as error:  # A broken torchair must not take eager mode or the CPU with it.
        warnings.warn(f"basalt_npu cannot serve torchair's graph mode: {error}", stacklevel=2)
