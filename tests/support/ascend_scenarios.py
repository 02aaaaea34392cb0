"""Shards through the Ascend kernel, on the emulator.

Each world and chip takes a part of the other engines' scenarios, since all of them would take long.
"""

from basalt_npu import CAME
from support import sharding_scenarios as shared
from support.came_cases import parameters, train, weights
from support.engines import EMULATED, without_silent_declines


def in_the_kernel(*worlds, backend=EMULATED, **choices):
    register = shared.scenario(*worlds, backend=backend, **choices)
    return lambda function: register(without_silent_declines()(function))


in_the_kernel(2, factoring=("last_two", "matrix"))(shared.placements)
in_the_kernel(3, backend=["emulator:a2"], factoring=["last_two"])(shared.placements)
in_the_kernel(2, backend=["emulator"], way=["fsdp"])(shared.model)
in_the_kernel(2)(shared.a_norm_beyond_float32)
in_the_kernel(2)(shared.ddp_replicas_round_alike)
in_the_kernel(3)(shared.replicas_stay_identical)
in_the_kernel(2)(shared.shards_round_independently)
in_the_kernel(2, mode=("skip", "raise"))(shared.one_rank_has_nan)
in_the_kernel(4, backend=["emulator"], mode=["skip"])(shared.one_rank_has_nan)


@in_the_kernel(4)
def shards_of_several_blocks_and_panels(_, backend):
    """The last three shapes are stacks, or parts of their matrices, and leave some ranks none."""
    params = shared.every_placement(
        [(17_000,), (1100, 130), (3, 8300), (6, 3, 3), (2, 1, 9), (3, 2, 2)]
    )
    options = {"lr": 1e-3, "weight_decay": 0.1, "clip_threshold": 0.9}
    shared.train_shards(CAME(params, **options, backend=backend), range(2))
    reference = train(CAME(weights([param.shape for param in params]), **options), 2)
    shared.assert_equals_one_process(params, parameters(reference))
