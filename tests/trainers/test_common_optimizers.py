"""The inputs that torch gives its own AdamW, and what it expects of every optimizer."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

from basalt_npu import CAME
from support.came_cases import (
    Float64Came,
    assert_identical,
    parameters,
    relative_error,
    snapshot,
    train,
    weights,
)

SHAPES = [(64, 72), (7,), (32, 16, 3, 3)]
OURS = {
    "defaults": {},
    "bias_correction": {"bias_correction": True},
    "int8": {"momentum_dtype": "int8"},
    "auto": {"factoring": "auto"},
}
TORCHS = [
    {"weight_decay": 0.1, "maximize": True},
    {"lr": torch.tensor([[1e-2]]), "foreach": True},
    {"betas": (torch.tensor([[[0.9]]]), torch.tensor([[0.99]]), torch.tensor(0.999))},
    {"weight_decay": torch.tensor(0.1), "fused": True},
]


@pytest.fixture(params=OURS)
def make(request):
    return functools.partial(CAME, **{"lr": 1e-3} | OURS[request.param])


def named(params):
    return [(f"weight{index}", param) for index, param in enumerate(params)]


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize("options", TORCHS, ids=lambda options: "-".join(options))
def test_tensors_as_options_follow_float64_and_stay_as_they_are(options, backend):
    options = {"lr": 1e-2, "bias_correction": True} | options
    given, params = copy.deepcopy(options), weights(SHAPES[:2], scale=0.01)
    optimizer = CAME(params, **given | ({} if "fused" in given else {"backend": backend}))
    numbers = {k: float(options[k]) for k in ("lr", "weight_decay") if k in options}
    betas = [*map(float, options.get("betas", (0.9, 0.999, 0.9999)))]
    references = [Float64Came(p, **numbers, betas=betas, bias_correction=True) for p in params]
    for step in range(3):
        for param, reference in zip(parameters(train(optimizer, [step])), references, strict=True):
            reference.step(-param.grad if "maximize" in options else param.grad)
            assert relative_error(param, reference.param) < 1e-5
    assert_identical(given, options)


@pytest.mark.parametrize(
    ("params", "error", "message"),
    [
        (lambda p, q: p, TypeError, "iterable of Tensors or dicts"),
        (lambda p, q: [], ValueError, "empty parameter list"),
        (lambda p, q: [p * 2], ValueError, "non-leaf"),
        (lambda p, q: [{"params": {p, q}}], TypeError, "ordered collections"),
        (lambda p, q: [{"params": p}, {"params": p}], ValueError, "more than one parameter group"),
        (lambda p, q: [("p", p), q], ValueError, "with/without names"),
        (lambda p, q: [{"params": [p]}, {"params": [("q", q)]}], ValueError, "with/without names"),
    ],
)
def test_torchs_own_refusals_reach_the_user(params, error, message):
    with pytest.raises(error, match=message):
        CAME(params(*weights(SHAPES[:2])), 1e-3)


def test_groups_may_bring_the_only_rate_and_may_be_empty():
    optimizer = CAME([{"params": [], "lr": 1.0}, {"params": weights(SHAPES), "lr": 1e-3}])
    optimizer.load_state_dict(train(optimizer, 1).state_dict())
    assert_identical(snapshot(optimizer), snapshot(train(CAME(weights(SHAPES), 1e-3), 1)))


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_zero_gradients_or_none_move_nothing(make, backend):
    optimizer = make(weights(SHAPES, scale=1.0), backend=backend)
    assert optimizer.step(lambda: 5) == 5
    assert not optimizer.state
    assert_identical(parameters(train(optimizer, 2, scale=0)), weights(SHAPES, scale=1.0))


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_a_step_leaves_the_gradients_alone(make, backend):
    optimizer = train(make(weights(SHAPES), maximize=True, backend=backend), 1)
    before = [param.grad.clone() for param in parameters(optimizer)]
    optimizer.step()
    assert_identical([param.grad for param in parameters(optimizer)], before)


@pytest.mark.parametrize("names", ["saved", "live"])
def test_names_survive_loading_and_the_state_dict_is_not_changed(make, names):
    first = train(make((named if names == "saved" else list)(weights(SHAPES))), 2)
    second = make((named if names == "live" else list)(weights(SHAPES)))
    saved = first.state_dict()
    before = copy.deepcopy(saved)
    second.load_state_dict(saved)
    assert train(second, 1).param_groups[0]["param_names"] == ["weight0", "weight1", "weight2"]
    assert_identical(saved["state"], before["state"])
    assert saved["param_groups"] == before["param_groups"]


def test_a_state_may_lack_flags_and_count_in_tensors(make):
    first = train(make(weights(SHAPES)), 2)
    second, saved = copy.deepcopy(first), copy.deepcopy(first.state_dict())
    for flag in ("maximize", "nonfinite", "backend", "nonfinite_count"):
        del saved["param_groups"][0][flag]
    for state in saved["state"].values():
        state["step"] = torch.tensor(2.0)
    second.load_state_dict(saved)
    assert_identical(snapshot(train(second, [2])), snapshot(train(first, [2])))


def test_state_dict_hooks_may_add_and_change_entries(make):
    optimizer = train(make(weights(SHAPES)), 1)
    optimizer.register_state_dict_pre_hook(lambda o: o.state.update(marker=1))
    optimizer.register_state_dict_post_hook(lambda _, s: s | {"seen": s["state"]["marker"]})
    optimizer.register_load_state_dict_pre_hook(lambda _, s: s["param_groups"][0].update(lr=2.0))
    optimizer.register_load_state_dict_pre_hook(
        lambda _, s: s["param_groups"][0].update(lr=3.0), prepend=True
    )
    saved = optimizer.state_dict()
    optimizer.load_state_dict(saved)
    assert (saved["seen"], optimizer.param_groups[0]["lr"]) == (1, 2.0)


def test_it_can_be_printed_and_copied_and_list_a_group_twice(make):
    optimizer = train(make(weights(SHAPES)), 1)
    assert "clip_threshold: 1.0" in repr(optimizer)
    twin = copy.deepcopy(optimizer)
    assert {key for key in vars(optimizer).keys() ^ vars(twin) if key[0] != "_"} == set()
    twin.param_groups.extend(twin.param_groups)
    assert twin.state_dict()["param_groups"][-1] == optimizer.state_dict()["param_groups"][-1]


def test_a_group_that_is_appended_by_hand_has_the_defaults_of_the_class():
    optimizer = CAME(weights(SHAPES[:1]), 1e-3)
    optimizer.param_groups.append({"params": weights(SHAPES[1:]), "lr": 1e-3})
    optimizer.load_state_dict(train(optimizer, 1).state_dict())
    assert optimizer.nonfinite_count == 0
    assert_identical(
        snapshot(train(optimizer, [1])), snapshot(train(CAME(weights(SHAPES), 1e-3), 2))
    )


@pytest.mark.parametrize("lr", [1e-3, torch.tensor(1e-3)], ids=["number", "tensor"])
@pytest.mark.parametrize(
    "way",
    [{}, {"cpu_offload": True}, {"full_state_dict": True}, {"flatten_optimizer_state_dict": True}],
    ids=lambda way: "-".join(way) or "default",
)
def test_torchs_distributed_state_dict_serves_one_process_too(make, way, lr):
    def job(lr):
        model = nn.ParameterList(weights([*SHAPES, ()]))
        return model, make(model.named_parameters(), lr=lr)

    first, second, options = job(lr * 1), job(lr * 9), StateDictOptions(**way)
    train(first[1], 2).zero_grad()
    second[0].load_state_dict(first[0].state_dict())
    saved = get_optimizer_state_dict(*first, options=options)
    set_optimizer_state_dict(*second, saved, options=options)
    assert_identical(snapshot(train(second[1], [2])), snapshot(train(first[1], [2])))


def test_bias_correction_survives_a_loader_that_drops_its_key():
    first, second = (
        train(CAME(weights(SHAPES), 1e-3, bias_correction=True), 1),
        CAME(weights(SHAPES), 1),
    )
    saved = first.state_dict()
    del saved["param_groups"][0]["bias_correction"]
    second.load_state_dict(saved)
    assert second.param_groups[0]["bias_correction"] is True
