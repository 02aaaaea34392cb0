"""Stepping during backward, beside activation checkpoints and wrappers."""

import accelerate
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from basalt_npu import CAME, step_during_backward
from support.came_cases import assert_identical, random, snapshot


def reentrant(function, x):
    return checkpoint(function, x, use_reentrant=True)


def modern(function, x):
    return checkpoint(function, x, use_reentrant=False)


def run(forward, during_backward, prepare=lambda optimizer: optimizer):
    torch.manual_seed(0)
    a, b = nn.Linear(6, 6), nn.Linear(6, 6)
    optimizer = CAME([*a.parameters(), *b.parameters()], 1e-2)
    if during_backward:
        step_during_backward(prepare(optimizer))
    for step in range(3):
        forward(a, b, random((4, 6), step).requires_grad_()).square().sum().backward()
        if not during_backward:
            optimizer.step()
        optimizer.zero_grad()
    return snapshot(optimizer)


WHOLE_GRADIENTS = {
    "a checkpoint for each layer": lambda a, b, x: reentrant(b, reentrant(a, x)),
    "one layer checkpointed": lambda a, b, x: b(reentrant(a, x)),
    "twice in one checkpoint": lambda a, b, x: b(reentrant(lambda x: a(a(x)), x)),
    "nested": lambda a, b, x: reentrant(lambda x: b(reentrant(a, x)), x),
    "shared, not reentrant": lambda a, b, x: modern(a, b(modern(a, x))),
}
PARTIAL_GRADIENTS = {
    "two checkpoints": lambda a, b, x: reentrant(a, b(reentrant(a, x))),
    "side by side": lambda a, b, x: reentrant(a, x) + reentrant(a, b(x)),
    "outside, then inside": lambda a, b, x: reentrant(a, b(x + a.bias)),
    "inside, then outside": lambda a, b, x: a(b(reentrant(a, x))),
    "two in a third": lambda a, b, x: reentrant(lambda x: reentrant(a, reentrant(a, x)), b(x)),
    "inner and outer": lambda a, b, x: reentrant(lambda x: a(reentrant(a, x)), b(x)),
    "outer and inner": lambda a, b, x: reentrant(lambda x: reentrant(a, x) + a(x), b(x)),
}


@pytest.mark.parametrize("name", WHOLE_GRADIENTS)
def test_checkpoints_that_give_whole_gradients_step_as_usual(name):
    assert_identical(run(WHOLE_GRADIENTS[name], True), run(WHOLE_GRADIENTS[name], False))


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("name", PARTIAL_GRADIENTS)
def test_a_gradient_that_arrives_in_parts_is_an_error(name):
    with pytest.raises(RuntimeError, match=r"parameter \d .* in parts.*use_reentrant=False"):
        run(PARTIAL_GRADIENTS[name], True)


def test_a_layer_may_be_checkpointed_in_some_steps_only():
    def forward(a, b, x):
        return b(reentrant(a, x) if next(checkpointed) else a(x))

    checkpointed = iter(2 * [True, False, True])
    assert_identical(run(forward, True), run(forward, False))


def test_accelerates_wrapper_is_refused_with_a_way_that_works():
    def forward(a, b, x):
        return b(a(x))

    prepare = accelerate.Accelerator(cpu=True).prepare
    try:
        with pytest.raises(TypeError, match=r"AcceleratedOptimizer.*optimizer\.optimizer"):
            run(forward, True, prepare)
        got = run(forward, True, lambda optimizer: prepare(optimizer).optimizer)
    finally:
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    assert_identical(got, run(forward, False))


@pytest.mark.parametrize("passes", [1, 4], ids=["clips", "accumulates"])
@pytest.mark.parametrize("hooks_are_on", [True, False])
def test_a_loop_that_calls_step_is_refused(passes, hooks_are_on):
    layer = nn.Linear(6, 6)
    optimizer = CAME(layer.parameters(), 1e-2)
    hooks = step_during_backward(optimizer)
    for step in range(passes):
        layer(random((4, 6), step)).sum().backward()
    if not hooks_are_on:
        hooks.remove()
    nn.utils.clip_grad_norm_(layer.parameters(), 1.0)
    with pytest.raises(RuntimeError, match="leave out step_during_backward"):
        optimizer.step()
    hooks.remove()
    layer(random((4, 6), 9)).sum().backward()
    optimizer.step()
    assert optimizer.state[layer.weight]["step"] == passes + 1
