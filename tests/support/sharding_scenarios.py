"""What every rank runs in tests/distributed. One process, on whole tensors, is the reference."""

import copy
import functools
import itertools
import math
from collections import Counter, defaultdict
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils._python_dispatch import TorchDispatchMode

from basalt_npu import CAME, step_during_backward
from basalt_npu.optim.engines.eager import pieces
from support.came_cases import (
    assert_identical,
    parameters,
    random,
    relative_error,
    snapshot,
    train,
    weights,
)
from support.host import host

SCENARIOS = defaultdict(dict)
BACKENDS = ("cpu", "torch")
# With uneven shards and, where a side is 1 or 2, empty ones.
SHAPES = [(), (1,), (37,), (1, 1), (2, 13), (13, 2), (131, 67), (5, 7, 3, 3), (2, 11, 9)]


def scenario(*worlds, **choices):
    def register(function):
        for values in itertools.product(*choices.values()):
            bound = functools.partial(function, **dict(zip(choices, values, strict=True)))
            for world in worlds:
                SCENARIOS[world]["-".join([function.__name__, *map(str, values)])] = bound
        return function

    return register


@functools.cache
def mesh():
    if dist.get_world_size() == 4:
        return init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))
    return init_device_mesh("cpu", (dist.get_world_size(),))


def whole(tensor):
    if not isinstance(tensor, DTensor):
        return tensor
    if any(type(placement) not in (Shard, Replicate) for placement in tensor.placements):
        return tensor.full_tensor()
    # In torch 2.9, full_tensor fails on a 2-D mesh with uneven or empty shards.
    places = like(tensor, torch.arange(tensor.numel()).view(tensor.shape)).to_local()
    result = torch.empty(tensor.shape, dtype=tensor.dtype)
    for where, values in from_all_ranks((places, tensor.to_local().detach())):
        result.view(-1)[where] = values
    return result


def like(param, value):
    if not isinstance(param, DTensor):
        return value
    return distribute_tensor(value, param.device_mesh, param.placements, src_data_rank=None)


def every_placement(shapes=SHAPES, dtype=torch.float32, scale=0.0):
    """Each shape in each way that the mesh can hold it, and as a plain tensor."""
    params = []
    for plain in weights(shapes, dtype, scale):
        ways = [Replicate(), *map(Shard, range(plain.dim()))]
        for placements in itertools.product(ways, repeat=mesh().ndim):
            shards = distribute_tensor(
                plain.detach().clone(), mesh(), placements, src_data_rank=None
            )
            params.append(nn.Parameter(shards))
        params.append(plain)
    return params


def give_sharded_gradients(optimizer, step):
    for index, param in enumerate(parameters(optimizer)):
        param.grad = like(param, random(param.shape, 1000 * step + index, param.dtype))


def train_shards(optimizer, steps):
    for step in steps:
        give_sharded_gradients(optimizer, step)
        optimizer.step()
    return optimizer


def assert_equals_one_process(params, reference):
    got = [whole(param.detach()) for param in params]
    for param, value, want in zip(params, got, reference, strict=True):
        error = relative_error(value, want)
        assert error < 1e-5, (error, param.shape, getattr(param, "placements", None))


def from_all_ranks(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


@scenario(2, 3, 4, backend=BACKENDS, factoring=("last_two", "matrix"))
def placements(_, backend, factoring):
    shapes = SHAPES if factoring == "last_two" else SHAPES[-2:]
    options = {"lr": 1e-3, "weight_decay": 0.1, "factoring": factoring}
    options["bias_correction"] = factoring == "matrix"
    params = every_placement(shapes)
    train_shards(CAME(params, **options, backend=backend), range(10))
    reference = train(CAME(weights([p.shape for p in params]), **options), 10)
    assert_equals_one_process(params, parameters(reference))


@scenario(2)
def shards_in_pieces(_):
    shapes = [(131, 67), (3, 1100), (130, 3, 3), (900,)]
    params = every_placement(shapes)
    with mock.patch.object(pieces, "MOST_FLOATS", 1000):
        train_shards(CAME(params, 1e-3, nonfinite="raise", backend="torch"), range(3))
    reference = train(CAME(weights([p.shape for p in params]), 1e-3), 3)
    assert_equals_one_process(params, parameters(reference))


@scenario(2)
def threads_share_a_large_shard(_):
    shape = (1600, 1400)  # Each shard is past the 2^20 elements from which threads share it.
    params = every_placement([shape])
    with host(threads=2):
        train_shards(CAME(params, 1e-3), range(2))
    assert_equals_one_process(params, parameters(train(CAME(weights(4 * [shape]), 1e-3), 2)))


@scenario(2, backend=BACKENDS)
def a_norm_beyond_float32(_, backend):
    grad = random((16, 24), 0, scale=1e15)
    grad[3:] = grad[:, -1] = 0
    grad[-1, -1] = 1e-15
    params, (reference,) = every_placement([grad.shape]), weights([grad.shape])
    for param in (*params, reference):
        param.grad = like(param, grad)
    CAME([*params, reference], 1e-3, nonfinite="raise", backend=backend).step()
    assert_equals_one_process(params, [reference] * len(params))


class Network(nn.Sequential):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(
            nn.Conv2d(2, 5, 3), nn.Flatten(), nn.Linear(20, 12), nn.Tanh(), nn.Linear(12, 7),
            nn.LayerNorm(7), nn.Linear(7, 1),
        )  # fmt: skip


def loss_of(model, step, rank=0):
    dtype = next(model.parameters()).dtype
    return (model(random((8, 2, 4, 4), 10 * step + rank, dtype)) - 1).square().mean()


def parallelize(model, way):
    if way in ("tp", "fsdp+tp"):
        plan = {"2": ColwiseParallel(), "4": RowwiseParallel()}
        parallelize_module(model, mesh()["inner"] if mesh().ndim == 2 else mesh(), plan)
    if way != "tp":
        over = mesh()["outer"] if way == "fsdp+tp" else mesh()
        for part in (model[0], model[2], model):
            fully_shard(part, mesh=over)
    return model


@scenario(2, 3, way=["fsdp"], backend=BACKENDS)
@scenario(2, way=["tp"], backend=["cpu"])
@scenario(4, way=["hybrid", "fsdp+tp"], backend=BACKENDS)
def model(_, way, backend):
    """The gradients come from a real backward pass; the weights that they move start at zero."""
    network = parallelize(Network(), way)
    params = [nn.Parameter(torch.zeros_like(param)) for param in network.parameters()]
    reference = weights([param.shape for param in params])
    optimizers = CAME(params, 1e-3, backend=backend), CAME(reference, 1e-3)
    for step in range(10):
        network.zero_grad()
        loss_of(network, step).backward()
        for source, param, plain in zip(network.parameters(), params, reference, strict=True):
            param.grad, plain.grad = source.grad, whole(source.grad)
        for optimizer in optimizers:
            optimizer.step()
    assert_equals_one_process(params, reference)


def fit(network, optimizer, steps, by_rank=False, hooked=False):
    for step in steps:
        optimizer.zero_grad()
        loss_of(network, step, dist.get_rank() if by_rank else 0).backward()
        if not hooked:
            optimizer.step()


def assert_trained_like_one_process(network, steps):
    reference = Network()
    fit(reference, CAME(reference.parameters(), 1e-3), range(steps))
    start = Network().parameters()
    got = [whole(param.detach()) for param in network.parameters()]
    changes = [(a - s, b - s) for a, b, s in zip(got, reference.parameters(), start, strict=True)]
    got, want = (torch.cat([c.flatten() for c in each]) for each in zip(*changes, strict=True))
    assert relative_error(got, want) < 1e-4  # The weights' own float32 steps are in this too.


@scenario(2, way=["fsdp", "hooks", "ddp", "zero"])
@scenario(3, way=["zero"])
def training(_, way):
    network = Network()
    if way in ("ddp", "zero"):
        network = nn.parallel.DistributedDataParallel(network)
    else:
        parallelize(network, "fsdp")
    if way == "zero":
        optimizer = ZeroRedundancyOptimizer(network.parameters(), CAME, lr=1e-3)
    else:
        optimizer = CAME(network.parameters(), 1e-3)
    if way == "hooks":
        step_during_backward(optimizer)
    fit(network, optimizer, range(10), hooked=way == "hooks")
    assert_trained_like_one_process(network, 10)


@scenario(2, wrapped=["before", "after"])
def stepping_during_backward_under_ddp_is_refused(_, wrapped):
    network = Network()
    optimizer = CAME(network.parameters(), 1e-3)
    if wrapped == "after":
        step_during_backward(optimizer)
    replicated = nn.parallel.DistributedDataParallel(network)
    with pytest.raises(RuntimeError, match="under DistributedDataParallel"):  # noqa: PT012
        if wrapped == "before":
            step_during_backward(optimizer)
        loss_of(replicated, 0).backward()
    assert_identical(list(network.parameters()), list(Network().parameters()))


@scenario(2, backend=BACKENDS)
def ddp_replicas_round_alike(_, backend):
    network = nn.parallel.DistributedDataParallel(Network().bfloat16())
    torch.manual_seed(dist.get_rank())
    optimizer = CAME(network.parameters(), 1e-3, stochastic_rounding=True, backend=backend)
    fit(network, optimizer, range(5), by_rank=True)
    assert_identical(*from_all_ranks(snapshot(optimizer)))


@scenario(3, 4, backend=BACKENDS)
def replicas_stay_identical(_, backend):
    torch.manual_seed(dist.get_rank())
    params = every_placement([(37,), (31, 17), (5, 7, 3, 3)], torch.bfloat16, 0.1)
    optimizer = CAME(params, 1e-3, stochastic_rounding=True, backend=backend)
    train_shards(optimizer, range(5))
    tensors = [
        t for p in params for t in (p, *optimizer.state[p].values()) if isinstance(t, DTensor)
    ]
    everyone = from_all_ranks((mesh().get_coordinate(), [t.to_local().detach() for t in tensors]))
    for (here, mine), (there, theirs) in itertools.combinations(everyone, 2):
        for tensor, a, b in zip(tensors, mine, theirs, strict=True):
            places = zip(tensor.placements, here, there, strict=True)
            if all(placement.is_replicate() or i == j for placement, i, j in places):
                assert_identical(a, b)


@scenario(2, backend=BACKENDS)
def shards_round_independently(_, backend):
    param = nn.Parameter(distribute_tensor(torch.ones(64, 32).bfloat16(), mesh(), [Shard(0)]))
    param.grad = torch.zeros_like(param)
    CAME([param], 1.0, weight_decay=2.0**-9, stochastic_rounding=True, backend=backend).step()
    top, bottom = whole(param).chunk(2)
    assert 0.4 < (top == bottom).float().mean() < 0.6


@scenario(2, 4, backend=BACKENDS, mode=("skip", "raise"))
def one_rank_has_nan(_, backend, mode):
    params = every_placement([(6,), (9, 10), (4, 4, 4, 4)])
    params = [param for param in params if isinstance(param, DTensor)]
    optimizer = train_shards(CAME(params, 1e-3, nonfinite=mode, backend=backend), [0])

    def local_values(param):
        values = (param, *optimizer.state[param].values())
        return copy.deepcopy([v.detach().to_local() if torch.is_tensor(v) else v for v in values])

    before = [local_values(param) for param in params]
    give_sharded_gradients(optimizer, 1)
    if dist.get_rank() == dist.get_world_size() - 1:
        for param in params[1:]:
            param.grad.to_local().view(-1)[-1] = math.nan
    if mode == "raise":
        with pytest.raises(FloatingPointError, match="parameter 1 of group 0"):
            optimizer.step()
    else:
        optimizer.step()
    assert optimizer.nonfinite_count == len(params) - 1
    assert optimizer.state[params[0]]["step"] == 2
    assert_identical([local_values(param) for param in params[1:]], before[1:])


@scenario(2)
def every_rank_raises_for_one_ranks_plain_tensor(_):
    optimizer = CAME(every_placement([(6,)]), 1e-3, nonfinite="raise")
    give_sharded_gradients(optimizer, 0)
    parameters(optimizer)[-1].grad[0] = math.inf if dist.get_rank() else 0
    with pytest.raises(
        FloatingPointError, match="parameter 2" if dist.get_rank() else "another rank"
    ):
        optimizer.step()


@scenario(2, reduction=("sum", "avg"))
def partial_gradients(_, reduction):
    params, reference = every_placement([(9, 10)])[:-1], weights(3 * [(9, 10)])
    parts = [random((9, 10), rank) for rank in range(2)]
    for param, plain in zip(params, reference, strict=True):
        param.grad = DTensor.from_local(parts[dist.get_rank()], mesh(), [Partial(reduction)])
        plain.grad = sum(parts) / (2 if reduction == "avg" else 1)
    CAME(params + reference, 1e-3, eps=(1e-2, 1e-16), clip_threshold=1e3).step()
    assert_equals_one_process(params, reference)
    assert_identical(params[0].grad.to_local(), random((9, 10), dist.get_rank()))


class Collectives(TorchDispatchMode):
    """Counts every call into c10d, whoever makes it."""

    calls = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.calls += "c10d" in function.namespace
        return function(*args, **(kwargs or {}))


@scenario(2, 4)
def traffic(_):
    def measure(shape, copies):
        params = [param for _ in range(copies) for param in every_placement([shape, shape[:1]])]
        optimizer = CAME(params, 1e-3, nonfinite="raise")
        give_sharded_gradients(optimizer, 0)
        for param in params:
            if (
                isinstance(param, DTensor)
                and param.dim() == 1
                and param.to_local().shape == param.shape
            ):
                param.grad = DTensor.from_local(
                    param.grad.to_local(), mesh(), [Partial()] * mesh().ndim
                )
        with (
            mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as spy,
            Collectives() as seen,
        ):
            optimizer.step()
        by_axis = Counter(call.kwargs["group"] for call in spy.call_args_list)
        assert seen.calls == spy.call_count
        assert list(by_axis.values()) == [4] * mesh().ndim
        return sum(call.args[0].nbytes for call in spy.call_args_list)

    small, large = measure((64, 64), 1), measure((256, 256), 1)
    assert 3 * small < large <= 4 * small
    assert measure((64, 64), 3) <= 3 * small


def resumable(seed_steps=()):
    network = parallelize(Network(), "fsdp+tp" if mesh().ndim == 2 else "fsdp")
    optimizer = CAME(network.parameters(), 1e-3)
    fit(network, optimizer, seed_steps)
    return network, optimizer


def state_of(network, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(network, optimizer), strict=True))


def load(network, optimizer, path):
    state = state_of(network, optimizer)
    checkpoint.load(state, checkpoint_id=path)
    set_state_dict(
        network, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )


@scenario(2, 4)
def checkpoint_resumes_exactly(folder):
    path = folder / f"saved-by-{dist.get_world_size()}"
    first, second = resumable(range(5)), resumable()
    checkpoint.save(state_of(*first), checkpoint_id=path)
    load(*second, path)
    for each in (first, second):
        fit(*each, range(5, 10))
    assert_identical(*([whole(p) for p in each[0].parameters()] for each in (first, second)))


@scenario(3, saved_by=[2, 4])
def checkpoint_reshards(folder, saved_by):
    network, optimizer = resumable()
    load(network, optimizer, folder / f"saved-by-{saved_by}")
    fit(network, optimizer, range(5, 10))
    assert_trained_like_one_process(network, 10)


@scenario(2)
def a_whole_state_loads_into_shards_but_a_misplaced_one_does_not(_):
    params = every_placement([(9, 10)])
    reference = train(CAME(weights(4 * [(9, 10)]), 1e-3), 3)
    optimizer = CAME(params, 1e-3)
    optimizer.load_state_dict(reference.state_dict())
    for param in parameters(reference):
        param.data.zero_()
    train_shards(optimizer, [3])
    assert_equals_one_process(params, parameters(train(reference, [3])))
    with pytest.raises(ValueError, match="must be whole or placed as"):
        CAME(params[::-1][1:] + params[-1:], 1e-3).load_state_dict(optimizer.state_dict())


@scenario(2, use_orig_params=[False, True])
def fsdp1_is_refused(_, use_orig_params):
    network = FullyShardedDataParallel(
        Network(), device_id=torch.device("cpu"), use_orig_params=use_orig_params
    )
    with pytest.raises(ValueError, match=r"FSDP1.*fully_shard"):
        CAME(network.parameters(), 1e-3)


@scenario(2)
def a_partial_parameter_is_refused(_):
    param = nn.Parameter(DTensor.from_local(torch.ones(4, 4), mesh(), [Partial()]))
    with pytest.raises(ValueError, match=r"Partial.*Redistribute"):
        CAME([param], 1e-3)
