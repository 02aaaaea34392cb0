"""The state of shards: int8 momentum, and shards that are offloaded to the host."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

from basalt_npu import CAME, _cpu
from basalt_npu.optim._sharding.collectives import Axes
from support.came_cases import assert_identical, parameters, random, relative_error, train, weights
from support.sharding_scenarios import (
    BACKENDS,
    every_placement,
    load,
    mesh,
    scenario,
    state_of,
    train_shards,
    whole,
)

ONE_BYTE = {"lr": 1e-3, "momentum_dtype": "int8", "factoring": "auto", "bias_correction": True}


def with_int8(backend="cpu", shard=True):
    """Uneven shards of a matrix and of a convolution, and a shard that is empty on most ranks."""
    network = nn.Sequential(nn.Linear(300, 31), nn.Conv2d(40, 13, 3), nn.Linear(5000, 1))
    for param in network.parameters():
        param.data.zero_()
    if shard:
        fully_shard(network, mesh=mesh())
    return network, CAME(network.parameters(), **ONE_BYTE, backend=backend)


def assert_near_float32(network, steps):
    shapes = [param.shape for param in network.parameters()]
    wide = train(CAME(weights(shapes), **ONE_BYTE | {"momentum_dtype": "float32"}), steps)
    for got, want in zip(network.parameters(), parameters(wide), strict=True):
        assert relative_error(whole(got.detach()), want) < 0.02, want.shape


@scenario(2, 4, backend=BACKENDS)
def int8_momentum_resumes_exactly(folder, backend):
    path = folder / f"int8-{backend}-{dist.get_world_size()}"
    first, second = with_int8(backend), with_int8(backend)
    train_shards(first[1], range(3))
    assert [first[1].state[layer.weight]["exp_avg"].dtype for layer in first[0]] == 3 * [torch.int8]
    checkpoint.save(state_of(*first), checkpoint_id=path)
    load(*second, path)
    for _, optimizer in (first, second):
        train_shards(optimizer, range(3, 6))
    assert_identical(*([whole(p) for p in each[0].parameters()] for each in (first, second)))
    assert_near_float32(first[0], 6)


@scenario(3, saved_by=[2, 4])
def int8_momentum_reshards(folder, saved_by):
    path = folder / f"int8-cpu-{saved_by}"
    parts, single = with_int8(), with_int8(shard=False)
    for each in (parts, single):
        load(*each, path)
    for got, want in zip(parts[1].state.values(), single[1].state.values(), strict=True):
        assert_identical({key: whole(value) for key, value in got.items()}, want)
    train_shards(parts[1], range(3, 6))
    assert_near_float32(parts[0], 6)


@scenario(2)
def int8_momentum_refuses_shards_of_columns(_):
    param = nn.Parameter(distribute_tensor(torch.zeros(64, 512), mesh(), [Shard(1)]))
    with pytest.raises(
        ValueError, match=r"parameter 0 .* int8 momentum needs shards of whole rows"
    ):
        CAME([param], **ONE_BYTE)


def offloaded(value, device_mesh):
    """A shard on the host under a mesh of devices, built as FSDP2's CPUOffloadPolicy builds it."""
    meta = TensorMeta(value.shape, value.stride(), value.dtype)
    shard = value.chunk(2)[dist.get_rank()].clone()
    return DTensor(shard, DTensorSpec(device_mesh, (Shard(0),), meta), requires_grad=False)


@scenario(2)
def offloaded_shards_take_the_fused_step(_):
    device_mesh, shapes = DeviceMesh.from_group(dist.group.WORLD, "cuda"), [(9, 10), (6,)]
    params = [nn.Parameter(offloaded(torch.zeros(shape), device_mesh)) for shape in shapes]
    reference = train(CAME(weights(shapes), 1e-3), 2)
    optimizer = CAME(params, 1e-3)
    with mock.patch.object(_cpu, "ShardedStep", wraps=_cpu.ShardedStep) as fused:
        for step in range(4):
            for index, param in enumerate(params):
                param.grad = offloaded(random(param.shape, 1000 * step + index), device_mesh)
            optimizer.step()
            if step < 2:  # First its own state, then a whole one from a single process.
                optimizer.load_state_dict((reference if step else optimizer).state_dict())
    assert fused.call_count == 3  # Each load makes a new plan.
    for param, want in zip(params, parameters(train(reference, [2, 3])), strict=True):
        assert relative_error(param.to_local(), want.chunk(2)[dist.get_rank()]) < 1e-5
        assert optimizer.state[param]["exp_avg"].to_local().is_cpu


@scenario(2)
def sums_travel_on_a_device_that_the_group_serves(_):
    param = offloaded(torch.zeros(4, 4), DeviceMesh.from_group(dist.group.WORLD, "cuda"))
    for served, device in (("cuda:nccl", "cuda"), ("cpu:gloo,cuda:nccl", "cpu")):
        with mock.patch.object(dist, "get_backend_config", return_value=served):
            assert [axis.device.type for axis in Axes([param]).all()] == [device]


@scenario(2)
def a_dtensor_without_elements_resumes(_):
    def job():
        tensors = (distribute_tensor(torch.zeros(s), mesh(), [Shard(0)]) for s in [(0, 4), (6, 4)])
        network = nn.ParameterList(tensors)
        return network, CAME(network.parameters(), 1e-3)

    first, second = job(), job()
    train_shards(first[1], range(2)).zero_grad()
    set_optimizer_state_dict(*second, get_optimizer_state_dict(*first))
    assert [state["step"] for state in train_shards(second[1], [2]).state.values()] == [3, 3]


@scenario(4)
def a_whole_state_is_cut_as_fsdp_cuts_what_tensor_parallelism_has_cut(_):
    network = nn.Sequential(nn.Linear(6, 10), nn.Linear(10, 14))
    reference = train(CAME(copy.deepcopy(network).parameters(), 1e-3), 1)
    for param, twin in zip(network.parameters(), parameters(reference), strict=True):
        param.data.copy_(reference.state[twin]["exp_avg"])
    parallelize_module(network, mesh()["inner"], {"0": ColwiseParallel(), "1": ColwiseParallel()})
    fully_shard(network, mesh=mesh()["outer"])
    optimizer = CAME(network.parameters(), 1e-3)
    optimizer.load_state_dict(reference.state_dict())
    for param in network.parameters():
        assert_identical(optimizer.state[param]["exp_avg"].to_local(), param.to_local())


@scenario(2)
def a_sharded_step_keeps_its_plan_and_its_buffers(_):
    optimizer = CAME(every_placement([(9, 10), (6,)]), 1e-3)
    buffers = []
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as spy:
        for step in range(3):
            optimizer.param_groups[0]["lr"] /= 2
            train_shards(optimizer, [step])
            buffers.append([call.args[0] for call in spy.call_args_list])
            spy.reset_mock()
    assert len(buffers[0]) == 3
    assert all(a is b for later in buffers[1:] for a, b in zip(buffers[0], later, strict=True))


@scenario(2)
def a_collective_that_fails_between_writes_says_so(_):
    optimizer = train_shards(CAME(every_placement([(9, 10)]), 1e-3), [0])
    with (
        mock.patch.object(dist, "all_reduce", side_effect=[None, None, OSError]),
        pytest.raises(RuntimeError, match=r"half a step.*Resume from a checkpoint"),
    ):
        optimizer.step()
