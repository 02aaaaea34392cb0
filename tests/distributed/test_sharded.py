import functools

import pytest

from basalt_npu import CAME
from support import all_scenarios, sharding_scenarios
from support.ranks import launch

CASES = [(w, name) for w in (2, 4, 3) for name in all_scenarios.SCENARIOS[w]]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@functools.cache
def failures(world, folder):
    if world == 3:  # It loads the others' checkpoints.
        failures(2, folder)
        failures(4, folder)
    return launch(world, folder, "support.all_scenarios")


@pytest.mark.parametrize(("world", "name"), CASES)
def test_scenario(folder, world, name):
    tracebacks = failures(world, folder)[name]
    assert not tracebacks, "\n".join(tracebacks)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_checkpoint_of_two_ranks_continues_in_one_process(folder):
    failures(2, folder)
    network = sharding_scenarios.Network()
    optimizer = CAME(network.parameters(), 0.5)
    sharding_scenarios.load(network, optimizer, folder / "saved-by-2")
    sharding_scenarios.fit(network, optimizer, range(5, 10))
    sharding_scenarios.assert_trained_like_one_process(network, 10)
