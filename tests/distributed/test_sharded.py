import functools

import pytest

from basalt_npu import CAME
from support import all_scenarios, sharding_scenarios
from support.engines import SLOW
from support.ranks import launch


def is_long(world, name):
    """Whether this repeats, on more ranks and a slow engine, what two ranks have checked."""
    is_slow = not set(name.split("-")).isdisjoint(SLOW)
    return world > 2 and is_slow and name in all_scenarios.SCENARIOS[2]


CASES = [
    pytest.param(world, name, marks=[pytest.mark.long] if is_long(world, name) else [])
    for world in (2, 4, 3)
    for name in all_scenarios.SCENARIOS[world]
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def failures(folder, pytestconfig):
    @functools.cache
    def of_world(world):
        if world == 3:  # It loads the others' checkpoints.
            of_world(2)
            of_world(4)
        long = [name for name in all_scenarios.SCENARIOS[world] if is_long(world, name)]
        left_out = [] if pytestconfig.getoption("--long") else long
        return launch(world, folder, "support.all_scenarios", left_out)

    return of_world


@pytest.mark.parametrize(("world", "name"), CASES)
def test_scenario(failures, world, name):
    tracebacks = failures(world)[name]
    assert not tracebacks, "\n".join(tracebacks)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_checkpoint_of_two_ranks_continues_in_one_process(folder, failures):
    failures(2)
    network = sharding_scenarios.Network()
    optimizer = CAME(network.parameters(), 0.5)
    sharding_scenarios.load(network, optimizer, folder / "saved-by-2")
    sharding_scenarios.fit(network, optimizer, range(5, 10))
    sharding_scenarios.assert_trained_like_one_process(network, 10)
