"""The engines that the suite of properties runs over: each one that can run on this machine."""

import contextlib
import importlib.util
import os
from unittest import mock

import torch

from basalt_npu.optim import _survey, engines

if not torch.cuda.is_available():  # Triton reads this when a kernel is defined.
    os.environ.setdefault("TRITON_INTERPRET", "1")


def _can_run(name):
    module = engines.ENGINES[name].location.partition(":")[0]
    if importlib.util.find_spec(f"{engines.__name__}.{module}") is None:
        return False
    try:
        return engines.load(name).unavailable_reason() is None
    except (ImportError, AttributeError):
        return False


BACKENDS = [name for name in engines.ENGINES if _can_run(name)]
SLOW = [name for name in BACKENDS if name != "cpu"]
EMULATED = [name for name in BACKENDS if name.startswith("emulator")]


def on_its_device(backend):
    """Have new tensors made on the device that an engine serves."""
    device = engines.load(backend).device()
    return contextlib.nullcontext() if device.type == "cpu" else device


def _may_be_declined(slot):
    return torch.float64 in (slot.param.dtype, slot.grad.dtype)


def without_silent_declines():
    """Fail if an engine that was asked for leaves the torch engine what it should take.

    Otherwise a test could pass on an engine without ever running it.
    """
    route = _survey.route

    def checked(slot, *arguments):
        found = route(slot, *arguments)
        if slot.settings.backend not in (*engines.AUTOMATIC, found.engine):
            assert _may_be_declined(slot), found
        return found

    return mock.patch.object(_survey, "route", checked)
