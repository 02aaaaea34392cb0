import math

import pytest
import torch
from torch import nn

from basalt_npu import CAME, step_during_backward
from support.came_cases import (
    Float64Came,
    assert_identical,
    give_gradients,
    parameters,
    random,
    relative_error,
    snapshot,
    train,
    weights,
)
from support.wrapped_tensors import Wrapper

SHAPES = [(16, 24), (7,), (4, 3, 3, 3)]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"lr": -1e-3}, ValueError, "lr"),
        ({"lr": math.nan}, ValueError, "lr"),
        ({"lr": "1e-3"}, TypeError, "lr"),
        ({"lr": torch.ones(2)}, ValueError, "lr"),
        ({"weight_decay": math.inf}, ValueError, "weight_decay"),
        ({"betas": (1, 0.999, 0.9999)}, ValueError, r"betas\[0\]"),
        ({"betas": (0.9, -0.1, 0.9999)}, ValueError, r"betas\[1\]"),
        ({"betas": (0.9, 0.999, 1)}, ValueError, r"betas\[2\]"),
        ({"betas": (0.9, 0.999, 1 - 1e-9)}, ValueError, r"betas\[2\]"),
        ({"betas": (0.9, 0.999)}, ValueError, "betas"),
        ({"betas": (0.999, 0.9, 0.9), "momentum_dtype": torch.bfloat16}, ValueError, "decay"),
        ({"eps": 1e-8}, TypeError, "eps"),
        ({"eps": (0, 1e-16)}, ValueError, r"eps\[0\]"),
        ({"eps": (1e-30, 1e-40)}, ValueError, r"eps\[1\]"),
        ({"clip_threshold": 0}, ValueError, "clip_threshold"),
        ({"momentum_dtype": torch.float16}, ValueError, "momentum_dtype"),
        ({"factoring": "rows"}, ValueError, "factoring"),
        ({"nonfinite": "ignore"}, ValueError, "nonfinite"),
        ({"stochastic_rounding": "False"}, ValueError, "stochastic_rounding"),
        ({"backend": "cuda"}, ValueError, "backend"),
    ],
)
def test_options_that_cannot_train_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        CAME(weights(SHAPES), **{"lr": 1e-3} | options)
    optimizer = CAME(weights(SHAPES), 1e-3)
    with pytest.raises(error, match=message):
        optimizer.add_param_group({"params": weights(SHAPES), **options})
    assert len(optimizer.param_groups) == 1


def test_a_misspelt_keyword_is_a_type_error():
    with pytest.raises(TypeError, match="weight_deacy"):
        CAME(weights(SHAPES), 1e-3, weight_deacy=0.1)


@pytest.mark.parametrize("beta1", [0, 1e-6])
def test_a_matrix_needs_momentum(beta1):
    betas = (beta1, 0.999, 0.9999)
    with pytest.raises(ValueError, match=r"betas\[0\] .* parameter 1 of group 0"):
        CAME(weights([(5,), (4, 4)]), 1e-3, betas=betas)
    train(CAME(weights([(5,)]), 1e-3, betas=betas), 1)
    optimizer = train(CAME(weights([(4, 4)]), 1e-3), 1)
    optimizer.param_groups[0]["betas"] = betas
    with pytest.raises(ValueError, match=r"betas\[0\]"):
        optimizer.step()


@pytest.mark.parametrize("shape", [(), (1, 1), (9, 10)], ids=str)
@pytest.mark.parametrize("negated", ["param", "grad", "exp_avg"])
def test_a_lazy_negation_counts(backend, shape, negated):
    def run(lazily):
        def maybe(name, tensor):
            return torch._neg_view(-tensor) if lazily and name == negated else tensor

        param = maybe("param", random(shape, 7)).requires_grad_()
        optimizer = train(CAME([param], 1e-2, weight_decay=0.1, backend=backend), 1)
        optimizer.state[param]["exp_avg"] = maybe("exp_avg", optimizer.state[param]["exp_avg"])
        param.grad = maybe("grad", random(shape, 8))
        optimizer.step()
        return param.detach().resolve_neg()

    assert_identical(run(True), run(False))


def test_each_group_has_its_own_options(backend):
    second = {"lr": 0.1, "eps": (1e-3, 1.0), "betas": (0, 0.5, 0.5), "weight_decay": 0.2}
    first, later = weights([(16, 24), (16, 24)])
    optimizer = train(CAME([first], 1e-3, backend=backend), 1, scale=0)
    optimizer.add_param_group({"params": [later], **second})
    references = [Float64Came(first, 1e-3), Float64Came(later, **second)]
    references[0].step(first.grad)
    for step in range(3):
        for param, reference in zip(parameters(train(optimizer, [step])), references, strict=True):
            reference.step(param.grad)
            assert relative_error(param, reference.param) < 1e-6


@pytest.mark.parametrize("lr", [1e-3, torch.tensor(1e-3)], ids=["number", "tensor"])
def test_a_scheduler_sets_the_learning_rate(backend, lr):
    (param,) = weights([(16, 24)])
    optimizer, reference = CAME([param], lr * 1, backend=backend), Float64Came(param, 0)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 4)
    for step in range(4):
        train(optimizer, [step])
        schedule.step()
        reference.lr = 1e-3 * step / 4
        reference.step(param.grad)
        assert bool(param.any()) == (step > 0)
    assert relative_error(param, reference.param) < 1e-6


def test_closure_and_hooks_run_in_order(backend):
    (param,) = weights([(4, 4)])
    optimizer, events = CAME([param], 1e-3, backend=backend), []
    optimizer.register_step_pre_hook(lambda *_: events.append(("before", bool(param.any()))))
    optimizer.register_step_post_hook(lambda *_: events.append(("after", bool(param.any()))))

    def closure():
        (param + 1).sum().backward()
        return 16

    with torch.no_grad():
        assert optimizer.step(closure) == 16
    assert events == [("before", False), ("after", True)]


def test_grad_scaler_unscales_and_skips(backend):
    scaled, plain = (CAME(weights(SHAPES), 1e-3, backend=backend) for _ in range(2))
    scaler = torch.amp.GradScaler(torch.get_default_device().type)
    for factor in (1.0, math.inf, 1.0):
        scaled.zero_grad()
        give_gradients(plain, 0)
        pairs = zip(parameters(scaled), parameters(plain), strict=True)
        scaler.scale(sum((a * b.grad).sum() for a, b in pairs) * factor).backward()
        scaler.step(scaled)
        scaler.update()
    assert_identical(snapshot(scaled), snapshot(train(plain, [0, 0])))


def test_missing_gradients_and_empty_parameters(backend):
    params = weights([(4, 4), (0,), (0, 5), (5, 0), (0, 3, 3), (4, 4)])
    optimizer = CAME(params, 1e-3, nonfinite="raise", backend=backend)
    give_gradients(optimizer, 0)
    params[0].grad = None
    optimizer.step()
    assert not params[0].any()
    assert params[0] not in optimizer.state
    assert params[-1].all()
    optimizer.load_state_dict(optimizer.state_dict())


def at_an_odd_address(tensor):
    """As weights that are mapped from a safetensors file can be."""
    raw = torch.frombuffer(bytearray(tensor.nbytes + 1), dtype=tensor.dtype, offset=1)
    return raw.view(tensor.shape).copy_(tensor.detach())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "layout",
    [
        lambda t: t.contiguous(memory_format=torch.channels_last),
        lambda t: t.mT.contiguous().mT,
        lambda t: torch.stack([t, t], -1)[..., 0],
        at_an_odd_address,
    ],
    ids=["channels_last", "transposed", "strided", "unaligned"],
)
def test_layout_changes_no_bit(backend, layout, dtype):
    def run(layout):
        start = weights([(6, 5, 3, 3), (2, 2, 9, 13)], dtype, 1.0)
        params = [layout(param.detach()).requires_grad_() for param in start]
        optimizer = CAME(params, 1e-2, stochastic_rounding=True, backend=backend)
        for step in range(3):
            give_gradients(optimizer, step)
            params[0].grad = layout(params[0].grad)
            optimizer.step()
        assert [p.stride() for p in params] == [layout(p).stride() for p in start]
        return snapshot(optimizer)

    assert_identical(run(layout), run(torch.clone))


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_float64_weights_keep_their_digits(backend, shape):
    param = torch.ones(shape, dtype=torch.float64, requires_grad=True)
    optimizer = CAME([param], 1e-9, weight_decay=0.1, backend=backend)
    reference = Float64Came(param, 1e-9, weight_decay=0.1)
    for step in range(3):
        reference.step(parameters(train(optimizer, [step]))[0].grad)
    assert relative_error(param - 1, reference.param - 1) < 1e-5


def test_a_tied_weight_listed_twice_takes_one_step(backend):
    twice, once = weights([(16, 24), (16, 24)])
    with pytest.warns(UserWarning, match="duplicate"):
        optimizer = CAME([twice, twice], 1e-3, backend=backend)
    twice.grad = once.grad = random((16, 24), 0)
    optimizer.step()
    CAME([once], 1e-3, backend=backend).step()
    assert_identical(twice, once)


VIEWS = {
    "the same": lambda buffer: (buffer, buffer),
    "transposed": lambda buffer: (buffer, buffer.T),
    "one row in common": lambda buffer: (buffer[:5], buffer[4:]),
    "a row and a column": lambda buffer: (buffer[3], buffer[:, 2]),
    "another dtype": lambda buffer: (buffer[0], buffer.view(torch.bfloat16)[0, -1:]),
}


@pytest.mark.parametrize("alone", [False, True], ids=["step", "step_parameter"])
@pytest.mark.parametrize("views", VIEWS)
def test_parameters_that_share_memory_are_refused(views, alone):
    buffer = torch.zeros(8, 8)
    first, second = map(nn.Parameter, VIEWS[views](buffer))
    optimizer = CAME([("first", first), ("apart", *weights([(3,)])), ("second", second)], 1e-3)
    give_gradients(optimizer, 0)
    with pytest.raises(ValueError, match=r"'first' .* 'second' .* share memory.*To tie them"):
        optimizer.step_param(first, optimizer.param_groups[0]) if alone else optimizer.step()
    assert not buffer.any()


@pytest.mark.parametrize("axis", [0, 1], ids=["rows", "columns"])
def test_neighbours_in_one_buffer_step(backend, axis):
    buffer = torch.zeros(33, 33)
    parts = buffer.split([1, 15, 17], axis)
    apart = weights([part.shape for part in parts])
    train(CAME(map(nn.Parameter, parts), 1e-3, backend=backend), 2)
    train(CAME(apart, 1e-3, backend=backend), 2)
    assert_identical(buffer, torch.cat(apart, axis))


def test_explain_names_each_engine_and_reason_and_changes_nothing():
    named = {
        "plain": torch.ones(4, 4),
        "wrapped": Wrapper(torch.ones(4)),
        "meta": torch.ones(4, device="meta"),
    }
    groups = [{"params": named.items()}, {"params": [("asked", torch.ones(4))], "backend": "torch"}]
    optimizer = CAME(groups, 1e-3, backend="compiled")
    rows = optimizer.explain()
    engines = {"plain": "cpu", "wrapped": "torch", "meta": "torch", "asked": "torch"}
    assert {row.name: row.engine for row in rows} == engines
    assert [bool(row.reason) for row in rows] == [False, True, True, False]
    assert "Wrapper" in rows[1].reason
    assert str(rows).splitlines()[2].split(maxsplit=2) == ["wrapped", "torch", rows[1].reason]
    assert not optimizer.state


@pytest.mark.parametrize("kind", ["sparse", "complex"])
def test_unsupported_gradients_are_refused_before_anything_moves(backend, kind):
    dtype = torch.complex64 if kind == "complex" else torch.float32
    good, bad = torch.ones(4, 4, requires_grad=True), torch.ones(4, 4, dtype=dtype).requires_grad_()
    good.grad = torch.ones(4, 4)
    bad.grad = torch.ones_like(bad).to_sparse() if kind == "sparse" else torch.ones_like(bad)
    optimizer = CAME([{"params": [good]}, {"params": [bad]}], 1e-3, backend=backend)
    with pytest.raises(RuntimeError, match=f"parameter 0 of group 1 .*{kind}"):
        optimizer.step()
    assert (good == 1).all()
    assert not optimizer.state


def test_a_gradient_that_turns_sparse_later_is_refused_before_anything_moves(backend):
    params = weights(2 * [(12, 12)])
    optimizer = train(CAME(params, 1e-3, backend=backend), 2)
    before = snapshot(optimizer)
    params[0].grad = torch.ones(12, 12)
    params[1].grad = torch.ones(12, 12).to_sparse()
    with pytest.raises(RuntimeError, match=r"parameter 1 of group 0 .*sparse"):
        optimizer.step()
    assert_identical(snapshot(optimizer), before)


def test_a_gradient_may_change_its_strides_between_steps(backend):
    def run(transposed_steps):
        params = weights(3 * [(20, 20)])
        optimizer = CAME(params, 1e-3, backend=backend)
        for step in range(4):
            for param in params:
                param.grad = random((20, 20), step)
            if step in transposed_steps:
                params[1].grad = params[1].grad.T.contiguous().T
            optimizer.step()
        return snapshot(optimizer)

    assert_identical(run({1, 3}), run(set()))


def test_momentum_dtype_may_change_between_steps(backend):
    params = weights([(20, 30), (50,)])
    optimizer = train(CAME(params, 1e-3, backend=backend), 2)
    for dtype in (torch.bfloat16, torch.float32):
        optimizer.param_groups[0]["momentum_dtype"] = dtype
        train(optimizer, 1)
        assert [optimizer.state[param]["exp_avg"].dtype for param in params] == [dtype, dtype]
    assert [optimizer.state[param]["step"] for param in params] == [4, 4]


def test_a_back_end_that_cannot_run_says_why():
    with pytest.raises(RuntimeError, match=r"'npu' cannot run: .*torch.npu"):
        train(CAME(weights(SHAPES), 1e-3, backend="npu"), 1)


def test_other_devices_get_the_torch_back_end_and_no_host_read():
    params = [torch.empty(shape, device="meta", requires_grad=True) for shape in SHAPES]
    for param in params:
        param.grad = torch.empty_like(param)
    optimizer = CAME(params, 1e-3)
    optimizer.step()
    assert all(optimizer.state[param]["exp_avg"].is_meta for param in params)


def test_autograd_notices_the_step(backend):
    optimizer = CAME(weights([(4, 4)]), 1e-3, backend=backend)
    loss = parameters(optimizer)[0].square().sum()
    train(optimizer, 1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_the_default_dtype_does_not_matter(backend):
    params, want = weights(SHAPES), snapshot(train(CAME(weights(SHAPES), 1e-3, backend=backend), 1))
    optimizer = CAME(params, 1e-3, backend=backend)
    give_gradients(optimizer, 0)
    torch.set_default_dtype(torch.bfloat16)
    try:
        optimizer.step()
    finally:
        torch.set_default_dtype(torch.float32)
    assert_identical(snapshot(optimizer), want)


def train_network(backend, finish_step, prepare=lambda optimizer: None):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(12, 20), nn.Tanh(), nn.Linear(20, 12)).bfloat16()
    groups = [{"params": model[0].parameters()}, {"params": model[2].parameters(), "lr": 1e-2}]
    optimizer = CAME(groups, 1e-3, stochastic_rounding=True, backend=backend)
    prepare(optimizer)
    optimizer.load_state_dict(optimizer.state_dict())
    for step in range(3):
        model(random((5, 12), step, torch.bfloat16)).square().mean().backward()
        finish_step(optimizer)
        optimizer.zero_grad()
    return snapshot(optimizer)


@pytest.mark.parametrize(
    "call",
    [
        lambda o, p, group, i: o.step_parameter(p, group, i),
        lambda o, p, group, i: o.step_param(p, group),
    ],
    ids=["step_parameter", "step_param"],
)
def test_stepping_parameter_by_parameter_equals_the_ordinary_step(backend, call):
    def one_by_one(optimizer):
        for group in reversed(optimizer.param_groups):
            for index, param in reversed(list(enumerate(group["params"]))):
                call(optimizer, param, group, index)

    assert_identical(train_network(backend, one_by_one), train_network(backend, CAME.step))


def test_hooks_step_during_backward_and_free_the_gradients(backend):
    def check(optimizer):
        assert all(param.grad is None for param in parameters(optimizer))

    got = train_network(backend, check, step_during_backward)
    assert_identical(got, train_network(backend, CAME.step))


def test_removed_hooks_do_nothing():
    (param,) = weights([(4, 4)])
    step_during_backward(CAME([param], 1e-3)).remove()
    param.sum().backward()
    assert param.grad.all()
    assert not param.any()


def test_a_parameter_must_come_with_its_own_group():
    optimizer = CAME([{"params": weights(SHAPES)} for _ in range(2)], 1e-3)
    with pytest.raises(ValueError, match="group must be"):
        optimizer.step_param(parameters(optimizer)[0], optimizer.param_groups[1])
