"""Ranks agree on what they step and on how they round, or all of them raise."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import Shard, distribute_tensor

from basalt_npu import CAME
from support.came_cases import assert_identical, parameters, train, weights
from support.sharding_scenarios import (
    BACKENDS,
    Collectives,
    Network,
    fit,
    from_all_ranks,
    give_sharded_gradients,
    mesh,
    scenario,
    train_shards,
)


def sharded(shapes):
    placements = [Shard(0)] * mesh().ndim
    return [nn.Parameter(distribute_tensor(torch.zeros(s), mesh(), placements)) for s in shapes]


DISAGREEMENTS = (
    "order",
    "names",
    "vectors",
    "one gradient",
    "other gradient",
    "no gradients",
    "option",
)


@scenario(2, 3, 4, backend=["cpu"], about=DISAGREEMENTS)
@scenario(2, backend=["torch"], about=["order", "one gradient"])
def ranks_that_disagree_all_raise(_, backend, about):
    odd_one = dist.get_rank() == dist.get_world_size() - 1
    shapes = {"order": [(8, 6), (12, 9)], "vectors": [(8,), (12,)]}.get(about, 2 * [(8, 6)])
    params = sharded(shapes)
    listed = list(zip("ab", params, strict=True)) if about == "names" else params
    if odd_one and about in ("order", "names", "vectors"):
        listed = listed[::-1]
    (plain,) = weights([(4, 4)])
    listed = [("plain", plain) if about == "names" else plain, *listed]
    optimizer = CAME(listed, 1e-3, bias_correction=odd_one and about == "option", backend=backend)
    give_sharded_gradients(optimizer, 0)
    if about == "other gradient":
        params[odd_one].grad = None
    elif odd_one and about.endswith(("gradient", "gradients")):
        for param in params[: 1 + (about == "no gradients")]:
            param.grad = None
    with Collectives() as seen, pytest.raises(RuntimeError, match="ranks disagree"):
        optimizer.step()
    assert seen.calls <= (1 if mesh().ndim == 1 else 4)
    assert not optimizer.state
    assert not any(tensor.any() for tensor in (plain, *(param.to_local() for param in params)))


@scenario(2, 4)
def the_check_adds_no_collective(_):
    for shapes, calls in (([(8, 6), (5,)], 3), ([(5,), (8, 4, 3, 3)], 1)):
        optimizer = CAME(sharded([*shapes, (9,)]), 1e-3)
        give_sharded_gradients(optimizer, 0)
        parameters(optimizer)[-1].grad = None
        with Collectives() as seen:
            optimizer.step()
        assert seen.calls == calls * mesh().ndim
        assert len(optimizer.state) == 2


@scenario(2)
def a_rank_may_have_plain_tensors_of_its_own(_):
    params = [*weights(dist.get_rank() * [(3, 3)]), *sharded([(8, 6)])]
    assert len(train_shards(CAME(params, 1e-3), [0]).state) == len(params)


@scenario(2, backend=BACKENDS, then=("step", "reload", "copy"))
def replicas_round_alike_if_the_optimizer_is_older_than_the_job(_, backend, then):
    network = Network().bfloat16()
    torch.manual_seed(dist.get_rank())
    with mock.patch.object(dist, "is_initialized", return_value=False):
        optimizer = CAME(network.parameters(), 1e-3, stochastic_rounding=True, backend=backend)
        if then == "reload":
            optimizer.load_state_dict(optimizer.state_dict())
        if dist.get_rank() == 0:  # One that never steps must not shift the others' seeds.
            CAME(network.parameters(), 1e-3, stochastic_rounding=True)
    assert len(set(from_all_ranks(optimizer.param_groups[0]["rounding_seed"]))) == 2
    if then == "copy":
        network, optimizer = copy.deepcopy((network, optimizer))
    fit(nn.parallel.DistributedDataParallel(network), optimizer, range(5), by_rank=True)
    assert_identical(*from_all_ranks(list(network.parameters())))


@scenario(2, backend=BACKENDS)
def optimizers_of_one_job_round_independently(_, backend):
    params = [torch.ones(64, 64, dtype=torch.bfloat16, requires_grad=True) for _ in range(2)]
    for param in params:
        options = {"weight_decay": 2.0**-9, "stochastic_rounding": True, "backend": backend}
        train(CAME([param], 1.0, **options), 1, scale=0)
    assert 0.45 < (params[0] == params[1]).float().mean() < 0.55
    assert_identical(*from_all_ranks(params))
