import pytest
import torch

from basalt_npu import CAME
from support.came_cases import (
    Float64Came,
    assert_identical,
    give_gradients,
    parameters,
    random,
    relative_error,
    train,
    weights,
)

SHAPES = [(16, 24), (16, 24), (7,), (4, 3, 3, 3)]


def test_follows_float64_with_each_parameters_own_count(backend):
    options = {"lr": 1e-2, "weight_decay": 0.5, "bias_correction": True}
    optimizer = CAME(weights(SHAPES, scale=0.1), **options, backend=backend)
    references = [Float64Came(param, **options) for param in parameters(optimizer)]
    for step in range(6):
        give_gradients(optimizer, step)
        if step in (0, 3):
            parameters(optimizer)[1].grad = None
        optimizer.step()
        for param, reference in zip(parameters(optimizer), references, strict=True):
            if param.grad is not None:
                reference.step(param.grad)
            assert relative_error(param, reference.param) < 1e-6


def test_leaves_the_state_as_it_is(backend):
    states = [
        train(CAME(weights(SHAPES), 1e-3, bias_correction=on, backend=backend), 3).state_dict()
        for on in (False, True)
    ]
    assert_identical(states[0]["state"], states[1]["state"])


def test_steps_have_the_size_of_adamws():
    ours, theirs = weights(2 * [(64, 96)])
    optimizers = CAME([ours], 1e-3, bias_correction=True), torch.optim.AdamW([theirs], 1e-3)
    for step in range(300):
        ours.grad = theirs.grad = random(ours.shape, step)
        for param, optimizer in zip((ours, theirs), optimizers, strict=True):
            param.data.zero_()
            optimizer.step()
        assert (ours.norm() / theirs.norm()).item() == pytest.approx(1.1, abs=0.05), step
