"""The planner of the whole step, and `emulator.plan_step`."""

import re

import numpy as np
import pytest

import ascend_estimates
from basalt_sim import planner
from basalt_sim.emulator import plan_step
from shapes import gpt2_small, lora, resnet18

BANDWIDTH = {"950": 1.63e12, "a2": 1.49e12}

both_chips = pytest.mark.parametrize("soc", BANDWIDTH)


def moved(stats):
    return stats.gm_bytes_read + stats.gm_bytes_written


@both_chips
@pytest.mark.parametrize(
    ("model", "launches", "traffic", "time"), [(gpt2_small, 64, 1.1, 1.3), (lora, 1, 1, 1.1)]
)
def test_a_model_costs_little_more_than_the_floor(soc, model, launches, traffic, time):
    shapes = model()
    floor = 28 * sum(np.prod(shape) for shape in shapes)
    cost = plan_step(shapes, np.float32, soc)
    assert (cost.floor_bytes, cost.floor_seconds) == (floor, floor / BANDWIDTH[soc])
    assert cost.stats.launches <= launches
    assert 20 / 28 * floor < moved(cost.stats) <= traffic * floor
    assert cost.stats.estimated_seconds <= time * floor / BANDWIDTH[soc]


BF16 = {"dtype": "bfloat16", "stochastic_rounding": True}


@both_chips
@pytest.mark.parametrize(
    ("shapes", "options", "time"),
    [
        (gpt2_small(), BF16, 1.3),
        (gpt2_small(), BF16 | {"momentum_dtype": "bfloat16"}, 1.8),
        (gpt2_small(), BF16 | {"momentum_dtype": np.int8}, 2.5),
        (64 * [(16, 4096), (4096, 16)], {}, 1.5),
        (64 * [(16, 11008), (11008, 16)], {}, 1.5),
        (100 * [(32, 1280), (1280, 32)], {}, 1.5),
        (resnet18(), {}, 4),
        (resnet18(), {"factoring": "auto"}, 1.5),
        ([(4096, 16, 16)], {}, 4),
        ([(2048, 24, 24)], {}, 4),
        ([(256, 256, 7, 7)], {}, 4),
    ],
)
def test_each_kind_of_work_stays_near_the_floor(soc, shapes, options, time):
    cost = plan_step(shapes, soc=soc, **options)
    assert cost.stats.estimated_seconds <= time * cost.floor_seconds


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
    shapes = [(500, 500), (9, 5000), (10_000,), (7,), (20, 20), (64, 64, 3, 3)]
    assert plan_step(100 * shapes).stats.launches <= plan_step(shapes).stats.launches


def matrix(rows, cols):
    sizes = {"batch": 1, "rows": rows, "cols": cols, "global_rows": rows, "global_cols": cols}
    return {"factored": True, **sizes, "global_size": rows * cols}


def test_a_large_model_takes_turns_with_its_workspace():
    few, many = (planner.Plan(n * [matrix(4096, 4096)], 64).workspace_bytes for n in (40, 400))
    assert many < 1.01 * few < 2**26


def test_only_enough_small_tensors_get_a_core_each():
    few, many = (plan_step(count * [(16, 4096)]).stats for count in (2, 200))
    assert few.launches > 1
    assert (many.launches, many.cores_used) == (1, 64)


def test_empty_shapes_cost_nothing_and_endless_rows_are_declined():
    cost = plan_step([(64, 3, 7, 7), (0, 5), (2, 2**30)])
    assert cost.declined == [(2, 2**30)]
    assert cost.floor_bytes == 28 * 64 * 147
    assert plan_step([]).stats.launches == 0


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"shapes": [768, 768]}, TypeError, r"shapes\[0\] must be a sequence of integers, got 768"),
        ({"shapes": [(2, 2), (3, -1)]}, ValueError, r"shapes\[1\] has a negative size"),
        ({"shapes": [(10**30, 9)]}, ValueError, r"at most 2\^40 weights"),
        ({"dtype": np.float64}, ValueError, "dtype must be one of .* got .*float64"),
        ({"momentum_dtype": "float16"}, ValueError, "momentum_dtype must be one of"),
        ({"factoring": "first"}, ValueError, "factoring must be one of .* got 'first'"),
        ({"soc": "310"}, ValueError, "soc must be '950' or 'a2', got '310'"),
        ({"cores": 0}, ValueError, "cores must be from 1 to 1024, got 0"),
        ({"cores": 2.0}, TypeError, "cores must be an integer, got 2.0"),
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
        ({"momentum_dtype": planner.DTYPE_CODES["float16"]}, "momentum must be float32"),
        ({"momentum_dtype": planner.DTYPE_CODES["int8"], "cols": 7}, "8 columns or more"),
        ({"grad_dtype": 7}, "gradients must be float32"),
        ({"group": -1}, "group must not be negative"),
        ({"grad_channels_last": True}, "whole outputs"),
        ({"param_channels_last": True, "channels": 2, "positions": 9}, "whole outputs"),
        ({"colums": 9}, "no field of name colums"),
    ],
)
def test_the_planner_trusts_no_shape(changes, message):
    with pytest.raises(ValueError, match=message):
        planner.Plan([matrix(9, 9) | changes], 4)


def test_the_benchmark_tabulates_both_kernels_and_the_host(monkeypatch):
    monkeypatch.setattr(ascend_estimates, "STEPS", {"tiny": ([(300, 200)], {"dtype": "float16"})})
    monkeypatch.setattr(ascend_estimates, "OPERATOR_CALLS", [(1024, 1024, True)])
    monkeypatch.setattr(ascend_estimates, "lora", lambda: [(4, 4)])
    first, _, host, second = ascend_estimates.estimates_table().split("\n\n")
    (row,), (call,) = first.splitlines()[2:], second.splitlines()[2:]
    assert re.search(r"1 LoRA tensors \| `AdamW.* \| [\d.]+×", host)
    name, *cells = (cell.split("; ") for cell in row.strip("| ").split(" | "))
    assert name == ["tiny"]
    for side, soc in ((0, "950"), (-1, "a2")):
        stats, floor = plan_step([(300, 200)], "float16", soc).stats, 20 * 60_000
        seconds = stats.estimated_seconds
        assert [cell[side] for cell in cells] == [
            *(str(stats.launches), f"{moved(stats) / floor:.2f}"),
            *(f"{seconds * 1e6:.0f}", f"{seconds * BANDWIDTH[soc] / floor:.2f}"),
        ]
    assert call.startswith("| 1024 × 1024 with `sum_r` | 1.0")
