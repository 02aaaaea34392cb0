"""Options as configuration systems, schedulers and habits from AdamW deliver them."""

import collections
import decimal
import enum
import fractions
import io
import json

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from torch.optim import lr_scheduler

from basalt_npu import CAME
from support.came_cases import assert_identical, parameters, snapshot, train, weights

SHAPES = [(16, 24), (7,)]
PLAIN = {"lr": 0.125, "betas": (0.5, 0.75, 0.875), "eps": (2.0**-20, 2.0**-10), "weight_decay": 1.0}


class Mode(str, enum.Enum):
    SKIP = "skip"


def each_number(convert, container=tuple):
    return {
        name: container([*map(convert, value)]) if isinstance(value, tuple) else convert(value)
        for name, value in PLAIN.items()
    }


FORMS = {
    "Hydra": dict(OmegaConf.create(each_number(float, list))),
    "numpy scalars": each_number(np.float32),
    "numpy arrays": each_number(np.array, np.array),
    "fractions": each_number(fractions.Fraction, collections.deque),
    "decimals": each_number(decimal.Decimal),
    "tensors": each_number(torch.tensor) | {"lr": 0.125},
    "one tensor": each_number(float, torch.tensor),
    "others": PLAIN | {"weight_decay": 1, "maximize": np.False_, "nonfinite": Mode.SKIP},
    "numpy strings": PLAIN | {"factoring": np.str_("auto"), "momentum_dtype": np.str_("int8")},
}


def reloaded(saved):
    file = io.BytesIO()
    torch.save(saved, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("given", ["as keywords", "in a group", "later"])
@pytest.mark.parametrize("form", FORMS)
def test_any_kind_of_number_trains_alike_and_is_saved_as_json(form, given):
    options = FORMS[form]
    group = {"params": weights(SHAPES)} | (options if given == "in a group" else {})
    optimizer = CAME([group], **options if given == "as keywords" else {"lr": 1.0})
    if given == "later":
        optimizer.param_groups[0].update(options)
    lr_scheduler.ConstantLR(optimizer, factor=1, total_iters=0)  # It copies lr to initial_lr.
    saved = reloaded(train(optimizer, 2).state_dict())
    saved["param_groups"] = json.loads(json.dumps(saved["param_groups"]))
    optimizer.load_state_dict(saved)
    assert_identical(
        snapshot(train(optimizer, [2])), snapshot(train(CAME(weights(SHAPES), **PLAIN), 3))
    )


def test_a_trainers_own_entries_of_a_group_are_saved_as_json():
    config = OmegaConf.create({"schedule": {"milestones": [1, 2]}})
    extras = {"schedule": config.schedule, "layers": range(2), "scale": np.float32(0.5)}
    extras |= {"tags": {"b", "a"}, "by_layer": {np.int64(3): np.True_}}
    (saved,) = CAME([{"params": weights(SHAPES), **extras}], 1e-3).state_dict()["param_groups"]
    assert json.loads(json.dumps({key: reloaded(saved)[key] for key in extras})) == {
        "schedule": {"milestones": [1, 2]},
        "layers": [0, 1],
        "scale": 0.5,
        "tags": ["a", "b"],
        "by_layer": {"3": True},
    }


@pytest.mark.parametrize("name", ["float32", "bfloat16", "int8", "torch.bfloat16"])
def test_momentum_dtype_may_be_a_name_and_reads_as_a_dtype(name):
    dtype = getattr(torch, name.removeprefix("torch."))
    optimizer = train(CAME(weights([(64, 64)]), 1e-3, momentum_dtype=name), 1)
    for _ in range(2):
        assert optimizer.param_groups[0]["momentum_dtype"] is dtype
        assert optimizer.state[parameters(optimizer)[0]]["exp_avg"].dtype is dtype
        optimizer.load_state_dict(optimizer.state_dict())


def made_with(options, in_a_group):
    if in_a_group:
        return CAME([{"params": weights(SHAPES), **options}], 1e-3)
    return CAME(weights(SHAPES), 1e-3, **options)


@pytest.mark.parametrize("in_a_group", [False, True])
@pytest.mark.parametrize(
    ("options", "means"),
    [
        (dict.fromkeys(("foreach", "fused", "capturable", "differentiable")), {}),
        (dict.fromkeys(("foreach", "fused", "capturable", "differentiable"), False), {}),
        ({"foreach": True}, {}),
        ({"fused": True, "capturable": True}, {}),
        ({"use_cautious": False, "ams_bound": False, "update_strategy": "unmodified"}, {}),
        (
            {"weight_decouple": True, "fixed_decay": False, "weight_decay": 0.1},
            {"weight_decay": 0.1},
        ),
        ({"state_storage_dtype": torch.float32, "state_storage_device": "cpu", "kahan": False}, {}),
        ({"eps1": 0.1}, {"eps": (0.1, 1e-16)}),
        ({"eps2": 0.1}, {"eps": (1e-30, 0.1)}),
        ({"eps": (0.2, 0.3), "eps2": 0.1}, {"eps": (0.2, 0.1)}),
    ],
    ids=str,
)
def test_other_optimizers_keywords_are_honoured(options, means, in_a_group):
    got, want = made_with(options, in_a_group), made_with(means, False)
    assert_identical(snapshot(train(got, 2)), snapshot(train(want, 2)))


@pytest.mark.parametrize("in_a_group", [False, True])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kahan": True}, "kahan=False.*stochastic_rounding=True"),
        ({"use_kahan_sum": True}, "use_kahan_sum=False"),
        ({"quant_block_size": 2048}, 'momentum_dtype="int8"'),
        ({"state_storage_dtype": "bfloat16"}, "Write momentum_dtype="),
        ({"state_storage_device": "cuda"}, "Leave it out"),
        ({"update_strategy": "cautious"}, "update_strategy='unmodified'"),
        ({"weight_decouple": False, "weight_decay": 0.1}, "weight_decouple=True"),
        ({"eps": (0.9, 0.999)}, r"eps=\(0.9, 0.999\).* betas=\(0.9, 0.999, 0.9999\)"),
        ({"differentiable": True}, "one of torch's own optimizers"),
        ({"fused": True, "backend": "torch"}, "leave one of them out"),
        ({"fused": "False"}, "fused must be True, False or None"),
        ({"betas": (0.9, 0.999)}, r"betas=\(0.9, 0.999, 0.9999\)"),
        ({"betas": {0.9, 0.999, 0.9999}}, "betas must be a sequence"),
        ({"eps": 1e-8}, r"eps=\(1e-30, 1e-16\)"),
        ({"eps": torch.tensor(1e-8)}, r"eps=\(1e-30, 1e-16\)"),
        ({"eps1": 0}, r"eps\[0\] must be"),
    ],
)
def test_a_value_that_cannot_be_honoured_says_what_to_write(options, message, in_a_group):
    with pytest.raises((TypeError, ValueError), match=message):
        made_with(options, in_a_group)


@pytest.mark.parametrize("key", ["amsgrad", "use_cautious", "ams_bound"])
def test_a_group_that_asks_for_another_rule_is_refused(key):
    made_with({key: False}, in_a_group=True)
    with pytest.raises(ValueError, match=f"{key}=False"):
        made_with({key: True}, in_a_group=True)


@pytest.mark.parametrize("switch", ["use_cautious", "kahan", "differentiable"])
def test_a_switch_that_is_set_between_steps_is_not_ignored(switch):
    optimizer = train(CAME(weights(SHAPES), 1e-3), 2)
    optimizer.param_groups[0][switch] = True
    with pytest.raises(ValueError, match=f"{switch}=False"):
        optimizer.step()


def test_another_weight_decay_is_refused_once_there_is_any():
    optimizer = train(CAME(weights(SHAPES), 1e-3, weight_decouple=False), 1)
    with pytest.raises(ValueError, match="weight_decouple=True"):
        optimizer.add_param_group({"params": weights(SHAPES), "weight_decay": 0.1})


@pytest.mark.parametrize("in_a_group", [False, True])
def test_another_spelling_of_stochastic_rounding_counts(in_a_group):
    optimizer = made_with({"enable_stochastic_rounding": False}, in_a_group)
    assert optimizer.param_groups[0]["stochastic_rounding"] is False


@pytest.mark.parametrize(
    "kind", [float, np.float32, torch.tensor], ids=["float", "float32", "tensor"]
)
def test_a_schedule_may_end_a_rounding_error_below_zero(kind):
    negative_ends = 0
    for lr in (1e-4, 3e-4, 1e-3, 0.7, 30.0):
        for length in (3, 7, 10, 11):
            optimizer = CAME(weights([(4, 4)]), kind(lr), weight_decay=1e-3, bias_correction=True)
            schedule = lr_scheduler.LinearLR(optimizer, end_factor=0, total_iters=length)
            for step in range(length):
                train(optimizer, [step])
                schedule.step()
            before = parameters(optimizer)[0].clone()
            optimizer.load_state_dict(optimizer.state_dict())
            train(optimizer, 2)
            if optimizer.param_groups[0]["lr"] < 0:
                negative_ends += 1
                assert_identical(parameters(optimizer)[0], before)
    assert negative_ends


@pytest.mark.parametrize("lr", [-1e-9, -1e-4])
def test_a_rate_that_is_truly_negative_is_refused(lr):
    optimizer = CAME(weights(SHAPES), 1e-4)
    lr_scheduler.LambdaLR(optimizer, lambda _: lr / 1e-4)
    with pytest.raises(ValueError, match="lr must be finite and at least 0"):
        train(optimizer, 1)


@pytest.mark.parametrize(
    "make",
    [
        lambda o: lr_scheduler.OneCycleLR(o, 1e-2, total_steps=8),
        lambda o: lr_scheduler.CyclicLR(o, 1e-3, 1e-2, step_size_up=2),
    ],
    ids=["OneCycleLR", "CyclicLR"],
)
def test_schedulers_that_cycle_momentum_keep_the_other_betas(make):
    optimizer = CAME(weights(SHAPES), 1e-3)
    schedule, seen = make(optimizer), set()
    for step in range(4):
        seen.add(train(optimizer, [step]).param_groups[0]["betas"])
        schedule.step()
    assert len(seen) > 2
    assert {betas[1:] for betas in seen} == {(0.999, 0.9999)}
