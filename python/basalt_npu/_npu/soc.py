"""Which Ascend chip (SoC) this machine has, as torch_npu reports it."""

import importlib
import importlib.util
import re
from typing import Any, Literal

Family = Literal["950", "a2"]  # Atlas A3 has the architecture of A2.


def torch_npu() -> Any:
    """Import torch_npu and return it."""
    return importlib.import_module("torch_npu")


def name() -> str:
    """Return the SoC's full name, such as ``Ascend950PR_9579``."""
    return str(torch_npu().npu.get_device_name())


def versions() -> dict[str, str]:
    """Return the versions of torch_npu and of the CANN toolkit that it has loaded."""
    module = torch_npu()
    return {"torch_npu": str(module.__version__), "CANN": module.utils.get_cann_version()}


def family() -> Family:
    """Return the SoC's architecture, or raise ``RuntimeError`` if we have no code for it."""
    soc = name()
    if soc.startswith("Ascend950"):
        return "950"
    # Without a digit, Ascend910B is a chip of the generation before.
    if re.match(r"Ascend910(B\d|_93)", soc):
        return "a2"
    raise RuntimeError(f"basalt-npu needs an Ascend 950, Atlas A2 or Atlas A3, got {soc}")


def has_builtin_operator() -> bool:
    """Whether CANN brings its own ApplyCamePart4. If not, our vendor package must."""
    return family() == "a2"


def absent_reason() -> str | None:
    """Say why torch_npu reaches no NPU of any kind, or return None if it reaches one."""
    if importlib.util.find_spec("torch_npu") is None:
        return "torch_npu is not installed"
    try:
        return None if torch_npu().npu.is_available() else "torch_npu finds no device"
    except (ImportError, OSError, RuntimeError) as error:
        return f"torch_npu does not load: {error}"


def unavailable_reason() -> str | None:
    """Say why there is no NPU that we have code for, or return None if there is one."""
    if reason := absent_reason():
        return reason
    try:
        family()
    except RuntimeError as error:
        return str(error)
    return None
