"""The planner of the whole step, and `emulator.plan_step`."""

import re

import numpy as np
import pytest

import ascend_estimates
from basalt_sim.emulator import plan_step, step
from shapes import gpt2_small, lora

BANDWIDTH = {"950": 1.63e12, "a2": 1.49e12}

both_chips = pytest.mark.parametrize("soc", BANDWIDTH)


def moved(stats):
    return stats.gm_bytes_read + stats.gm_bytes_written


@both_chips
@pytest.mark.parametrize(
    ("model", "launches", "traffic", "time"), [(gpt2_small, 64, 1.1, 1.3), (lora, 8, 1.3, 3)]
)
def test_a_model_costs_little_more_than_the_floor(soc, model, launches, traffic, time):
    shapes = model()
    floor = 28 * sum(np.prod(shape) for shape in shapes)
    cost = plan_step(shapes, np.float32, soc)
    assert (cost.floor_bytes, cost.floor_seconds) == (floor, floor / BANDWIDTH[soc])
    assert cost.stats.launches <= launches
    assert 20 / 28 * floor < moved(cost.stats) <= traffic * floor
    assert cost.stats.estimated_seconds <= time * floor / BANDWIDTH[soc]


@both_chips
@pytest.mark.parametrize("shape", [(16, 768), (768, 16), (96, 128)], ids=str)
def test_a_matrix_that_fits_one_core_is_read_once_in_one_launch(soc, shape):
    stats = plan_step([shape], soc=soc).stats
    factors = 2 * 4 * sum(shape)
    assert (stats.launches, stats.cores_used) == (1, 1)
    assert 0 < stats.gm_bytes_read - 12 * np.prod(shape) - factors < 1024  # Its table.


@both_chips
def test_narrow_rows_share_their_calls(soc):
    assert plan_step([(100_000, 16)], soc=soc).stats.vector_calls < 100_000 / 3


def test_launches_do_not_grow_with_the_number_of_tensors():
    shapes = [(300, 300), (9, 5000), (10_000,), (7,), (20, 20)]
    assert plan_step(300 * shapes).stats.launches == plan_step(shapes).stats.launches


def test_a_large_model_takes_turns_with_its_workspace():
    def workspace(count):
        shape = step.Shape(True, 1, 4096, 4096, 4096, 4096, 2**24, *3 * ["float32"])
        addresses = [
            step.Addresses(*range(7 * i << 26, 7 * i + 7 << 26, 2**26)) for i in range(400)
        ]
        tensors = [step.StepTensor(shape, step.Options(1e-3), at) for at in addresses[:count]]
        return step.Plan(tensors, 64).workspace_bytes

    assert workspace(400) < 1.01 * workspace(40) < 2**26


def test_filters_are_declined_and_empty_shapes_cost_nothing():
    cost = plan_step([(64, 3, 7, 7), (0, 5), (8, 8), (2, 9, 3)])
    assert cost.declined == [(64, 3, 7, 7)]
    assert cost.floor_bytes == 28 * (64 + 54)
    assert plan_step([]).stats.launches == 0


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"shapes": [768, 768]}, TypeError, r"shapes\[0\] must be a sequence of integers, got 768"),
        ({"shapes": [(2, 2), (3, -1)]}, ValueError, r"shapes\[1\] has a negative size"),
        ({"shapes": [(10**30, 9)]}, ValueError, r"at most 2\^40 weights"),
        ({"dtype": np.float64}, ValueError, "dtype must be one of .* got .*float64"),
        ({"momentum_dtype": "int8"}, ValueError, "momentum_dtype must be one of"),
        ({"soc": "310"}, ValueError, "soc must be '950' or 'a2', got '310'"),
        ({"cores": 0}, ValueError, "cores must be 1 to 1024, got 0"),
        ({"cores": 2.0}, TypeError, "cores must be an integer, got float"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        plan_step(**{"shapes": [(9, 9)], **arguments})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rows": -1}, "must not be negative"),
        ({"rows": 2**62}, r"at most 2\^40 elements"),
        ({"cols": 2**30}, r"fewer than 2\^30 columns"),
        ({"factored": False}, "a vector must be"),
        ({"momentum": "float16"}, "momentum must be float32 or bfloat16"),
        ({"grad": "float64"}, "got float64"),
    ],
)
def test_the_planner_trusts_no_shape(changes, message):
    shape = step.Shape(True, 1, 9, 9, 9, 9, 81, *3 * ["float32"])._replace(**changes)
    with pytest.raises(ValueError, match=message):
        step.Plan([step.StepTensor(shape, step.Options(1e-3), step.Addresses(*7 * [0]))], 4)


def test_the_benchmark_tabulates_both_kernels(monkeypatch):
    monkeypatch.setattr(ascend_estimates, "STEPS", {"tiny": ([(300, 200)], {"dtype": "float16"})})
    monkeypatch.setattr(ascend_estimates, "OPERATOR_CALLS", [(1024, 1024, True)])
    monkeypatch.setattr(ascend_estimates, "lora", lambda: [(4, 4)])
    first, host, second = ascend_estimates.estimates_table().split("\n\n")
    steps, (call,) = first.splitlines()[2:], second.splitlines()[2:]
    assert re.search(r"\d ms a step", host)
    for row, soc, chip in zip(steps, BANDWIDTH, ("950", "A2/A3"), strict=True):
        stats, floor = plan_step([(300, 200)], "float16", soc).stats, 20 * 60_000
        seconds = stats.estimated_seconds
        assert row == (
            f"| tiny | {chip} | {stats.launches} | {moved(stats) / floor:.2f} "
            f"| {seconds * 1e6:.0f} | {seconds * BANDWIDTH[soc] / floor:.2f} |"
        )
    assert call.startswith("| 1024 × 1024 with `sum_r` | 1.0")
