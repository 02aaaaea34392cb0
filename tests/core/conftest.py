import functools

import pytest

from support.core_payloads import load_payload


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.bsl"


@pytest.fixture
def stored(path):
    """Store a kind's fields in a file, and load it."""
    return functools.partial(load_payload, path)
