import itertools
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from basalt_sim import apply_came_part4
from support.literal_formula import assert_within_bound, literal
from support.operator_cases import BF16, DTYPE_COMBINATIONS, F16, F32, make_inputs


def plain_step(param, m, dtype=F32, **changes):
    """One row in which every factor is 1, so that param_out is param - m, rounded."""
    param, m = np.array([param], dtype), np.array([m], F32)
    cols = param.shape[1]
    inputs = {
        "param_in": param,
        "m": m,
        "r_in": np.ones(1, F32),
        "c_in": np.ones(cols, F32),
        "weight_decay": 0,
        "lr": 1,
        "beta3": 1,
        "sum_u_r": np.zeros(1, F32),
        "sum_u_c": np.zeros(cols, F32),
        "sum_u_rc": 0,
    }
    return inputs | changes


def first_row(inputs):
    return apply_came_part4(**inputs)[0][0].astype(np.float64).tolist()


@pytest.mark.parametrize(
    ("dtypes", "optional"),
    list(zip(DTYPE_COMBINATIONS, itertools.cycle(itertools.product([False, True], repeat=2)))),
    ids=str,
)
def test_follows_the_literal_formula(dtypes, optional):
    sum_r, global_shape = optional
    inputs = make_inputs((300, 130), dtypes, sum_r=sum_r, global_shape=global_shape)
    outputs = apply_came_part4(**inputs)
    assert [out.dtype for out in outputs] == [dtypes[0], dtypes[2], dtypes[2]]
    assert_within_bound(outputs, inputs)


@given(st.integers(1, 4096), st.integers(1, 9), st.floats(0, 1, width=32), st.integers(-9, 9))
def test_follows_it_at_any_height_decay_and_scale(rows, cols, beta3, exponent):
    inputs = make_inputs((rows, cols), seed=rows) | {"beta3": beta3}
    for name in ("r_in", "c_in", "sum_u_r", "sum_u_c", "sum_u_rc"):
        inputs[name] = inputs[name] * 100.0**exponent
    assert_within_bound(apply_came_part4(**inputs), inputs)


@pytest.mark.parametrize(("dtype", "step"), [(F16, 2.0**-10), (BF16, 2.0**-7)])
def test_ties_round_to_even(dtype, step):
    inputs = plain_step([1, 1 + step, -1, 1], np.array([-0.5, -0.5, 0.5, -0.501]) * step, dtype)
    assert first_row(inputs) == [1, 1 + 2 * step, -1, 1 + step]


def test_param_update_reads_the_rounded_factors():
    # r_out is 1 + 2^-8 before it is rounded to 1. Unrounded, it would give -0.998.
    ones = np.ones(1, BF16)
    inputs = plain_step([0], [1], BF16, r_in=ones, c_in=ones, beta3=0.5, sum_u_rc=1)
    inputs |= {"sum_u_r": np.float32([1 + 2.0**-7]), "sum_u_c": np.float32([1])}
    inputs["param_in"][:] = 1
    assert first_row(inputs) == [0]


def test_float16_overflows_to_infinity():
    inputs = plain_step([65504, 65504, -65504], [-15.9, -16, 16], F16)
    assert first_row(inputs) == [65504, np.inf, -np.inf]


@pytest.mark.parametrize(("dtype", "tiny"), [(F32, 2.0**-149), (F16, 2.0**-24), (BF16, 2.0**-133)])
def test_subnormals_are_kept(dtype, tiny):
    assert first_row(plain_step([3 * tiny, 0], [tiny, tiny], dtype)) == [2 * tiny, -tiny]


def test_the_factors_of_a_zero_gradient_give_no_nan():
    tiny = np.float32([1e-20])
    assert first_row(plain_step([2], [0], r_in=tiny, c_in=tiny)) == [2]


def test_non_finite_results_are_where_the_literal_formula_has_them():
    values = [0.0, -0.0, 2.0, -2.0, np.inf, -np.inf, np.nan]
    for r, c, denom in itertools.product(values, repeat=3):
        inputs = plain_step([1], [1], r_in=np.float32([r]), c_in=np.float32([c]), sum_r=denom)
        (got,) = first_row(inputs)
        *_, kept, step = literal(inputs)
        want = (kept - step).item()
        assert np.isfinite(got) == np.isfinite(want), (r, c, denom)
        assert not np.isfinite(want) or got == pytest.approx(want, abs=2e-7), (r, c, denom)


def test_nan_in_one_element_stays_there():
    assert np.isnan(first_row(plain_step([1, np.nan, 1], [np.nan, 0, 0]))).tolist() == [1, 1, 0]


def test_sum_r_is_added_in_256_lanes():
    # Elements 0 and 256 share a lane and cancel there; left to right, 2^24 would absorb the ones.
    r_in = np.zeros(257, F32)
    r_in[[0, 1, 2, 256]] = 2.0**24, 1, 1, -(2.0**24)
    inputs = make_inputs((257, 3)) | {"r_in": r_in, "sum_u_rc": 0}
    summed, given_two = (apply_came_part4(**inputs, sum_r=s)[0] for s in (None, 2))
    assert np.isfinite(summed[1]).all()
    np.testing.assert_array_equal(summed, given_two)


def test_never_imports_torch():
    code = "import sys, basalt_sim; basalt_sim.emulator; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_emulator_is_loaded_on_first_use():
    code = """
import sys, basalt_sim
assert not [name for name in sys.modules if "emulator" in name]
assert not hasattr(basalt_sim, "simulator")
assert basalt_sim.emulator.run is sys.modules["basalt_sim.emulator"].run
"""
    subprocess.run([sys.executable, "-c", code], check=True)
