import pytest

from support.ranks import launch
from support.trainer_scenarios import SCENARIOS


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    return launch(2, tmp_path_factory.mktemp("ranks"), "support.trainer_scenarios")


@pytest.mark.parametrize("name", SCENARIOS[2])
def test_scenario(failures, name):
    assert not failures[name], "\n".join(failures[name])
