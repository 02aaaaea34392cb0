"""Savers and trainers on two ranks. A run that stops and resumes must equal one that does not."""

import contextlib
import copy
import functools
import itertools
import os
import re
import warnings
from unittest import mock

import accelerate
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Shard

from basalt_npu import CAME, step_during_backward
from support.came_cases import assert_identical, random
from support.sharding_scenarios import mesh
from support.wrapped_tensors import Wrapper

SCENARIOS = {2: {}}
OPTIONS = {
    "defaults": {},
    "every option": {
        "bias_correction": True,
        "momentum_dtype": "int8",
        "factoring": "auto",
        "stochastic_rounding": True,
        "nonfinite": "skip",
    },
}
WAYS = {
    "sharded": {},
    "offloaded": {"cpu_offload": True},
    "flattened": {"flatten_optimizer_state_dict": True},
    "lenient": {"strict": False, "ignore_frozen_params": True},
    "whole": {"full_state_dict": True},
    "broadcast": {"full_state_dict": True, "cpu_offload": True, "broadcast_from_rank0": True},
}


def scenario(**choices):
    def register(function):
        for values in itertools.product(*choices.values()):
            bound = functools.partial(function, **dict(zip(choices, values, strict=True)))
            SCENARIOS[2]["-".join([function.__name__, *map(str, values)])] = bound

    return register


def network():
    """Uneven shards, a convolution and a matrix that are large enough for int8, a frozen bias."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv1d(48, 33, 3), nn.Flatten(), nn.Tanh(), nn.Linear(66, 65))
    model[0].bias.requires_grad_(False)
    return model


def groups_of(model):
    return [{"params": model[0].parameters()}, {"params": model[3].parameters(), "lr": 3e-3}]


def job(lr=1e-3, **options):
    model = fully_shard(network(), mesh=mesh())
    return model, CAME(groups_of(model), lr, **options)


def fit(model, optimizer, steps, backward=torch.Tensor.backward, hooked=False):
    dtype = next(model.parameters()).dtype
    for step in steps:
        backward(model(random((4, 48, 4), 2 * step + dist.get_rank(), dtype)).square().mean())
        if not hooked:
            optimizer.step()
        optimizer.zero_grad()
    return [getattr(p, "_local_tensor", p).detach().clone() for p in model.parameters()]


def hand_over(first, second, way, path):
    """Bring the weights across as they are, and the optimizer's state through a file."""
    second[0].load_state_dict(first[0].state_dict())
    options = StateDictOptions(**WAYS[way])
    saved = get_optimizer_state_dict(*first, options=options)
    if options.full_state_dict:
        torch.save(saved, file := path.with_suffix(f".{dist.get_rank()}"))
        loaded = torch.load(file, weights_only=True)
    else:
        checkpoint.save(saved, checkpoint_id=path)
        loaded = get_optimizer_state_dict(*second, options=options)
        checkpoint.load(loaded, checkpoint_id=path)
    set_optimizer_state_dict(*second, loaded, options=options)


@scenario(way=WAYS, options=OPTIONS)
def state_dict_options(folder, way, options):
    first, second = job(**OPTIONS[options]), job(0.5, **OPTIONS[options])
    fit(*first, range(2))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "CAME")
        hand_over(first, second, way, folder / f"{way}-{options}")
    assert_identical(fit(*second, range(2, 4)), fit(*first, range(2, 4)))


# For each option, what an error or a warning must mention. Some of them are torch's.
MISMATCHES = {
    "correction": ({"bias_correction": True}, "bias_correction"),
    "bfloat16": ({"momentum_dtype": "bfloat16"}, "momentum_dtype='float32'"),
    "int8": ({"momentum_dtype": "int8"}, "momentum_dtype=|exp_avg_scale"),
    "factoring": ({"factoring": "auto"}, "exp_avg_sq_(row|col)|must match the size"),
}


@scenario(way=["sharded", "whole", "broadcast"], option=MISMATCHES, change=["added", "left out"])
def other_options_resume_exactly_or_say_so(folder, way, option, change):
    options, message = MISMATCHES[option]
    saved_with, made_with = ({}, options) if change == "added" else (options, {})
    first, second = job(**saved_with), job(**made_with)
    fit(*first, range(1))
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "CAME")
            hand_over(first, second, way, folder / f"{way}-{option}-{change}")
    except (ValueError, KeyError, RuntimeError, UserWarning, checkpoint.CheckpointException) as e:
        assert re.search(message, str(e)), e  # noqa: PT017
    else:
        assert_identical(fit(*second, [1]), fit(*first, [1]))


@contextlib.contextmanager
def accelerator_with_fsdp2(state_dict_type):
    """accelerate turns FSDP on only for accelerators. Everything after that choice is its own."""
    rank = str(dist.get_rank())
    ranks = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    with mock.patch.dict(os.environ, ranks | {"MASTER_ADDR": "127.0.0.1"}):
        plugin = accelerate.FullyShardedDataParallelPlugin(
            fsdp_version=2, state_dict_type=state_dict_type
        )
        accelerator = accelerate.Accelerator(cpu=True)
        for state in (accelerate.PartialState(), accelerator.state):
            state.distributed_type = accelerate.DistributedType.FSDP
        accelerator.state.fsdp_plugin = plugin
        try:
            yield accelerator
        finally:
            accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


@scenario(state_dict_type=["SHARDED_STATE_DICT", "FULL_STATE_DICT"], options=OPTIONS)
def accelerate_fsdp2(folder, state_dict_type, options):
    path, results = folder / f"{state_dict_type}-{options}", []
    for resumes in (False, True):
        with accelerator_with_fsdp2(state_dict_type) as accelerator:
            model = network()
            optimizer = CAME(groups_of(model), 0.5 if resumes else 1e-3, **OPTIONS[options])
            model, optimizer = accelerator.prepare(model, optimizer)
            assert isinstance(optimizer.param_groups[0]["params"][0], DTensor)
            if resumes:
                accelerator.load_state(path)
            else:
                fit(model, optimizer, range(2), accelerator.backward)
                accelerator.save_state(path)
                accelerator.wait_for_everyone()
            results.append(fit(model, optimizer, range(2, 4), accelerator.backward))
    assert_identical(*results)


@scenario(options=OPTIONS)
def zero_redundancy_optimizer(_, options):
    def make(lr):
        model = nn.parallel.DistributedDataParallel(network().bfloat16())
        params = model.parameters()
        return model, ZeroRedundancyOptimizer(params, CAME, lr=lr, **OPTIONS[options])

    first, second = make(1e-3), make(0.5)
    fit(*first, range(2))
    first[1].consolidate_state_dict()
    saved = [first[1].state_dict() if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(saved)
    second[0].load_state_dict(first[0].state_dict())
    second[1].load_state_dict(copy.deepcopy(saved[0]))
    assert_identical(fit(*second, range(2, 4)), fit(*first, range(2, 4)))


@scenario()
def stepping_during_backward_under_fsdp2(_):
    hooked = job(bias_correction=True)
    with step_during_backward(hooked[1]):
        got = fit(*hooked, range(3), hooked=True)
    assert_identical(got, fit(*job(bias_correction=True), range(3)))


@scenario()
def shards_that_are_wrapper_subclasses(_):
    def run(wrap, backend):
        shard = random((6, 9), dist.get_rank())
        param = nn.Parameter(DTensor.from_local(wrap(shard), mesh(), [Shard(0)]))
        optimizer = CAME([param], 1e-2, backend=backend)
        for step in range(2):
            grad = random((6, 9), 10 * step + dist.get_rank())
            param.grad = DTensor.from_local(grad, mesh(), [Shard(0)])
            optimizer.step()
            optimizer.load_state_dict(optimizer.state_dict())
        return shard

    assert_identical(run(Wrapper, "auto"), run(lambda shard: shard, "torch"))
