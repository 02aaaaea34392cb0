"""The engines that the suite of properties runs over: each one that can run on this machine."""

import contextlib
from unittest import mock

from basalt_npu.optim import _survey, engines
from support.triton_interpreter import is_interpreted, speed_up

BACKENDS = [name for name in engines.ENGINES if engines.load(name).unavailable_reason() is None]
SLOW = [name for name in BACKENDS if name != "cpu"]
EMULATED = [name for name in BACKENDS if name.startswith("emulator")]


def on_its_device(backend):
    """Have new tensors made on the device that an engine serves."""
    if is_interpreted(backend):
        speed_up()
    device = engines.load(backend).device()
    return contextlib.nullcontext() if device.type == "cpu" else device


def without_silent_declines():
    """Fail if an engine that was asked for leaves a tensor to the torch engine.

    Otherwise a test could pass on an engine without ever running it.
    """
    route = _survey.route

    def checked(slot, *arguments):
        found = route(slot, *arguments)
        assert slot.settings.backend in (*engines.AUTOMATIC, found.engine), found
        return found

    return mock.patch.object(_survey, "route", checked)
