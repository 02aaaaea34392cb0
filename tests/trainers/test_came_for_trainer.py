"""The optimizer that a Trainer makes from came_for_trainer."""

import pytest
import torch
import transformers

from basalt_npu import CAME, came_for_trainer


def arguments(folder, **values):
    return transformers.TrainingArguments(str(folder), use_cpu=True, **values)


def optimizer_of(args, made):
    trainer = transformers.Trainer(torch.nn.Linear(4, 4), args, optimizer_cls_and_kwargs=made)
    return trainer.create_optimizer()


def test_it_takes_what_adamw_would_and_corrects_the_bias(tmp_path):
    args = arguments(
        tmp_path, learning_rate=3e-4, weight_decay=0.2, adam_beta1=0.8, adam_beta2=0.95
    )
    optimizer = optimizer_of(args, came_for_trainer(args))
    assert type(optimizer) is CAME
    assert [group["weight_decay"] for group in optimizer.param_groups] == [0.2, 0]
    for group in optimizer.param_groups:
        assert (group["lr"], group["betas"]) == (3e-4, (0.8, 0.95, 0.9999))
        assert group["bias_correction"]


def test_a_rate_that_a_search_sets_later_is_taken(tmp_path):
    args = arguments(tmp_path)
    made = came_for_trainer(args)
    args.learning_rate = 0.125
    assert optimizer_of(args, made).defaults["lr"] == 0.125


def test_options_come_from_optim_args_and_then_from_keywords(tmp_path):
    text = "momentum_dtype=int8, betas=(0.5, 0.6,0.7),factoring='matrix',maximize=true,"
    args = arguments(tmp_path, optim_args=text + "stochastic_rounding=False,clip_threshold=2,")
    group = optimizer_of(args, came_for_trainer(args, clip_threshold=3)).param_groups[0]
    expected = {
        "momentum_dtype": torch.int8,
        "betas": (0.5, 0.6, 0.7),
        "factoring": "matrix",
        "maximize": True,
        "stochastic_rounding": False,
        "clip_threshold": 3,
    }
    assert {key: group[key] for key in expected} == expected


@pytest.mark.parametrize(
    ("optim_args", "options", "message"),
    [
        (None, {"lr": 0.1}, r"TrainingArguments\(learning_rate="),
        ("weight_decay=0.1", {}, r"TrainingArguments\(weight_decay="),
        ("int8", {}, "optim_args must look like"),
        ("betas=0.9,0.99,0.999", {}, "optim_args must look like"),
    ],
)
def test_what_would_be_lost_is_refused(tmp_path, optim_args, options, message):
    with pytest.raises(ValueError, match=message):
        came_for_trainer(arguments(tmp_path, optim_args=optim_args), **options)


def test_a_model_in_place_of_the_arguments_is_refused():
    with pytest.raises(TypeError, match="must be a TrainingArguments, got Linear"):
        came_for_trainer(torch.nn.Linear(1, 1))
