"""Shards through the Triton kernels: in the interpreter over gloo, or on two GPUs over NCCL."""

import functools
import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard

from basalt_npu import CAME
from support import sharding_scenarios as shared
from support.came_cases import parameters, relative_error, train, weights
from support.engines import without_silent_declines
from support.triton_interpreter import speed_up

IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


def placements(_):
    """With uneven and empty shards. The interpreter is too slow for the others' ten steps."""
    params = shared.every_placement([(37,), (2, 13), (31, 17), (3, 1, 3)])
    options = {"lr": 1e-3, "weight_decay": 0.1, "bias_correction": True}
    shared.train_shards(CAME(params, **options, backend="triton"), range(2))
    reference = train(CAME(weights([param.shape for param in params]), **options), 2)
    shared.assert_equals_one_process(params, parameters(reference))


def fsdp(_, offload):
    """All ranks see one batch, so each must end with its part of what one process gets."""
    device = torch.device("cpu" if IS_INTERPRETED else f"cuda:{dist.get_rank()}")
    if not IS_INTERPRETED:
        torch.cuda.set_device(device)
        torch.backends.cudnn.allow_tf32 = False
    group = dist.new_group(backend="gloo" if IS_INTERPRETED else "nccl")
    policy = CPUOffloadPolicy() if offload else OffloadPolicy()
    start, alone, network = shared.Network(), shared.Network(), shared.Network().to(device)
    fully_shard(network, mesh=DeviceMesh.from_group(group, device.type), offload_policy=policy)
    optimizer = CAME(network.parameters(), 1e-3, backend="auto" if offload else "triton")
    network.register_forward_pre_hook(lambda _, inputs: inputs[0].to(device))
    shared.fit(network, optimizer, range(3))
    shared.fit(alone, CAME(alone.parameters(), 1e-3), range(3))

    def mine(model):
        halves = [each.tensor_split([-(-len(each) // 2)]) for each in model.parameters()]
        return torch.cat([each[dist.get_rank()].flatten() for each in halves])

    got = torch.cat([param.to_local().cpu().flatten() for param in network.parameters()])
    assert relative_error(got - mine(start), mine(alone) - mine(start)) < 1e-4


def in_the_interpreter(function, **choices):
    def run(folder):
        speed_up()
        with without_silent_declines():
            function(folder, **choices)

    return run


ON_GPUS = {f"fsdp-offload-{each}": functools.partial(fsdp, offload=each) for each in (False, True)}
INTERPRETED = {
    2: {
        "placements": in_the_interpreter(placements),
        "fsdp": in_the_interpreter(fsdp, offload=False),
        "large_norm": in_the_interpreter(shared.a_norm_beyond_float32, backend="triton"),
        "replicas": in_the_interpreter(shared.ddp_replicas_round_alike, backend="triton"),
        "noise": in_the_interpreter(shared.shards_round_independently, backend="triton"),
        "nan": in_the_interpreter(shared.one_rank_has_nan, backend="triton", mode="raise"),
    },
    4: {"placements": in_the_interpreter(placements)},
}
SCENARIOS = INTERPRETED if IS_INTERPRETED else {2: ON_GPUS}
