"""The table of engines, and of the back ends that offer tasks to them.

A new engine is one module here, which follows ``protocol.Engine``, and one entry in each table.
"""

import functools
import importlib
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor

from basalt_npu._common.torch_private import has_own_dispatch, is_faking
from basalt_npu.ops.backends import BACKENDS as OPERATOR_BACKENDS

if TYPE_CHECKING:
    from basalt_npu.optim.engines.protocol import Engine

# Each engine's module and attribute. They are imported on first use.
ENGINES = {
    "cpu": "cpu:ENGINE",
    "npu": "npu:ENGINE",
    "torch": "plain_torch:EAGER",
    "compiled": "plain_torch:COMPILED",
    "emulator": "ascend_emulator:ASCEND_950",
    "emulator:a2": "ascend_emulator:ASCEND_A2",
}


class Backend(NamedTuple):
    """A value of the option ``backend``.

    Attributes:
        engines: Each is offered what those before it have declined.
        device_type: If it has one, it takes only tensors on that kind of device.
    """

    engines: tuple[str, ...]
    device_type: str | None = None


BACKENDS = {
    "auto": Backend(("cpu", "npu", "torch")),
    "fused": Backend(("cpu", "npu", "compiled")),  # What fused=True makes of "auto".
    "cpu": Backend(("cpu",), "cpu"),
    "torch": Backend(("torch",)),
    "compiled": Backend(("compiled",)),
    "emulator": Backend(("emulator", "torch"), "cpu"),
    "emulator:a2": Backend(("emulator:a2", "torch"), "cpu"),
    "npu": Backend(("npu", "torch"), "npu"),
}


@functools.cache
def load(name: str) -> "Engine":
    module, attribute = ENGINES[name].split(":")
    engine: Engine = getattr(importlib.import_module(f"{__name__}.{module}"), attribute)
    return engine


def starts_with_cpu(backend: str) -> bool:
    return BACKENDS[backend].engines[0] == "cpu"


def check_backend(backend: str, param: Tensor, grad: Tensor, name: str) -> None:
    """Refuse a parameter that a back end was asked for by name and cannot step."""
    device_type = BACKENDS[backend].device_type
    if device_type is not None and device_type != param.device.type:
        if reason := OPERATOR_BACKENDS[device_type].unavailable_reason():
            raise RuntimeError(f"CAME: backend {backend!r} cannot run: {reason}")
        raise ValueError(
            f"CAME: backend {backend!r} needs tensors on the {device_type}, "
            f"got {name} on {param.device}"
        )
    if device_type == "cpu" and (has_own_dispatch(param) or has_own_dispatch(grad) or is_faking()):
        raise ValueError(
            f"CAME: backend {backend!r} needs plain tensors with real values, got {name} as a "
            f'{type(param).__name__} with a {type(grad).__name__} for its gradient. Use "auto"'
        )
