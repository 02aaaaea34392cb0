"""Ranks agree on what they step and on how they round, or all of them raise."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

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


OTHER_OPTIONS = {
    "lr": 2e-3,
    "betas": (0.9, 0.99, 0.9999),
    "eps": (1e-30, 1e-15),
    "weight_decay": 0.1,
    "clip_threshold": 2.0,
    "maximize": True,
    "stochastic_rounding": False,
    "momentum_dtype": "bfloat16",
}


@scenario(2, option=OTHER_OPTIONS)
@scenario(4, option=["lr"])
def an_option_that_differs_in_a_later_step_is_refused(_, option):
    optimizer = train_shards(CAME(sharded([(8, 6), (5,)]), 1e-3), [0])
    before = [param.to_local().clone() for param in parameters(optimizer)]
    if dist.get_rank() == dist.get_world_size() - 1:
        optimizer.param_groups[0][option] = OTHER_OPTIONS[option]
    with pytest.raises(RuntimeError, match="ranks disagree"):
        optimizer.step()
    assert_identical([param.to_local() for param in parameters(optimizer)], before)


@scenario(2, 4, beside=["a matrix", "nothing"], placed=["copies", "shards"], steps=[0, 1])
def a_rank_that_lacks_a_partial_gradient_gets_the_error(_, beside, placed, steps):
    placements = [Replicate() if placed == "copies" else Shard(0)] * mesh().ndim
    param = nn.Parameter(distribute_tensor(torch.zeros(8, 6), mesh(), placements))
    others = sharded([(8, 6)] if beside == "a matrix" else [])
    optimizer = CAME([param, *others], 1e-3)
    for step in range(steps + 1):
        give_sharded_gradients(optimizer, step)
        param.grad = DTensor.from_local(torch.ones(8, 6), mesh(), [Partial()] * mesh().ndim)
        if step < steps:
            optimizer.step()
    before = param.to_local().clone()
    if dist.get_rank() == dist.get_world_size() - 1:
        param.grad = None
    with pytest.raises(RuntimeError, match="ranks disagree"):
        optimizer.step()
    assert_identical(param.to_local(), before)


@scenario(2, backend=BACKENDS)
def replicas_round_alike_whatever_each_rank_has_done(_, backend):
    network = Network().bfloat16()
    torch.manual_seed(dist.get_rank())
    if dist.get_rank() == 0:  # As a search for the learning rate does.
        train(CAME(copy.deepcopy(network).parameters(), 1e-3), 2)
    params = list(network.parameters())[:: 1 if dist.get_rank() else -1]
    optimizer = CAME(params, 1e-3, backend=backend)
    fit(nn.parallel.DistributedDataParallel(network), optimizer, range(5), by_rank=True)
    assert_identical(*from_all_ranks(list(network.parameters())))
