"""The Ascend C kernel, on the emulator, against the simulator."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from basalt_sim import _emulator, apply_came_part4, emulator
from basalt_sim.contract import Operands, read_values
from support.ascend import ROOT, describe
from support.operator_cases import (
    BF16,
    DTYPE_COMBINATIONS,
    F16,
    F32,
    assert_same_bits,
    dtype_id,
    make_inputs,
    operator_inputs,
)

UB = 253952
UB_SIZES = [2624, 3000, 4096, 9000, 20000, 65536, 196608, 245760, UB]
SHAPES = st.one_of(
    st.tuples(st.integers(1, 40), st.integers(1, 70)),
    st.tuples(st.integers(1, 500), st.integers(1, 700)),
    st.tuples(st.integers(1, 5), st.integers(1000, 40000)),
    st.tuples(st.integers(1000, 6000), st.integers(1, 20)),
)


def assert_matches(inputs, **device):
    run = emulator.run(**inputs, **device)
    assert_same_bits(run.outputs, apply_came_part4(**inputs))
    return run.stats


def device_arrays(inputs):
    return emulator._device_arrays(read_values(Operands(**inputs)))


@settings(max_examples=250)
@given(operator_inputs(SHAPES), st.integers(1, 72), st.sampled_from(UB_SIZES))
def test_kernel_matches_the_simulator_bit_for_bit(inputs, cores, ub_bytes):
    stats = assert_matches(inputs, cores=cores, ub_bytes=ub_bytes)
    assert 1 <= stats.cores_used <= cores


def test_every_core_count_gives_the_same_bits():
    inputs = make_inputs((151, 1100), (BF16, F32, BF16))
    want = apply_came_part4(**inputs)
    for cores in range(1, 73):
        run = emulator.run(**inputs, cores=cores)
        assert_same_bits(run.outputs, want)
        assert run.stats.cores_used >= 0.8 * cores


@pytest.mark.parametrize("dtypes", DTYPE_COMBINATIONS, ids=dtype_id)
def test_tiling_fits_every_buffer_size_that_it_accepts(dtypes):
    for ub_bytes in [*range(2624, 6000, 32), *range(6000, 260000, 1777)]:
        stats = _emulator.count(describe(150, 1024, dtypes), 1, ub_bytes)
        assert ub_bytes / 2 < stats["ub_bytes_used"] <= ub_bytes


@pytest.mark.parametrize("rows", [1, 7, 255, 256, 257, 1025, 5000])
@pytest.mark.parametrize("ub_bytes", [2624, 20000, UB])
def test_rows_are_summed_in_the_documented_order(rows, ub_bytes):
    inputs = make_inputs((rows, 3)) | {"beta3": 1.0, "lr": 1e3}
    rng = np.random.default_rng(rows)
    # Large terms that cancel, so that any other order gives another sum.
    large = rng.standard_normal(rows // 2) * 1e5
    inputs["r_in"][: 2 * len(large)] += rng.permutation(np.concatenate([large, -large])).astype(F32)
    assert_matches(inputs, ub_bytes=ub_bytes, cores=2)


@pytest.mark.parametrize("axis", [0, 1])
def test_roots_are_exact_at_every_exponent_and_sign(axis):
    mantissas = np.uint32([0, 1, 2, 3, 0x123457, 0x7FFFFF])
    values = ((np.arange(512, dtype=np.uint32) << 23)[:, None] | mantissas).ravel().view(F32)
    factors = (values, np.float32([1, -1]))[:: 1 - 2 * axis]
    inputs = make_inputs(tuple(map(len, factors)))
    inputs |= {"r_in": factors[0], "c_in": factors[1], "beta3": 1.0, "sum_r": len(factors[0])}
    inputs["param_in"][:] = 0
    assert_matches(inputs)


@pytest.mark.parametrize("cols", [5, 100, 1100])
@pytest.mark.parametrize("row", [0, 1023, 1024, 2099])
def test_one_negative_row_is_found_in_any_batch(row, cols):
    inputs = make_inputs((2100, cols)) | {"beta3": 1.0}
    inputs["r_in"][row] *= -1
    inputs["c_in"][::2] *= -1
    assert_matches(inputs, cores=1)


@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_casts_round_to_even_and_do_not_saturate(dtype):
    every = np.arange(2**16, dtype=np.uint16).view(dtype).reshape(256, 256)
    inputs = make_inputs(every.shape, (dtype, F32, F32))
    inputs |= {"weight_decay": 0.0, "lr": 1.0, "beta3": 1.0}
    inputs["r_in"][:] = inputs["c_in"][:] = 1
    with np.errstate(all="ignore"):
        wide = every.astype(F32)
        half_step = (np.roll(every, -1).astype(F32) - wide) / 2
        for nudge in (0, 0.999, 1, 1.001):
            assert_matches(inputs | {"param_in": every, "m": -half_step * np.float32(nudge)})
    inputs["m"] = np.random.default_rng(0).integers(0, 2**32, every.shape, np.uint32).view(F32)
    assert_matches(inputs)


@pytest.mark.parametrize("dtypes", [(F32, F32, F32), (BF16, F32, F32)], ids=dtype_id)
def test_param_out_may_be_param_in(dtypes):
    inputs = make_inputs((300, 1100), dtypes)
    want = apply_came_part4(**inputs)
    outputs = inputs["param_in"], np.empty_like(want[1]), np.empty_like(want[2])
    _emulator.run(device_arrays(inputs), outputs, 7, 65536)
    assert_same_bits(outputs, want)


@pytest.mark.parametrize(("dtype", "ulp"), [(F32, 2.0**-23), (BF16, 2.0**-7)], ids=str)
def test_the_kernel_is_sound_on_a2_too(dtype, ulp):
    """A2's Div and Sqrt are inexact, so the bits differ."""
    name = "float" if dtype == F32 else "bfloat16_t"
    flags = ["-O0", *(f"-DDTYPE_{tensor}={name}" for tensor in ("PARAM_IN", "M", "R_IN"))]
    kernel = emulator.Kernel(ROOT / "op_kernel/apply_came_part4.cpp", soc="a2", flags=flags)
    for shape, optional in [((300, 1100), False), ((1500, 9), False), ((70, 33), True)]:
        inputs = make_inputs(shape, [dtype] * 3, sum_r=optional, global_shape=optional)
        inputs["r_in"][-1] = inputs["c_in"][-1] = -100
        wanted = apply_came_part4(**inputs)
        outputs = [emulator.Output(np.empty_like(want)) for want in wanted]
        specs = describe(*shape, [dtype] * 3)
        tiling = _emulator.tile(specs, _emulator.infer(specs), 7, 184 << 10)
        data = np.frombuffer(tiling["data"], np.uint8)
        kernel.launch(*device_arrays(inputs), *outputs, None, data, cores=tiling["cores"])
        for got, want in zip(outputs, wanted, strict=True):
            got, want = got.array.astype(float), want.astype(float)
            np.testing.assert_allclose(got, want, rtol=4 * ulp, atol=4 * ulp)


def test_r_out_in_place_of_r_in_is_a_race():
    x = device_arrays(make_inputs((300, 1100)))
    with pytest.raises(emulator.KernelError, match=r"^race: core \d+, .* of r_out, which core"):
        _emulator.run(x, (x.param_in, x.r_in, x.c_in.copy()), 64, UB)


def test_offsets_past_32_bits_reach_every_byte_once():
    """The copies are traced without data. One that strays, repeats or leaves a hole is reported."""
    rows, cols = 2**16 + 3, 2**16
    stats = _emulator.count(describe(rows, cols, [BF16] * 3), 64, UB, trace=True)
    assert stats["gm_bytes_written"] == 2 * (rows * cols + rows + cols)


@pytest.mark.parametrize("shape", [(0, 5), (5, 0), (0, 0)])
def test_an_empty_parameter_gives_the_factors_back(shape):
    stats = assert_matches(make_inputs(shape))
    assert stats.gm_bytes_read == stats.gm_bytes_written == stats.vector_calls == 0


def test_strided_inputs_are_read_and_left_alone():
    inputs = make_inputs((40, 50), sum_r=True, global_shape=True)
    inputs["param_in"] = np.asfortranarray(inputs["param_in"])
    inputs["r_in"] = inputs["r_in"][::-1]
    for value in inputs.values():
        if isinstance(value, np.ndarray):
            value.flags.writeable = False
    assert_matches(inputs)


def test_inputs_may_be_views_of_one_array():
    inputs = make_inputs((3, 7))
    assert_matches(inputs | {"m": inputs["param_in"], "r_in": inputs["c_in"][:3]})


def test_the_model_keeps_subnormals_when_the_thread_flushes_them():
    inputs = make_inputs((4, 4)) | {"lr": 0.0}
    inputs["param_in"][:] = 1e-40
    want = apply_came_part4(**inputs)
    if not torch.set_flush_denormal(True):
        pytest.skip("this CPU cannot flush subnormals")
    try:
        got = emulator.run(**inputs).outputs
    finally:
        torch.set_flush_denormal(False)
    assert_same_bits(got, want)


@pytest.mark.parametrize(
    ("device", "error", "message"),
    [
        ({"cores": 0}, ValueError, "cores must be from 1 to 1024, got 0"),
        ({"cores": 2.0}, TypeError, "cores must be an integer, got 2.0"),
        ({"ub_bytes": 2**32}, ValueError, "ub_bytes must be from 1 to 16777216"),
        ({"ub_bytes": 2000}, ValueError, "buffer must have at least 2624 bytes, got 2000"),
    ],
)
def test_an_impossible_device_is_refused(device, error, message):
    with pytest.raises(error, match=message):
        emulator.run(**make_inputs((3, 3)), **device)
