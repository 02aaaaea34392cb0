import contextlib

import pytest

from support.engines import BACKENDS, without_code_generation, without_silent_declines


@pytest.fixture(params=BACKENDS)
def backend(request):
    """Every test that takes this holds each engine to the same property."""
    inductor = request.config.getoption("--inductor")
    with (
        contextlib.nullcontext() if inductor else without_code_generation(),
        without_silent_declines(),
    ):
        yield request.param
