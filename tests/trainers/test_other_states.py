"""States of other optimizers, of other CAMEs, and of wrappers around ours."""

import copy

import came_pytorch
import pytest
import pytorch_optimizer
import torch

from basalt_npu import CAME
from support.came_cases import assert_identical, parameters, snapshot, train, weights

SHAPES = [(16, 24), (7, 3)]


def assert_refused(saved, message):
    optimizer = train(CAME(weights(SHAPES), 0.25), 1)
    before, groups = snapshot(optimizer), optimizer.state_dict()["param_groups"]
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(saved)
    assert_identical(snapshot(optimizer), before)
    assert optimizer.state_dict()["param_groups"] == groups


@pytest.mark.parametrize("steps", [0, 1])
@pytest.mark.parametrize(
    ("kind", "whose"),
    [
        (torch.optim.AdamW, "AdamW"),
        (torch.optim.Adam, "Adam"),
        (torch.optim.NAdam, "Adam's family"),
        (torch.optim.SGD, "SGD"),
        (torch.optim.RMSprop, "RMSprop"),
        (torch.optim.Adagrad, "Adagrad"),
        (torch.optim.Adafactor, "Adafactor"),
        (torch.optim.Adadelta, "Adadelta"),
        (torch.optim.Rprop, "Rprop"),
        (torch.optim.ASGD, "ASGD"),
        (torch.optim.Muon, "Muon"),
        (pytorch_optimizer.AdaFactor, "Adam's family"),
        (pytorch_optimizer.Lion, "Adam's family"),
        (pytorch_optimizer.Adan, "another optimizer"),
        (pytorch_optimizer.AdEMAMix, "another optimizer"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_another_optimizers_state_is_named(kind, whose, steps):
    saved = train(kind(weights(SHAPES), lr=1e-3), steps).state_dict()
    assert_refused(saved, f"must be a CAME's, got that of .*{whose}.*Load only the model's weights")


def peers_state(**entries):
    saved = train(came_pytorch.CAME(weights(SHAPES), 1e-3, weight_decay=0.1), 2).state_dict()
    saved["param_groups"][0] |= entries
    return saved


@pytest.mark.parametrize(
    ("key", "on", "off"),
    [
        ("use_cautious", True, False),
        ("cautious", True, False),
        ("caution", True, False),
        ("use_grams", True, False),
        ("enable_cautious_update", True, False),
        ("enable_cautious_weight_decay", True, False),
        ("update_strategy", "cautious", "unmodified"),
        ("weight_decouple", False, True),
        ("fixed_decay", True, False),
        ("use_a_rule_yet_to_be_invented", True, False),
    ],
)
def test_a_state_of_another_update_rule_is_refused(key, on, off):
    assert_refused(peers_state(**{key: on}), f"{key}={off!r}")
    train(CAME(weights(SHAPES), 1e-3), 1).load_state_dict(peers_state(**{key: off}))


@pytest.mark.parametrize(
    "entries",
    [
        {"name": "unet", "is_embedding": True, "initial_lr": 1e-3},
        {"rho": 0.05, "dampening": 0},
        {"use_in_ema": True},
    ],
    ids=["labels", "a wrapper's options", "a label that the live group has too"],
)
def test_entries_that_leave_the_rule_alone_are_kept(entries):
    optimizer = CAME([{"params": weights(SHAPES), "use_in_ema": True}], 1e-3)
    optimizer.load_state_dict(peers_state(**entries))
    assert entries.items() <= optimizer.param_groups[0].items()
    assert [state["step"] for state in train(optimizer, 1).state.values()] == [3, 3]


def test_how_another_came_rounded_and_stored_does_not_carry_over():
    entries = {
        "enable_stochastic_rounding": False,
        "use_kahan": True,
        "state_storage_device": "cuda",
    }
    optimizer = CAME(weights(SHAPES), 1e-3)
    optimizer.load_state_dict(peers_state(**entries))
    assert train(optimizer, 1).param_groups[0]["stochastic_rounding"] is True
    assert entries.keys().isdisjoint(optimizer.param_groups[0])


@pytest.mark.parametrize(
    "wrap",
    [
        pytorch_optimizer.TRAC,
        pytorch_optimizer.OrthoGrad,
        lambda optimizer: pytorch_optimizer.Lookahead(optimizer, k=2),
    ],
    ids=["TRAC", "OrthoGrad", "Lookahead"],
)
def test_a_wrapper_resumes_exactly(wrap):
    first = train(wrap(CAME(weights(SHAPES, scale=0.1), 1e-2)), 3)
    second = wrap(CAME([p.detach().clone().requires_grad_() for p in parameters(first)], 0.5))
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    assert_identical(*(parameters(train(each, range(3, 6))) for each in (first, second)))


@pytest.mark.parametrize("steps", [0, 2])
def test_entries_that_a_wrapper_has_added_are_kept(steps):
    first, second = train(CAME(weights(SHAPES), 1e-3), steps), CAME(weights(SHAPES), 1e-3)
    shared = {"average": torch.ones(3), "count": 0, "nested": {"step": 4}}
    first.state.update(shared)
    first.state[parameters(first)[0]]["slow"] = torch.ones(SHAPES[0])
    second.load_state_dict(first.state_dict())
    train(second, 1)
    assert_identical({key: second.state[key] for key in shared}, shared)
    state = second.state[parameters(second)[0]]
    assert_identical(state["slow"], torch.ones(SHAPES[0]))
    assert state["step"] == steps + 1
