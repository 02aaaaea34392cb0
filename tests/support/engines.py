"""The back ends that the suite of properties runs over: one for each engine that runs on a host."""

import contextlib

from basalt_npu.optim import engines

BACKENDS = [name for name in engines.ENGINES if name not in ("npu", "compiled")]


@contextlib.contextmanager
def serving(backend):
    yield
