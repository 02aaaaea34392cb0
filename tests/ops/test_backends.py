import functools
import os
import sys
import threading
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from basalt_npu import _cpu, apply_came_part4, apply_came_part4_
from basalt_sim import apply_came_part4 as simulate
from support.host import INSTRUCTION_SETS, arrays, copies, host, tensors
from support.literal_formula import assert_within_bound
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

SMALL = st.tuples(st.integers(1, 70), st.integers(1, 70))
# Large enough for several threads: square, tall and wide.
LARGE = st.one_of(
    st.tuples(st.integers(300, 420), st.integers(300, 420)),
    st.tuples(st.integers(20_000, 33_000), st.integers(1, 17)),
    st.tuples(st.integers(1, 17), st.integers(20_000, 33_000)),
)
# The widths that have loops of their own; with 8,192 more, they are a wide matrix's last tile.
UNROLLED = st.tuples(st.integers(1, 9), st.sampled_from([8, 16, 8200, 8208]))
WRITTEN = ("param_in", "r_in", "c_in")


@pytest.mark.parametrize("isa", INSTRUCTION_SETS)
@pytest.mark.parametrize("shapes", [SMALL, LARGE, UNROLLED], ids=["small", "large", "unrolled"])
@settings(max_examples=100)
@given(data=st.data(), threads=st.integers(1, 5), flush=st.booleans())
def test_cpu_has_the_simulators_bits(isa, shapes, data, threads, flush):
    inputs = data.draw(operator_inputs(shapes))
    want = simulate(**inputs)
    with host(isa, threads, flush):
        functional = apply_came_part4(**inputs)
        in_place = apply_came_part4_(**tensors(inputs))
    assert_same_bits(functional, want)
    assert_same_bits(arrays(in_place), want)


@pytest.mark.parametrize("isa", INSTRUCTION_SETS)
@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_every_16_bit_value_widens_and_rounds_as_in_the_simulator(isa, dtype):
    every = np.arange(2**16, dtype=np.uint16).view(dtype)
    with np.errstate(all="ignore"):
        gap = np.roll(every, -1).astype(F32) - every.astype(F32)
        nudges = np.float32([0, 0.499, 0.5, 0.501])[:, None] * gap
    nudges[:, np.flatnonzero(np.isinf(gap))] = np.float32([0, 15.9, 16, 1e36])[:, None]
    inputs = make_inputs(nudges.shape, (dtype, F32, F32))
    inputs |= {"param_in": np.tile(every, (4, 1)), "m": -nudges, "lr": 1, "weight_decay": 0}
    inputs |= {"beta3": 1, "r_in": np.ones(4, F32), "c_in": np.ones(2**16, F32)}
    with host(isa):
        assert_same_bits(apply_came_part4(**inputs), simulate(**inputs))


@pytest.mark.parametrize("backend", ["cpu", "simulator", "emulator"])
@pytest.mark.parametrize("dtypes", DTYPE_COMBINATIONS[::4], ids=dtype_id)
def test_exact_back_ends_take_arrays_and_tensors(backend, dtypes):
    inputs = make_inputs((9, 35), dtypes)
    want = simulate(**inputs)
    assert_same_bits(apply_came_part4(**inputs, backend=backend), want)
    assert_same_bits(arrays(apply_came_part4(**tensors(inputs), backend=backend)), want)
    for given_, back in ((copies(inputs), list), (tensors(inputs), arrays)):
        results = apply_came_part4_(**given_, backend=backend)
        assert all(result is given_[name] for result, name in zip(results, WRITTEN, strict=True))
        assert_same_bits(back(results), want)


@pytest.mark.parametrize("dtypes", DTYPE_COMBINATIONS, ids=dtype_id)
def test_torch_back_end_is_within_the_bound(dtypes):
    optional = DTYPE_COMBINATIONS.index(dtypes) % 2 == 1
    inputs = make_inputs((300, 130), dtypes, sum_r=optional, global_shape=optional)
    assert_within_bound(apply_came_part4(**inputs, backend="torch"), inputs)
    assert_within_bound(arrays(apply_came_part4_(**tensors(inputs), backend="torch")), inputs)


def test_torch_back_end_keeps_the_roots_domain():
    inputs = make_inputs((6, 6), sum_r=True)
    for name in ("r_in", "sum_u_r", "c_in", "sum_u_c"):
        inputs[name][::2] *= -1
    want = simulate(**inputs)[0]
    assert np.isnan(want).sum() == 18
    np.testing.assert_allclose(apply_came_part4(**inputs, backend="torch")[0], want, atol=1e-6)


def spread(array):
    """The same values, in every second element of a buffer, backwards."""
    view = np.zeros([2 * size for size in array.shape], array.dtype)
    view = view[(slice(None, None, -2),) * array.ndim]
    view[...] = array
    return view


def unaligned(array):
    view = np.zeros(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    view[...] = array
    return view


@pytest.mark.parametrize("layout", [spread, np.asfortranarray, unaligned])
@pytest.mark.parametrize("function", [apply_came_part4, apply_came_part4_])
def test_arrays_of_any_layout(layout, function):
    inputs = make_inputs((13, 21), DTYPE_COMBINATIONS[5])
    want = simulate(**inputs)
    odd = {k: layout(v) if isinstance(v, np.ndarray) else v for k, v in inputs.items()}
    assert_same_bits(function(**odd), want)


@pytest.mark.parametrize("function", [apply_came_part4, apply_came_part4_])
def test_tensors_of_any_layout(function):
    inputs = make_inputs((13, 21))
    inputs["m"][:] = inputs["m"][0]
    x = tensors(inputs)
    # Interleaved with each other, but no byte in common.
    x["r_in"], x["sum_u_r"] = torch.stack([x["r_in"], x["sum_u_r"]], 1).unbind(1)
    x["param_in"], x["m"] = x["param_in"].T.contiguous().T, x["m"][0].expand(13, 21)
    assert_same_bits(arrays(function(**x)), simulate(**inputs))


@pytest.mark.parametrize("backend", ["cpu", "simulator", "emulator", "torch", "torch.ops"])
@pytest.mark.parametrize("function", [apply_came_part4, apply_came_part4_])
@pytest.mark.parametrize(
    ("negate_lazily", "dtypes"),
    [
        (lambda t: torch.complex(t, -t).conj().imag, (F32, F32, F32)),
        (lambda t: torch._neg_view(-t), (BF16, BF16, F32)),
    ],
    ids=["strided", "contiguous"],
)
def test_a_lazily_negated_tensor_counts_by_its_values(backend, function, negate_lazily, dtypes):
    inputs = make_inputs((5, 9), dtypes, sum_r=True)
    if backend == "torch.ops":
        call = getattr(torch.ops.basalt_npu, function.__name__)
    else:
        call = functools.partial(function, backend=backend)

    def results(negated):
        x = {name: torch.as_tensor(value) for name, value in tensors(inputs).items()}
        x |= {name: negate_lazily(x[name]) for name in negated}
        assert all(x[name].is_neg() for name in negated)
        returned = call(**x)
        outputs = returned if function is apply_came_part4 else [x[name] for name in WRITTEN]
        return arrays(output.resolve_neg() for output in outputs)

    for negated in [*([name] for name in inputs), list(inputs)]:
        assert_same_bits(results(negated), results([]))


def test_contiguous_operands_are_not_copied():
    inputs = make_inputs((512, 512))
    x = tensors(inputs)
    tracemalloc.start()
    apply_came_part4_(**inputs)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < inputs["m"].nbytes / 16
    with torch.profiler.profile(profile_memory=True) as profile:
        apply_came_part4_(**x)
    assert sum(max(event.cpu_memory_usage, 0) for event in profile.events()) == 0


def test_scalars_come_in_any_form():
    inputs = make_inputs((3, 5), sum_r=True, global_shape=True) | {"weight_decay": 0}
    forms = {
        "lr": np.array(inputs["lr"]),
        "beta3": np.float32(inputs["beta3"]),
        "sum_r": np.float32([[inputs["sum_r"]]]),
        "global_shape": np.int32(inputs["global_shape"]),
    }
    want = simulate(**inputs)
    assert_same_bits(apply_came_part4(**inputs | forms), want)
    forms = {name: torch.tensor(value) for name, value in forms.items()}
    assert_same_bits(arrays(apply_came_part4(**tensors(inputs) | forms)), want)


@pytest.mark.parametrize("backend", ["cpu", "simulator", "emulator", "torch"])
@pytest.mark.parametrize("shape", [(0, 5), (5, 0)])
@pytest.mark.parametrize("function", [apply_came_part4, apply_came_part4_])
def test_empty_tensors_give_the_factors_back(backend, shape, function):
    inputs = make_inputs(shape)
    want = [inputs[name].copy() for name in WRITTEN]
    assert_same_bits(arrays(function(**tensors(inputs), backend=backend)), want)
    assert_same_bits(function(**inputs, backend=backend), want)


def test_offsets_pass_32_bits():
    rows, cols = 2**16 + 1, 2**15
    if os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") < 12 << 30:
        pytest.skip("needs 4 GiB of memory to spare")
    edge = make_inputs((1, cols), (F16, F16, F32), sum_r=True) | {"global_shape": (rows, cols)}
    # Zeros that are only read cost no memory, and one such array can be both inputs.
    zeros = np.zeros((rows, cols), F16)
    zeros[-1] = edge["m"] = edge["param_in"]
    large = {name: np.repeat(edge[name], rows) for name in ("r_in", "sum_u_r")}
    param_out = apply_came_part4(**edge | large | {"param_in": zeros, "m": zeros})[0]
    assert_same_bits([param_out[-1:]], simulate(**edge)[:1], ["last row"])
    assert not param_out[0].any()


def test_the_gil_is_released():
    x = make_inputs((2048, 2048))
    arguments = [*x.values(), None, None, *(x[name] for name in WRITTEN), 1]
    started, ran = threading.Event(), threading.Event()
    other = threading.Thread(target=lambda: started.wait() and ran.set())
    other.start()
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # Now the other thread runs only if this one lets go of the GIL.
    try:
        started.set()
        assert any(_cpu.apply_came_part4(*arguments) or ran.is_set() for _ in range(500))
    finally:
        sys.setswitchinterval(interval)
        other.join()
