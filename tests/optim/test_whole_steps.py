"""However a step ends, each parameter has taken all of it, counted, or none of it."""

import copy
import faulthandler
import itertools
import signal

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from basalt_npu import CAME
from basalt_npu.optim._plan import Part
from basalt_npu.optim.engines.eager import formula, pieces
from support.came_cases import (
    assert_identical,
    give_gradients,
    parameters,
    snapshot,
    train,
    weights,
)


def mixed(backend, steps, **options):
    """An optimizer with gradients, over tensors that are taken as they are, batched and staged."""
    params = weights([(16, 24), (16, 24), (7,), (9, 10)], scale=1.0)
    params[3] = params[3].detach().T.requires_grad_()
    params += weights([(64, 64)], torch.bfloat16, 1.0) + weights([(5, 6)], torch.float64, 1.0)
    optimizer = CAME(params, 1e-2, weight_decay=0.1, backend=backend, **options)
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
    if backend == "triton":
        pytest.skip("a GPU's engine declines under a dispatch mode, and the interpreter allocates")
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
def test_a_signal_waits_until_its_part_is_committed(backend, monkeypatch, number, steps):
    after = stepped(mixed(backend, steps))
    optimizer, run = mixed(backend, steps), Part.run
    before = snapshot(optimizer)

    def run_and_interrupt(*arguments):
        run(*arguments)
        signal.raise_signal(number)

    monkeypatch.setattr(Part, "run", run_and_interrupt)
    previous = signal.signal(number, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            optimizer.step()
        assert signal.getsignal(number) is signal.default_int_handler
    finally:
        signal.signal(number, previous)
    assert 0 < count_whole_steps(snapshot(optimizer), before, after) < len(before)


def test_a_step_leaves_the_handlers_of_signals_as_it_found_them(tmp_path):
    arrived = []
    previous = signal.signal(signal.SIGUSR1, lambda *_: arrived.append(True))
    with (tmp_path / "dump").open("w") as file:
        faulthandler.register(signal.SIGUSR1, file, all_threads=False, chain=True)
        try:
            train(CAME(weights([(4, 4)]), 1e-3), 2)
            signal.raise_signal(signal.SIGUSR1)
        finally:
            faulthandler.unregister(signal.SIGUSR1)
            signal.signal(signal.SIGUSR1, previous)
    assert arrived
    assert "most recent call first" in (tmp_path / "dump").read_text()


def test_an_error_that_leaves_half_a_step_says_so(monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(pieces, "MOST_FLOATS", 1000)
    optimizer = train(CAME(weights([(67, 300)], torch.bfloat16), 1e-3, backend="torch"), 1)
    monkeypatch.setattr(formula, "round_randomly", fail)
    with pytest.raises(RuntimeError, match=r"half a step.*Resume from a checkpoint") as raised:
        optimizer.step()
    assert not isinstance(raised.value, torch.OutOfMemoryError)
    assert isinstance(raised.value.__cause__, torch.OutOfMemoryError)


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
        (lambda s: s.update(exp_avg_sq=torch.ones(6, 5, 3, 3)), "must have the keys"),
        (lambda s: s.update(exp_avg=s["exp_avg"].to_sparse()), "must be dense"),
        (lambda s: s.update(exp_avg_res_row=s["exp_avg_sq_row"]), "must not share memory"),
        (lambda s: s.update(step=-1), "must be a count"),
        (lambda s: s.update(step=2**63), "must be a count"),
        (lambda s: s.update(step=2**63 - 1), "must be a count that can go up"),
    ],
)
def test_a_damaged_state_is_named_and_nothing_moves(damage, message):
    first, second = weights([(16, 24), (6, 5, 3, 3)])
    named = [("first", first), ("second", second)]
    optimizer = train(CAME(named, 1e-3, bias_correction=True), 1)
    damage(optimizer.state[second])
    before = copy.deepcopy((first.detach(), second.detach(), optimizer.state[first]))
    with pytest.raises((ValueError, TypeError), match=f"parameter 'second' .*{message}"):
        optimizer.step()
    assert_identical((first, second, optimizer.state[first]), before)


@pytest.mark.parametrize(
    "change",
    [
        {"momentum_dtype": torch.bfloat16},
        {"momentum_dtype": "int8"},
        {"stochastic_rounding": False},
    ],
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
