import copy
import io
import pickle
from pathlib import Path

import came_pytorch
import pytest
import pytorch_optimizer
import torch

from basalt_npu import CAME
from support.came_cases import (
    DTYPES,
    assert_identical,
    parameters,
    relative_error,
    seeded,
    snapshot,
    train,
    weights,
)

pytestmark = pytest.mark.long("compiled")  # Each dtype and option is traced anew.

SHAPES = [(16, 24), (7,), (), (4, 3, 3, 3)]
EVERY_OPTION = {
    "stochastic_rounding": True,
    "momentum_dtype": torch.bfloat16,
    "factoring": "matrix",
}
ONE_BYTE = {"bias_correction": True, "momentum_dtype": "int8", "factoring": "auto"}


def twins(optimizer):
    return [param.detach().clone().requires_grad_() for param in parameters(optimizer)]


def through_state_dict(optimizer):
    resumed = CAME(twins(optimizer), 0.5, backend=optimizer.defaults["backend"])
    resumed.load_state_dict(optimizer.state_dict())
    return resumed


def through_file(optimizer):
    file = io.BytesIO()
    torch.save(optimizer.state_dict(), file)
    resumed = CAME(twins(optimizer), 0.5, backend=optimizer.defaults["backend"])
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    return resumed


def through_pickle(optimizer):
    return pickle.loads(pickle.dumps(optimizer))


@pytest.mark.parametrize(
    "resume", [through_state_dict, through_file, through_pickle, copy.deepcopy]
)
@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64], ids=str)
@pytest.mark.parametrize("options", [{}, EVERY_OPTION], ids=["defaults", "every option"])
def test_resuming_equals_not_stopping(backend, resume, dtype, options):
    optimizer = seeded(weights(SHAPES, dtype, 0.1), 1e-3, backend=backend, **options)
    resumed = resume(train(optimizer, 5, scale=1e-4))
    for each in (optimizer, resumed):
        train(each, range(5, 8), scale=1e-4)
    assert_identical(snapshot(resumed), snapshot(optimizer))


@pytest.mark.parametrize(
    "resume", [through_state_dict, through_file, through_pickle, copy.deepcopy]
)
def test_resuming_with_int8_momentum_and_bias_correction(backend, resume):
    params = weights([(20, 300), (32, 16, 3, 3), (7,)], scale=0.1)
    optimizer = train(CAME(params, 1e-3, backend=backend, **ONE_BYTE), 3)
    resumed = resume(optimizer)
    for each in (optimizer, resumed):
        train(each, range(3, 5))
    assert_identical(snapshot(resumed), snapshot(optimizer))
    assert optimizer.state[params[1]]["exp_avg"].dtype == torch.int8


def test_a_state_without_bias_correction_turns_it_off_but_a_peers_does_not():
    for kind, want in ((CAME, False), (came_pytorch.CAME, True)):
        optimizer = CAME(weights(SHAPES), 1e-3, bias_correction=True)
        optimizer.load_state_dict(train(kind(weights(SHAPES), 1e-3), 1).state_dict())
        assert optimizer.param_groups[0].get("bias_correction", False) == want


def test_a_stored_state_of_version_1_continues_as_it_did():
    stored = torch.load(Path(__file__).with_name("state_v1.pt"), weights_only=True)
    params = [param.requires_grad_() for param in stored["params"]]
    optimizer = CAME([{"params": params[:2]}, {"params": params[2:]}], 0.5)
    optimizer.load_state_dict(stored["optimizer"])
    assert_identical(optimizer.state_dict()["state"], stored["optimizer"]["state"])
    for param, grad in zip(params, stored["next_grads"], strict=True):
        param.grad = grad
    optimizer.step()
    assert_identical(params, stored["next_params"])
    assert [group["state_version"] for group in stored["optimizer"]["param_groups"]] == [1, 1]


@pytest.mark.parametrize(
    ("first", "second"),
    [(came_pytorch.CAME, CAME), (pytorch_optimizer.CAME, CAME), (CAME, came_pytorch.CAME)],
    ids=["from came-pytorch", "from pytorch_optimizer", "to came-pytorch"],
)
def test_states_move_between_implementations(backend, first, second):
    def make(kind, params, **options):
        return kind(params, **options | ({"backend": backend} if kind is CAME else {}))

    old = train(make(first, weights(SHAPES), lr=1e-3, betas=(0.8, 0.99, 0.999)), 5)
    new = make(second, twins(old), lr=0.5)
    new.load_state_dict(copy.deepcopy(old.state_dict()))
    for each in (old, new):
        train(each, range(5, 10))
    for got, want in zip(parameters(new), parameters(old), strict=True):
        assert relative_error(got, want) < 1e-5
        assert new.state[got]["step"] == 10


def test_a_peers_16_bit_state_is_widened_and_our_options_stay():
    peer = train(pytorch_optimizer.CAME(weights(SHAPES, torch.bfloat16), eps1=1e-20), 2)
    ours = CAME(twins(peer), 1e-3, stochastic_rounding=True)
    ours.load_state_dict(peer.state_dict())
    assert ours.param_groups[0]["eps"] == (1e-20, 1e-16)
    assert ours.param_groups[0]["stochastic_rounding"]
    got, want = (each.state_dict()["state"][0]["exp_avg_res_row"] for each in (ours, peer))
    assert_identical(got, want.float())


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda s: s["state"][3].update(exp_avg_res_col=torch.ones(4, 3)),
         r"res_col of parameter 3 .* \(4, 3, 3\)"),
        (lambda s: s["state"][0].update(exp_avg=torch.ones(24, 16)), "exp_avg of parameter 0"),
        (lambda s: s["state"][1].update(exp_avg_sq=[1.0] * 7), "floating-point tensor, got list"),
        (lambda s: s["state"][1].pop("exp_avg_sq"), "must have the keys"),
        (lambda s: s["state"][1].update(step=-1), "step of parameter 1"),
        (lambda s: s["state"].update({9: s["state"][0]}), "no parameter"),
        (lambda s: s["param_groups"][0]["params"].pop(), r"groups of \[4\] parameters, got \[3\]"),
        (lambda s: s["param_groups"][0].update(state_version=2), "state_version 1, got 2"),
        (lambda s: s["param_groups"][0].update(betas=(0.9, 0.999)), "betas must have 3"),
        (lambda s: s["param_groups"][0].update(eps1=1e-30, ams_bound=True), "ams_bound=False"),
        (lambda s: s.pop("state"), "needs 'state'"),
    ],
)  # fmt: skip
def test_a_state_that_does_not_fit_is_refused_whole(damage, message):
    saved = train(CAME(weights(SHAPES), 0.5), 3).state_dict()
    damage(saved)
    optimizer = train(CAME(weights(SHAPES), 1e-3), 1)
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(saved)
    assert_identical(snapshot(optimizer), before)
    assert optimizer.param_groups[0]["lr"] == 1e-3


def test_load_hooks_see_the_whole_state():
    saved = train(CAME(weights(SHAPES), 1e-3), 3).state_dict()
    optimizer, seen = CAME(weights(SHAPES), 1e-3), []
    optimizer.register_load_state_dict_pre_hook(lambda _, state: state["checkpoint"])
    optimizer.register_load_state_dict_post_hook(lambda loaded: seen.append(len(loaded.state)))
    for _ in range(2):
        optimizer.load_state_dict({"checkpoint": saved})
    assert seen == [4, 4]
