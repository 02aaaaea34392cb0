"""The table of the operator's back ends. A new back end is one module here and one entry.

The rest of basalt_npu may import from this package, but nothing in it is public.
"""

from basalt_npu.ops.backends.base import Backend
from basalt_npu.ops.backends.cpu import CpuBackend
from basalt_npu.ops.backends.emulator import EmulatorBackend
from basalt_npu.ops.backends.npu import NpuBackend
from basalt_npu.ops.backends.plain_torch import TorchBackend
from basalt_npu.ops.backends.simulator import SimulatorBackend

BACKENDS: dict[str, Backend] = {
    "cpu": CpuBackend(),
    "simulator": SimulatorBackend(),
    "emulator": EmulatorBackend(),
    "torch": TorchBackend(),
    "npu": NpuBackend(),
}
# What "auto" means on each kind of device. All other devices get "torch".
_AUTOMATIC = {"cpu": "cpu", "npu": "npu"}


def choose(caller: str, name: str, device_type: str) -> Backend:
    """Return the back end for operands on a kind of device. Only ``"auto"`` is ever replaced."""
    if name == "auto":
        name = _AUTOMATIC.get(device_type, "torch")
    if not isinstance(name, str) or name not in BACKENDS:
        raise ValueError(
            f"{caller}: backend must be 'auto' or one of {tuple(BACKENDS)}, got {name!r}"
        )
    backend = BACKENDS[name]
    if reason := backend.unavailable_reason():
        raise RuntimeError(f"{caller}: backend {name!r} cannot run: {reason}")
    if backend.device_type not in (None, device_type):
        raise ValueError(
            f"{caller}: backend {name!r} needs tensors on the {backend.device_type}, "
            f"got {device_type}"
        )
    return backend
