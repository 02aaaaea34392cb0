"""Runs the scenarios of support.deepspeed_scenarios, with one launch for each world size."""

import functools

import pytest

from support.deepspeed_scenarios import LONG, SCENARIOS
from support.ranks import launch


@pytest.fixture(scope="module")
def failures(tmp_path_factory, request):
    chosen = {
        (item.callspec.params["world"], item.callspec.params["name"])
        for item in request.session.items
        if item.module is request.module
    }
    folder = tmp_path_factory.mktemp("ranks")

    @functools.cache
    def of(world):
        left_out = [name for name in SCENARIOS[world] if (world, name) not in chosen]
        return launch(world, folder, "support.deepspeed_scenarios", left_out)

    return of


@pytest.mark.parametrize(
    ("world", "name"),
    [
        pytest.param(world, name, marks=[pytest.mark.long] * (name in LONG))
        for world in SCENARIOS
        for name in SCENARIOS[world]
    ],
)
def test_scenario(failures, world, name):
    assert not failures(world)[name], "\n".join(failures(world)[name])
