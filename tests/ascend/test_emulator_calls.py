"""What each of the emulator's calls computes, against NumPy."""

import functools

import numpy as np
import pytest

from basalt_sim import emulator
from support.ascend import ROOT, c_string
from support.operator_cases import BF16

UNTOUCHED = 7
both_chips = pytest.mark.parametrize("soc", ["950", "a2"])


@functools.cache
def kernel(soc):
    return emulator.Kernel(ROOT / "tests/ascend/vector_calls.cpp", soc=soc, flags=["-O0"])


def call(soc, name, a, b=0, dtype=np.float32, saturates=False):
    """The operands are repeated to fill their tensors."""
    a, b, out = (
        np.resize(np.array(values, dtype), 2048 // np.dtype(dtype).itemsize)
        for values in (a, b, UNTOUCHED)
    )
    arguments = c_string(name), a, b, emulator.InPlace(out), ord(out.dtype.char), saturates
    kernel(soc).launch(*arguments)
    return out


def operands(dtype=np.float32):
    rng = np.random.default_rng(0)
    if dtype == np.int32:
        return rng.integers(-(2**31), 2**31, (2, 512), dtype)
    return (5 * rng.standard_normal((2, 2048 // np.dtype(dtype).itemsize))).astype(dtype)


def pairwise(values):
    while values.shape[-1] > 1:
        values = values[..., ::2] + values[..., 1::2]
    return values[..., 0]


@both_chips
@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int32])
def test_arithmetic(soc, dtype):
    a, b = operands(dtype)
    if dtype != np.int32:
        a[0] = b[1] = np.nan
    functions = {"Add": np.add, "Mul": np.multiply, "Max": np.maximum, "Min": np.minimum}
    expected = {"Sub": a - b, "Duplicate": np.full_like(a, 3)}
    for name, function in functions.items():
        expected |= {name: function(a, b), name + "s": function(a, dtype(3))}
    for name, want in expected.items():
        np.testing.assert_array_equal(call(soc, name, a, b, dtype), want, name)


@both_chips
def test_integer_calls(soc):
    a, b = operands(np.int32)
    for name, want in {
        "ShiftLeft": a << 5,
        "ShiftRight": a >> 5,
        "unsigned ShiftRight": a.view(np.uint32) >> 5,
        "And": a & b,
        "short Muls": (a.view(np.int16) * np.int16(12345)).view(np.int32),
        "CreateVecIndex": np.arange(512) - 7,
        "Cast": a.astype(np.float32).view(np.int32),
    }.items():
        np.testing.assert_array_equal(call(soc, name, a, b, np.int32), want, name)


@both_chips
@pytest.mark.parametrize("dtype", [np.float16, np.int32])
def test_gather_takes_byte_offsets_inside_its_buffer(soc, dtype):
    def gather(offsets):
        return call(soc, "Gather", a, np.resize(np.uint32(offsets), 512).view(dtype), dtype)

    a, _ = operands(dtype)
    indices = np.random.default_rng(0).integers(len(a), size=512)
    np.testing.assert_array_equal(gather(indices * a.itemsize)[:512], a[indices])
    with pytest.raises(emulator.KernelError, match=r"misalignment.* no multiple of"):
        gather([0, 1])
    with pytest.raises(emulator.KernelError, match="buffer overflow"):
        gather([0, 4096])


@both_chips
def test_products_that_are_added_are_rounded_once(soc):
    a, b = operands()
    for name, factor in {"Axpy": np.float32(0.1), "MulAddDst": b}.items():
        want = (a.astype(float) * factor + UNTOUCHED).astype(np.float32)
        assert (want != a * factor + np.float32(UNTOUCHED)).any()
        np.testing.assert_array_equal(call(soc, name, a, b), want, name)


@both_chips
def test_casts_towards_zero_to_odd_and_through_int8(soc):
    step, tiny = 2.0**-10, 2.0**-24
    values = [1, 1 + 0.9 * step, -1 - 1.9 * step, 1e6, -np.inf, np.nan, 0.9 * tiny]
    truncated = [1, 1, -1 - step, 65504, -np.inf, np.nan, 0]
    np.testing.assert_array_equal(call(soc, "truncate", values)[:7], truncated)
    odd = [1, 1 + step, -1 - step, 65504, -np.inf, np.nan, tiny]
    np.testing.assert_array_equal(call(soc, "to odd", values)[:7], odd)
    codes = call(soc, "through int8", [0.5, 1.5, -2.6, 300, -300, np.nan], dtype=np.float16)
    assert codes[:6].tolist() == [0, 2, -3, 127, -128, 0]


@both_chips
def test_strided_calls_touch_only_what_the_mask_selects(soc):
    first, second = operands()
    a = first.reshape(16, 32)[:, :21]
    padded = np.pad(a, [(0, 0), (0, 43)])
    lowest = np.pad(a, [(0, 0), (0, 43)], constant_values=-np.inf)
    # The 950 clears the places of the blocks that are masked out.
    blocks = 8 if soc == "950" else 3
    columns = np.s_[:, :21]
    for name, where, values in [
        ("scale rows", columns, a * second[:16, None]),
        ("scale columns", columns, a * second[:21]),
        ("sum columns", np.s_[0, :21], functools.reduce(np.add, a, np.float32(UNTOUCHED))),
        ("sum rows", np.s_[0, 1::2], pairwise(padded)),
        ("sum blocks", np.s_[:, :blocks], pairwise(padded.reshape(16, 8, 8))[:, :blocks]),
        ("max of rows", np.s_[0, 1::2], a.max(1)),
        ("max of blocks", np.s_[:, :blocks], lowest.reshape(16, 8, 8).max(2)[:, :blocks]),
        ("spread blocks", np.s_[:, np.r_[:8, 16:21]], a[:, :13] + 3),
        ("fill columns", columns, 3),
        ("widen columns", columns, first.view(BF16)[:512].reshape(16, 32)[columns]),
        ("padded load", np.s_[:, :24], np.pad(a, [(0, 0), (1, 2)], constant_values=3)),
    ]:
        want = np.full((16, 32), UNTOUCHED, np.float32)
        want[where] = values
        np.testing.assert_array_equal(call(soc, name, first, second), want.ravel(), name)


@both_chips
def test_plain_div_and_sqrt_are_always_one_step_off(soc):
    a, b = abs(operands())
    for name, exact in {"Div": a / b, "Sqrt": np.sqrt(a)}.items():
        assert (abs(call(soc, name, a, b).view(np.int32) - exact.view(np.int32)) == 1).all()
    np.testing.assert_allclose(call(soc, "Exp", a), np.exp(a.astype(float)), rtol=2**-22)
    np.testing.assert_array_equal(call(soc, "Abs", [-0.0, -2.0, 3.0])[:3], [0, 2, 3])


def test_only_the_950_flushes_subnormals_in_plain_div_and_sqrt():
    a, b = [1e-30, 1e-30], [1e-40, 1e10]
    assert call("950", "Div", a, b)[:2].tolist() == [np.inf, 0]
    assert call("950", "Sqrt", 1e-40)[0] == 0
    np.testing.assert_allclose(call("a2", "Div", a, b)[:2], [1e10, 1e-40], rtol=1e-4)
    np.testing.assert_allclose(call("a2", "Sqrt", 1e-40)[0], 1e-20, rtol=1e-4)


def test_exact_div_can_be_one_step_off_only_for_a_subnormal_quotient():
    a, b = abs(operands())
    np.testing.assert_array_equal(call("950", "exact Div", a, b), a / b)
    a, b = (1 + a % 1) * np.float32(2.0**-126), 2 + b % 8
    steps = call("950", "exact Div", a, b).view(np.int32) - (a / b).view(np.int32)
    assert abs(steps).max() == 1


def test_exact_sqrt_gives_zero_for_the_largest_numbers():
    a = np.float32([1e-40, 2, 2.0**125, 2.0**126, np.inf])
    assert call("950", "exact Sqrt", a)[:5].tolist() == [*np.sqrt(a[:3]), 0, np.inf]


@both_chips
def test_results_saturate_until_the_control_bit_is_set(soc):
    def saturated(name, *operands):
        return call(soc, name, *operands, saturates=True)[:2].tolist()

    assert saturated("through half", [1e6, np.nan]) == [65504, 0]
    assert saturated("through bfloat16", [-np.inf, np.nan]) == [2.0**120 - 2.0**128, 0]
    assert saturated("Add", [6e4, np.nan], 6e4, np.float16) == [65504, 0]
    wrapped, clamped = [-(2**31), -(2**31)], [2**31 - 1, -(2**31)]
    assert saturated("Mul", [2**30, -(2**30)], [2, 6], np.int32) == (
        clamped if soc == "a2" else wrapped
    )
    np.testing.assert_array_equal(call(soc, "through half", [1e6, np.nan])[:2], [np.inf, np.nan])
