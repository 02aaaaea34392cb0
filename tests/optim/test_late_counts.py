"""The host's side of a device that owns the counts, reports them late, and replays graphs.

The cpu engine does the arithmetic here. tests/gpu and tests/ascend test the devices' own side.
"""

import copy
import math
import warnings
from unittest import mock

import pytest
import torch

from basalt_npu import CAME
from basalt_npu.optim import _capture, _plan, engines
from basalt_npu.optim._phases import Phase
from support.came_cases import assert_identical, give_gradients, snapshot, train, weights

SHAPES = [(9, 10), (7,)]
pytestmark = pytest.mark.filterwarnings("ignore:CAME. skipped")


class LateProgram:
    def __init__(self, device, program):
        self.device, self.program, self.known = device, program, program.counts(True)

    def load(self, *inputs):
        self.inputs = inputs

    def run(self, first, last):
        if self.device.is_capturing:
            self.device.graph.append((self.program, self.inputs))
        else:
            self.program.load(*self.inputs)
            self.program.run(first, last)

    def counts(self, wait):
        assert not self.device.is_capturing
        self.device.waits += wait
        old, self.known = self.known, self.program.counts(True)
        return self.known if wait else old


class Device:
    has_table = True

    def __init__(self):
        self.engine, self.waits, self.is_capturing, self.graph = engines.load("cpu"), 0, False, []
        self.declines, self.takes_strides = self.engine.declines, self.engine.takes_strides

    def bind(self, slots, steps):
        return LateProgram(self, self.engine.bind(slots, steps))

    def replay(self):
        for program, inputs in self.graph:
            program.load(*inputs)
            program.run(Phase.GRADIENT_SUMS, Phase.PARAMETER)


@pytest.fixture
def device(monkeypatch):
    device, load, init = Device(), engines.load, _plan.Plan.__init__

    def init_on_the_device(plan, *arguments):
        init(plan, *arguments)
        plan.devices = {torch.device("cpu")}

    monkeypatch.setattr(engines, "load", lambda name: device if name == "emulator" else load(name))
    monkeypatch.setattr(_plan.Plan, "__init__", init_on_the_device)
    monkeypatch.setattr(_capture, "is_capturing", lambda _: device.is_capturing)
    return device


def pair(lr=1e-3, **options):
    """An optimizer on the device, and its twin on the host."""
    return [
        CAME(
            weights(SHAPES, torch.bfloat16, 1.0), lr, bias_correction=True, backend=name, **options
        )
        for name in ("emulator", "cpu")
    ]


def take_a_bad_step(optimizer):
    give_gradients(optimizer, 9)
    optimizer.param_groups[0]["params"][0].grad[0, 0] = math.nan
    optimizer.step()


def test_a_skip_is_counted_and_warned_of_a_step_late_without_a_wait(device):
    late, _ = pair()
    take_a_bad_step(train(late, 1))
    with pytest.warns(UserWarning, match="skipped parameter 0"):
        train(late, 1)
    assert [state["step"] for state in late.state.values()] == [2, 3]
    assert (late.param_groups[0]["nonfinite_count"], device.waits) == (1, 0)


WAYS_ON = {
    "state_dict": lambda optimizer: optimizer.load_state_dict(optimizer.state_dict()),
    "new plan": lambda optimizer: optimizer.param_groups[0].update(stochastic_rounding=False),
    "step_parameter": lambda o: o.step_param(o.param_groups[0]["params"][0], o.param_groups[0]),
    "count set by hand": lambda optimizer: next(iter(optimizer.state.values())).update(step=50),
}


@pytest.mark.parametrize("way", WAYS_ON)
def test_a_skip_that_the_host_has_not_heard_of_is_not_lost(device, way):
    optimizers = pair()
    for optimizer in optimizers:
        take_a_bad_step(train(optimizer, 1))
        give_gradients(optimizer, 5)
        WAYS_ON[way](optimizer)
        train(optimizer, 2)
    assert_identical(*map(snapshot, optimizers))
    assert [optimizer.nonfinite_count for optimizer in optimizers] == [1, 1]


def test_a_copy_has_the_exact_counts(device):
    late, _ = pair()
    take_a_bad_step(train(late, 1))
    with warnings.catch_warnings(record=True):
        assert [state["step"] for state in copy.deepcopy(late).state.values()] == [1, 2]


@pytest.fixture
def rate():
    """A rate that stays a tensor, as one on a device does."""
    with mock.patch("basalt_npu.optim._options.has_values", return_value=False):
        yield torch.tensor(1e-3)


def capture(device, optimizer):
    device.is_capturing = True
    try:
        optimizer.step()
    finally:
        device.is_capturing = False


def test_the_replays_of_a_graph_are_counted(device, rate):
    captured, eager = (train(each, 1) for each in pair(rate, capturable=True))
    capture(device, captured)
    for rounds in (3, 2):
        for _ in range(rounds):
            rate.mul_(1.5)
            device.replay()
            eager.step()
        assert_identical(captured.state_dict()["state"], eager.state_dict()["state"])
    assert_identical(*(snapshot(train(each, [7])) for each in (captured, eager)))


@pytest.mark.parametrize(
    ("change", "steps", "reason"),
    [
        ({"capturable": False}, 0, "capturable=True"),
        ({"capturable": False}, 1, "capturable=True"),
        ({}, 0, "must come just before it"),
        ({"lr": 1e-3}, 1, "lr must be a tensor"),
        ({"nonfinite": "raise"}, 1, "a replay cannot raise"),
        ({"backend": "torch"}, 1, "the host takes part in the step of parameter 0"),
    ],
)
def test_what_cannot_be_captured_is_refused_with_the_reason(device, rate, change, steps, reason):
    optimizer, _ = pair(rate, capturable=True)
    optimizer.param_groups[0].update(change)
    give_gradients(train(optimizer, steps), 0)
    before = snapshot(optimizer)
    with pytest.raises(RuntimeError, match=reason):
        capture(device, optimizer)
    assert_identical(snapshot(optimizer), before)
    assert not device.graph
