import pytest

from basalt_npu.optim import engines
from support.engines import on_its_device, without_silent_declines


@pytest.fixture
def device():
    """A GPU if there is one, and otherwise the host, for Triton's interpreter."""
    engine = engines.load("triton")
    if reason := engine.unavailable_reason():
        pytest.skip(reason)
    with on_its_device("triton"), without_silent_declines():
        yield engine.device()


@pytest.fixture
def interpreter(device):
    if device.type != "cpu":
        pytest.skip("needs TRITON_INTERPRET=1")


@pytest.fixture
def card(device):
    if device.type != "cuda":
        pytest.skip("needs a GPU")
    return device
