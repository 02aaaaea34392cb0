"""However a step ends, each parameter has taken all of it, counted, or none of it."""

import copy
import itertools
import signal

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from basalt_npu import CAME
from basalt_npu.optim import _step
from support.came_cases import (
    assert_identical,
    give_gradients,
    parameters,
    seeded,
    snapshot,
    train,
    weights,
)


def mixed(backend, steps, **options):
    """An optimizer with gradients, over tensors that are taken as they are, batched and staged."""
    params = weights([(16, 24), (16, 24), (7,), (9, 10)], scale=1.0)
    params[3] = params[3].detach().T.requires_grad_()
    params += weights([(64, 64)], torch.bfloat16, 1.0) + weights([(5, 6)], torch.float64, 1.0)
    optimizer = seeded(params, 1e-2, weight_decay=0.1, backend=backend, **options)
    give_gradients(train(optimizer, steps), 9)
    return optimizer


def stepped(optimizer):
    optimizer.step()
    return snapshot(optimizer)


def count_whole_steps(got, before, after):
    taken = 0
    for mine, old, new in zip(got, before, after, strict=True):
        has_stepped = mine[1].get("step") == new[1]["step"]
        assert_identical(mine, new if has_stepped else old)
        taken += has_stepped
    return taken


class OutOfMemory(TorchDispatchMode):
    """Fails every call that makes a new tensor, after the first few."""

    def __init__(self, successes):
        super().__init__()
        self.left = successes

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if not (function.is_view or function._schema.is_mutable or function.namespace != "aten"):
            self.left -= 1
            if self.left < 0:
                raise torch.OutOfMemoryError
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    ("steps", "options"),
    [(0, {}), (1, {"momentum_dtype": "int8", "stochastic_rounding": True, "nonfinite": "skip"})],
    ids=["first step", "narrow formats"],
)
def test_running_out_of_memory_anywhere(backend, steps, options):
    with OutOfMemory(10**9):
        start = mixed(backend, steps, **options)
        before, after = snapshot(start), stepped(mixed(backend, steps, **options))
    outcomes = set()
    for successes in itertools.count(step=1 if backend == "cpu" else 7):
        optimizer = copy.deepcopy(start)
        give_gradients(optimizer, 9)
        try:
            with OutOfMemory(successes):
                optimizer.step()
            break
        except torch.OutOfMemoryError:
            outcomes.add(count_whole_steps(snapshot(optimizer), before, after))
    assert any(0 < taken < len(before) for taken in outcomes)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda number: number.name)
@pytest.mark.parametrize("steps", [0, 1])
def test_a_signal_waits_until_its_batch_is_committed(backend, monkeypatch, number, steps):
    after = stepped(mixed(backend, steps))
    optimizer, finish = mixed(backend, steps), _step.finish
    before = snapshot(optimizer)

    def finish_and_interrupt(run):
        skipped = finish(run)
        signal.raise_signal(number)
        return skipped

    monkeypatch.setattr(_step, "finish", finish_and_interrupt)
    previous = signal.signal(number, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            optimizer.step()
        assert signal.getsignal(number) is signal.default_int_handler
    finally:
        signal.signal(number, previous)
    assert 0 < count_whole_steps(snapshot(optimizer), before, after) < len(before)


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda s: s.update(exp_avg=s["exp_avg"][:3]), "exp_avg must have shape"),
        (lambda s: s.update(exp_avg=s["exp_avg"].view(5, 6, 3, 3)), "exp_avg must have shape"),
        (lambda s: s.update(exp_avg_sq_row=torch.ones(90)), "exp_avg_sq_row must have shape"),
        (lambda s: s.update(exp_avg_res_col=s["exp_avg_res_col"].half()), "must be float32"),
        (lambda s: s.update(exp_avg=s["exp_avg"].to("meta")), "lie on cpu"),
        (lambda s: s.update(exp_avg_sq_col=None), "must be a floating-point tensor"),
        (lambda s: s.pop("exp_avg_res_row"), "must have the keys"),
        (lambda s: s.pop("step"), "must have the keys"),
        (lambda s: s.update(step=-1), "must be a count"),
    ],
)
def test_a_damaged_state_is_named_and_nothing_moves(backend, memory_format, damage, message):
    first, second = weights([(16, 24), (6, 5, 3, 3)])
    second = second.detach().contiguous(memory_format=memory_format).requires_grad_()
    named = [("first", first), ("second", second)]
    optimizer = train(CAME(named, 1e-3, bias_correction=True, backend=backend), 1)
    damage(optimizer.state[second])
    before = copy.deepcopy((first.detach(), second.detach(), optimizer.state[first]))
    with pytest.raises((ValueError, TypeError), match=f"parameter 'second' .*{message}"):
        optimizer.step()
    assert_identical((first, second, optimizer.state[first]), before)


def test_a_matrix_with_a_vectors_state_beside_its_own_is_refused():
    optimizer = train(CAME(weights([(4, 4)]), 1e-3, backend="torch"), 1)
    (state,) = optimizer.state.values()
    state["exp_avg_sq"] = torch.ones(4, 4)
    with pytest.raises(ValueError, match="must have the keys"):
        optimizer.step()


@pytest.mark.parametrize(
    "change",
    [{"momentum_dtype": torch.bfloat16}, {"momentum_dtype": "int8"}, {"stochastic_rounding": True}],
    ids=str,
)
def test_a_changed_option_changes_nothing_if_the_step_is_refused(backend, change):
    optimizer = train(CAME(weights([(64, 64), (4, 4)]), 1e-3, backend=backend), 1)
    optimizer.param_groups[0].update(change)
    parameters(optimizer)[1].grad = torch.ones(4, 4).to_sparse()
    before, group = snapshot(optimizer), dict(optimizer.param_groups[0])
    with pytest.raises(RuntimeError, match="parameter 1 of group 0"):
        optimizer.step()
    assert_identical(snapshot(optimizer), before)
    assert optimizer.param_groups[0] == group


@pytest.mark.parametrize("reason", ["format", "strides"])
def test_a_state_that_is_converted_in_inference_mode_can_step_outside_it(reason):
    def run(mode):
        optimizer = train(CAME(weights([(64, 64)]), 1e-3, backend="torch"), 1)
        (state,) = optimizer.state.values()
        if reason == "format":
            optimizer.param_groups[0]["momentum_dtype"] = "int8"
        else:
            state["exp_avg"] = state["exp_avg"].T
        with mode():
            optimizer.step()
        return stepped(optimizer)

    assert_identical(run(torch.inference_mode), run(torch.no_grad))


@pytest.mark.parametrize("kind", ["freed", "freed state", "expanded"])
def test_memory_that_cannot_be_written_is_named_and_nothing_moves(backend, kind):
    good, bad = weights([(4, 4), (4, 4)])
    optimizer = train(CAME([good, bad], 1e-3, backend=backend), 1)
    before = good.detach().clone()
    if kind == "freed":
        bad.untyped_storage().resize_(0)
    elif kind == "freed state":
        optimizer.state[bad]["exp_avg_res_col"].untyped_storage().resize_(0)
    else:
        bad.data = torch.zeros(4).expand(4, 4)
    with pytest.raises(ValueError, match=r"parameter 1 of group 0 .* memory"):
        optimizer.step()
    assert_identical(good, before)
