import pytest

from support.engines import BACKENDS, serving


@pytest.fixture(params=BACKENDS)
def backend(request):
    """Every test that takes this holds each engine to the same property."""
    with serving(request.param):
        yield request.param
