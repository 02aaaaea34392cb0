"""A step reuses its plan, so it must notice every change that the plan depends on."""

import collections
import copy
import gc
import sys
import weakref
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from basalt_npu import CAME, step_during_backward
from basalt_npu.optim._survey import Surveyor
from support.came_cases import (
    assert_identical,
    give_gradients,
    parameters,
    snapshot,
    train,
    weights,
)

SHAPES = [(16, 256), (9, 10), (9, 10), (7,), (4, 3, 3, 3)]


def transposed(tensor):
    """The same values, with the first and the last axis swapped in memory."""
    return tensor.transpose(0, -1).contiguous().transpose(0, -1)


def group_of(optimizer, param):
    return next(g for g in optimizer.param_groups if any(p is param for p in g["params"]))


def set_option(**options):
    return lambda optimizer, param: group_of(optimizer, param).update(options)


def set_data(change):
    def apply(optimizer, param):
        grad, param.grad = param.grad, None
        param.data = change(param.data)
        param.grad = None if grad is None else grad.to(param.dtype)

    return apply


def set_gradient(change):
    def apply(optimizer, param):
        param.grad = None if param.grad is None else change(param.grad)

    return apply


def set_state(key, change):
    def apply(optimizer, param):
        if key in (state := optimizer.state.get(param, {})):
            state[key] = change(state[key])

    return apply


def move_state_in_place(optimizer, param):
    for value in filter(torch.is_tensor, optimizer.state.get(param, {}).values()):
        value.data = value.clone()


def move_to_a_new_group(optimizer, param):
    group = group_of(optimizer, param)
    group["params"] = [each for each in group["params"] if each is not param]
    optimizer.add_param_group({"params": [param], "lr": 0.05})


def move_to_the_first_group(optimizer, param):
    params = group_of(optimizer, param)["params"]
    params[:] = [each for each in params if each is not param]
    optimizer.param_groups[0]["params"].append(param)


def replace_the_parameter(optimizer, param):
    params = group_of(optimizer, param)["params"]
    twin = param.detach().clone().requires_grad_()
    twin.grad = param.grad
    params[:] = [twin if each is param else each for each in params]
    optimizer.state.pop(param, None)


def load_an_older_state(optimizer, param):
    saved = copy.deepcopy(optimizer.state_dict())
    for state in saved["state"].values():
        state["step"] = 1
    optimizer.load_state_dict(saved)


CHANGES = {
    "lr": set_option(lr=0.02),
    "betas": set_option(betas=(0.5, 0.6, 0.7)),
    "eps": set_option(eps2=0.1),
    "decay": set_option(weight_decay=0.3),
    "clip": set_option(clip_threshold=0.1),
    "maximize": set_option(maximize=True),
    "bias correction": set_option(bias_correction=False),
    "rounding": set_option(stochastic_rounding=False),
    "int8": set_option(momentum_dtype="int8"),
    "bfloat16 momentum": set_option(momentum_dtype="bfloat16"),
    "back end": set_option(backend="torch"),
    "weights move": set_data(torch.clone),
    "weights turn": set_data(transposed),
    "weights narrow": set_data(lambda data: data.bfloat16()),
    "weights negated": set_data(lambda data: torch._neg_view(data)),
    "no gradient": set_gradient(lambda grad: None),
    "gradient turns": set_gradient(transposed),
    "gradient negated": set_gradient(torch._neg_view),
    "gradient shifted": set_gradient(
        lambda g: g.new_empty(g.numel() + 1)[1:].view(g.shape).copy_(g)
    ),
    "bad gradient": set_gradient(lambda grad: grad * torch.inf),
    "momentum": set_state("exp_avg", torch.zeros_like),
    "momentum turns": set_state("exp_avg", transposed),
    "momentum negated": set_state("exp_avg", torch._neg_view),
    "factor": set_state("exp_avg_res_col", lambda factor: factor * 2),
    "count": set_state("step", lambda step: step + 62),
    "count as a tensor": set_state("step", lambda step: torch.as_tensor(step).float()),
    "state moves": move_state_in_place,
    "state dropped": lambda optimizer, param: optimizer.state.pop(param, None),
    "states cleared": lambda optimizer, param: optimizer.state.clear(),
    "states copied": lambda o, _: setattr(
        o, "state", collections.defaultdict(dict, {p: dict(s) for p, s in o.state.items()})
    ),
    "order": lambda optimizer, param: group_of(optimizer, param)["params"].reverse(),
    "order of groups": lambda optimizer, param: optimizer.param_groups.reverse(),
    "new group": move_to_a_new_group,
    "other group": move_to_the_first_group,
    "other parameter": replace_the_parameter,
    "load": load_an_older_state,
}


def step(optimizer, one_by_one):
    if not one_by_one:
        return optimizer.step()
    for group in optimizer.param_groups:
        for param in group["params"]:
            optimizer.step_parameter(param, group)


def fresh_twin(optimizer):
    """An optimizer with the same values and no past, on contiguous tensors."""

    def plain(value):
        if not torch.is_tensor(value):
            return value
        return torch.empty(value.shape, dtype=value.dtype).copy_(value.detach())

    twin = CAME(weights([(1,)]), 1.0)
    twin.param_groups = [g | {"params": [*map(plain, g["params"])]} for g in optimizer.param_groups]
    for param, (_, state), original in zip(
        parameters(twin), snapshot(optimizer), parameters(optimizer), strict=True
    ):
        param.grad = plain(original.grad)
        twin.state[param] = {key: plain(value) for key, value in state.items()}
    return twin


def assert_steps_as_a_fresh_one(backend, history):
    params = weights(SHAPES, scale=0.1)
    groups = [{"params": params[:2]}, {"params": params[2:], "lr": 3e-3}]
    optimizer = CAME(groups, 1e-3, bias_correction=True, backend=backend)
    give_gradients(optimizer, 0)
    step(optimizer, one_by_one=history[0][2])
    for number, (change, victim, one_by_one) in enumerate(history, start=1):
        give_gradients(optimizer, number)
        snapshot(optimizer)
        CHANGES[change](optimizer, parameters(optimizer)[victim])
        twin = fresh_twin(optimizer)
        twin.step()
        step(optimizer, one_by_one)
        assert optimizer.nonfinite_count == twin.nonfinite_count
        for (param, state), want in zip(snapshot(optimizer), snapshot(twin), strict=True):
            if not (state.get("step") or want[1].get("step")):  # A device makes a state at once.
                state = want[1]
            assert_identical((param.resolve_neg(), state), want)


@pytest.mark.filterwarnings("ignore:CAME. skipped")
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("one_by_one", [False, True], ids=["step", "step_parameter"])
def test_each_change_is_noticed(change, one_by_one):
    assert_steps_as_a_fresh_one("auto", [(change, victim, one_by_one) for victim in (0, 2, 3)])


@pytest.mark.filterwarnings("ignore:CAME. skipped")
@settings(max_examples=15)
@given(
    st.lists(
        st.tuples(st.sampled_from(list(CHANGES)), st.integers(0, len(SHAPES) - 1), st.booleans()),
        min_size=3,
        max_size=6,
    )
)
def test_after_any_changes_a_step_is_that_of_a_fresh_optimizer(backend, history):
    assert_steps_as_a_fresh_one(backend, history)


@pytest.mark.parametrize("one_by_one", [False, True], ids=["step", "step_parameter"])
def test_a_schedule_and_gradients_that_come_and_go_make_no_new_plan(backend, one_by_one):
    optimizer = CAME(weights(SHAPES), 1e-3, bias_correction=True, backend=backend)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=10)
    with mock.patch.object(Surveyor, "survey", autospec=True, side_effect=Surveyor.survey) as spy:
        for number in range(6):
            give_gradients(optimizer, number)
            for param in parameters(optimizer)[number % 2 :: 2] if number else ():
                param.grad = None
            step(optimizer, one_by_one)
            schedule.step()
            optimizer.state_dict()
    assert spy.call_count == (len(SHAPES) if one_by_one else 1)
    assert [state["step"] for state in optimizer.state.values()] == [4, 3, 4, 3, 4]


@pytest.mark.parametrize("one_by_one", [False, True], ids=["step", "step_parameter"])
def test_a_plan_keeps_no_gradient_weight_or_state_alive(backend, one_by_one):
    params = [
        *weights(SHAPES),
        transposed(torch.zeros(5, 6)).clone(),
        *weights([(4, 4)], torch.float64),
    ]
    optimizer = CAME(params, 1e-3, backend=backend)
    for number in range(2):
        give_gradients(optimizer, number)
        step(optimizer, one_by_one)
    states = [
        value for s in optimizer.state.values() for value in s.values() if torch.is_tensor(value)
    ]
    memory = [
        weakref.ref(t.untyped_storage()) for t in (*params, *(p.grad for p in params), *states)
    ]
    del states
    gc.disable()
    try:
        optimizer.zero_grad()
        optimizer.state.clear()
        for param in params:
            param.data = torch.empty(0, dtype=param.dtype)
        assert not any(each() is not None for each in memory)
    finally:
        gc.enable()


def test_a_parameter_that_is_offloaded_while_it_has_no_gradient_stops_no_step(backend):
    idle, busy = params = weights(2 * [(9, 10)])
    optimizer = train(CAME(params, 1e-3, backend=backend), 1)
    idle.grad = None
    idle.untyped_storage().resize_(0)
    for rounding in (True, False):  # The second step makes a new plan.
        optimizer.param_groups[0]["stochastic_rounding"] = rounding
        optimizer.step()
    assert [optimizer.state[param]["step"] for param in (idle, busy)] == [1, 3]


def test_a_mark_that_a_trainer_adds_later_is_noticed():
    optimizer = train(CAME(weights(SHAPES), 1e-3), 2)
    parameters(optimizer)[1]._fsdp_flattened = True
    with pytest.raises(ValueError, match="FSDP1"):
        optimizer.step()


def python_calls(work):
    calls = []
    sys.setprofile(lambda frame, event, _: calls.append(event) if event == "call" else None)
    try:
        work()
    finally:
        sys.setprofile(None)
    return len(calls)


def test_a_later_step_enters_no_python_function_for_each_tensor(backend):
    if backend == "torch" or (backend == "triton" and not torch.cuda.is_available()):
        pytest.skip("the engine's arithmetic is itself Python")

    def calls(count):
        optimizer = train(CAME(weights(count * [(4, 9)]), 1e-3, backend=backend), 2)
        give_gradients(optimizer, 2)
        return python_calls(optimizer.step)

    assert calls(60) <= calls(20)


def add_groups(count):
    optimizer = CAME(weights([(2, 2)]), 1e-3)
    params = weights(count * [(2, 2)])
    return lambda: [optimizer.add_param_group({"params": [param]}) for param in params]


def first_backward(count):
    params = weights(count // 2 * [(2, 2), (2,)])
    step_during_backward(CAME([{"params": [param]} for param in params], 1e-3))
    return sum(param.sum() for param in params).backward


@pytest.mark.parametrize("prepare", [add_groups, first_backward])
def test_ten_times_the_work_takes_ten_times_the_calls(prepare):
    assert python_calls(prepare(200)) < 11 * python_calls(prepare(20))


def test_a_value_that_changes_in_place_counts():
    lr, decay, betas = torch.tensor(1e-3), torch.tensor(0.0), [0.9, 0.999, 0.9999]
    in_place = CAME(weights([(5, 6)]), lr, betas=betas, weight_decay=decay)
    in_place.param_groups[0].update(betas=betas, weight_decay=decay)
    replaced = CAME(weights([(5, 6)]), lr.item())
    for optimizer in (in_place, replaced):
        train(optimizer, 2)
    lr.fill_(0.25), decay.fill_(0.5)
    betas[0] = 0.5
    replaced.param_groups[0].update(lr=0.25, weight_decay=0.5, betas=tuple(betas))
    assert_identical(*(snapshot(train(each, [2])) for each in (in_place, replaced)))


@pytest.mark.parametrize(
    "change",
    [
        {"lr": -1.0},
        {"lr": float("nan")},
        {"lr": True},
        {"clip_threshold": True},
        {"backend": "gpu"},
    ],
    ids=str,
)
def test_a_bad_value_is_refused_after_good_steps(change):
    optimizer = train(CAME(weights([(5, 6)]), 1.0), 2)
    optimizer.param_groups[0].update(change)
    with pytest.raises((TypeError, ValueError), match=f"{next(iter(change))} must be"):
        optimizer.step()
