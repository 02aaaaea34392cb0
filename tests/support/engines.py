"""The back ends that the suite of properties runs over: one for each engine that runs on a host."""

import functools
from unittest import mock

from basalt_npu.optim import engines
from basalt_npu.optim.engines import plain_torch

BACKENDS = [name for name in engines.ENGINES if name != "npu"]
# These give the same bits however the work is divided, so they can be held to equal bits.
NATIVE = [name for name in BACKENDS if name not in ("torch", "compiled")]


@functools.cache
def _traced_only():
    return plain_torch.TorchEngine(plain_torch.compiler(backend="eager"))


def without_code_generation():
    """Have "compiled" trace and guard as always, and then run its graphs as they are.

    Generating code takes ten seconds for each of the suite's many dtypes and kinds of shape.
    test_compiled.py runs generated code, and ``pytest --inductor`` runs the whole suite on it.
    """
    load = engines.load
    return mock.patch.object(
        engines, "load", lambda name: _traced_only() if name == "compiled" else load(name)
    )
