import pytest

from support.engines import BACKENDS, on_its_device, without_silent_declines

# The two emulated chips run the same source. tests/ascend holds both to the same steps.
_LONG = ("emulator:a2",)


@pytest.fixture(
    params=[pytest.param(name, marks=[pytest.mark.long] * (name in _LONG)) for name in BACKENDS]
)
def backend(request):
    """Every test that takes this holds each engine, on its own device, to the same property."""
    with on_its_device(request.param), without_silent_declines():
        yield request.param
