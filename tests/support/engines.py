"""The back ends that the suite of properties runs over: one for each engine that runs on a host."""

import functools
import math
from unittest import mock

import torch

from basalt_npu.optim import engines
from basalt_npu.optim.engines import ascend, plain_torch

BACKENDS = [name for name in engines.ENGINES if name != "npu"]
# These give the same bits however the work is divided, so they can be held to equal bits.
NATIVE = [name for name in BACKENDS if name not in ("torch", "compiled")]
SLOW = [name for name in BACKENDS if name != "cpu"]
EMULATED = [name for name in BACKENDS if name.startswith("emulator")]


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


def _may_be_declined(task):
    layout, whole = task.layout, task.shard
    sides = (whole.global_rows, whole.global_cols) if whole else (layout.rows, layout.cols)
    is_a_stack = (whole.global_size if whole else layout.size) > math.prod(sides)
    return task.state["exp_avg"].dtype == torch.int8 or (is_a_stack and max(sides) <= 8)


def without_silent_declines():
    """Fail if the Ascend kernel leaves the torch engine anything but int8 momentum and filters.

    Otherwise a test could pass on the emulator's back ends without ever running the kernel.
    """
    prepare = ascend.AscendEngine.prepare

    def checked(engine, tasks):
        batches, declined = prepare(engine, tasks)
        assert all(map(_may_be_declined, declined)), [task.layout.shape for task in declined]
        return batches, declined

    return mock.patch.object(ascend.AscendEngine, "prepare", checked)
