"""The one table of engines. The option ``backend``, ``info``, ``verify`` and the tests read it.

A new engine is a module here, which follows ``_protocol.Engine``, and a row in the table.
"""

import functools
import os
import pkgutil
from typing import NamedTuple

from basalt_npu.optim.engines._protocol import Engine


class Row(NamedTuple):
    """Where an engine is, and which tensors it is for.

    Attributes:
        location: Its module and attribute. It is imported on first use.
        device_types: ``"auto"`` takes the first engine that lists a tensor's kind of device.
        host_variable: If this environment variable is 1, it takes host tensors when it is named.
    """

    location: str
    device_types: tuple[str, ...]
    host_variable: str = ""

    def serves(self, device_type: str) -> bool:
        on_the_host = device_type == "cpu" and os.environ.get(self.host_variable) == "1"
        return on_the_host or device_type in self.device_types


# This engine takes every tensor, so it steps whatever another declines.
FALLBACK = "torch"
ENGINES = {
    "cpu": Row("cpu:ENGINE", ("cpu",)),
    "triton": Row("triton:ENGINE", ("cuda", "xpu"), "TRITON_INTERPRET"),
    "npu": Row("ascend:NPU", ("npu",)),
    "emulator": Row("ascend:EMULATOR", ("cpu",)),
    "emulator:a2": Row("ascend:EMULATOR_A2", ("cpu",)),
    FALLBACK: Row("eager:ENGINE", ()),
}
# Pickled optimizers of state version 1 hold the last two names.
AUTOMATIC = ("auto", "compiled", "fused")


@functools.cache
def load(name: str) -> Engine:
    """The engine of that name in the table."""
    engine: Engine = pkgutil.resolve_name(f"{__name__}.{ENGINES[name].location}")
    return engine


def check_backend(backend: str) -> None:
    """Refuse a value of the option ``backend`` that names nothing."""
    if backend not in AUTOMATIC and backend not in ENGINES:
        raise ValueError(f"CAME: backend must be one of {('auto', *ENGINES)}, got {backend!r}")
