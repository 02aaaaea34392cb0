import copy
import io
import pickle
from pathlib import Path

import came_pytorch
import pytest
import pytorch_optimizer
import torch
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

from basalt_npu import CAME
from support.came_cases import (
    DTYPES,
    assert_identical,
    parameters,
    relative_error,
    snapshot,
    train,
    weights,
)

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


RESUMES = [through_state_dict, through_file, through_pickle, copy.deepcopy]


@pytest.mark.parametrize(
    ("resume", "dtype"),
    list(zip(RESUMES, [*DTYPES, torch.float64], strict=True)),
    ids=lambda each: getattr(each, "__name__", each),
)
@pytest.mark.parametrize("options", [{}, EVERY_OPTION], ids=["defaults", "every option"])
def test_resuming_equals_not_stopping(backend, resume, dtype, options):
    optimizer = CAME(weights(SHAPES, dtype, 0.1), 1e-3, backend=backend, **options)
    resumed = resume(train(optimizer, 5, scale=1e-4))
    for each in (optimizer, resumed):
        train(each, range(5, 8), scale=1e-4)
    assert_identical(snapshot(resumed), snapshot(optimizer))


def test_resuming_with_int8_momentum_and_bias_correction(backend):
    params = weights([(20, 300), (32, 16, 3, 3), (7,)], torch.bfloat16, 0.1)
    optimizer = resumed = train(CAME(params, 1e-3, backend=backend, **ONE_BYTE), 3)
    for resume in RESUMES:
        resumed = resume(resumed)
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
    before = copy.deepcopy(params)
    optimizer = CAME([{"params": params[:2]}, {"params": params[2:]}], 0.5)
    optimizer.load_state_dict(stored["optimizer"])
    assert_identical(optimizer.state_dict()["state"], stored["optimizer"]["state"])
    for param, grad in zip(params, stored["next_grads"], strict=True):
        param.grad = grad
    optimizer.step()
    for got, want, old in zip(params, stored["next_params"], before, strict=True):
        # Sums are added in another order than they were, and rounding has other noise. So a
        # 16-bit weight, and the bfloat16 momentum that moves it, may each be the other neighbour.
        got, want, old = got.detach(), want.float(), old.float()
        step = 2.0**-7 * (torch.maximum(got.abs(), want.abs()) + (want - old).abs())
        assert ((got - want).abs() <= (1e-7 if got.dtype == torch.float32 else step)).all()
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


def test_a_state_moves_to_another_engine_and_leaves_its_own_behind(backend):
    old = train(CAME(weights(SHAPES), 1e-3, backend="torch", capturable=True), 2)
    new = CAME(twins(old), 1e-3, backend=backend)
    new.load_state_dict(old.state_dict())
    assert {row.engine for row in new.explain()} == {backend}
    assert "capturable" not in new.param_groups[0]
    for got, want in zip(parameters(train(new, [2])), parameters(train(old, [2])), strict=True):
        assert relative_error(got, want) < 1e-5


@pytest.mark.parametrize(
    ("saved", "live", "want"),
    [
        ((False, "propagate"), (True, "skip"), (True, "skip")),
        ((True, "skip"), (False, "raise"), (True, "raise")),
        ((False, "raise"), (False, "propagate"), (False, "raise")),
    ],
)
def test_a_load_switches_off_no_safeguard(saved, live, want):
    names = ("stochastic_rounding", "nonfinite")
    old, new = (
        CAME(weights(SHAPES), 1e-3, **dict(zip(names, each, strict=True))) for each in (saved, live)
    )
    new.load_state_dict(train(old, 1).state_dict())
    assert tuple(new.param_groups[0][name] for name in names) == want


def test_a_state_that_let_nan_in_still_opens():
    old = train(CAME(weights(SHAPES), 1e-3, nonfinite="propagate"), 1, scale=torch.nan)
    new = CAME(weights(SHAPES), 1e-3)
    new.load_state_dict(old.state_dict())
    assert all(state["exp_avg"].isnan().all() for state in new.state.values())


def named_groups(*groups):
    params = {name: weights([(4, 4)])[0] for names in groups for name in names}
    return params, CAME([{"params": [(n, params[n]) for n in names]} for names in groups], 1e-3)


@pytest.mark.parametrize("order", [("ba", "cde"), ("ab", "ecd"), ("dce", "ba")], ids=str)
def test_states_and_options_go_by_name(order):
    (old_params, old), (params, new) = named_groups("ab", "cde"), named_groups(*order)
    old.param_groups[1]["lr"] = 0.5
    train(old, 1).state[old_params["a"]]["slow"] = torch.ones(2)
    new.load_state_dict(old.state_dict())
    for name, param in params.items():
        assert_identical(new.state[param], old.state[old_params[name]])
    assert [("".join(g["param_names"]), g["lr"]) for g in new.param_groups] == [
        (names, 0.5 if "c" in names else 1e-3) for names in order
    ]


@pytest.mark.parametrize(
    ("order", "message"), [(("ac", "bd"), "in one group"), (("bx", "cd"), "'b' in another place")]
)
def test_names_that_cannot_be_matched_are_refused(order, message):
    saved = train(named_groups("ab", "cd")[1], 1).state_dict()
    with pytest.raises(ValueError, match=message):
        named_groups(*order)[1].load_state_dict(saved)


def test_torchs_own_matching_by_name_is_not_undone():
    def job(order):
        model = torch.nn.ParameterDict({name: weights([(4, 4)])[0] for name in "ab"})
        return model, CAME([(name, model[name]) for name in order], 1e-3)

    old, new = job("ab"), job("ba")
    train(old[1], 1).zero_grad()
    set_optimizer_state_dict(*new, get_optimizer_state_dict(*old))
    assert_identical(*([o.state[model[name]] for name in "ab"] for model, o in (new, old)))
    assert new[1].param_groups[0]["param_names"] == ["b", "a"]
