import came_pytorch
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from basalt_npu import CAME, _cpu
from support.came_cases import (
    DTYPES,
    Float64Came,
    assert_identical,
    give_gradients,
    parameters,
    random,
    relative_error,
    snapshot,
    train,
    weights,
)
from support.engines import SLOW
from support.host import INSTRUCTION_SETS, host
from support.triton_interpreter import is_interpreted

# Every kind of kernel: vectors, filters of each width, single matrices, short and long batches,
# and the two widths that have loops of their own.
SHAPES = [
    (), (1,), (1237,), (1, 1), (1, 40), (40, 1), (16, 24), (131, 261), (3, 4100), (9, 20, 33),
    (21, 5, 3, 3), (32, 16, 1, 1), (4, 3, 7, 7), (19, 2, 4), (3, 3, 3, 2, 2), (17, 8, 8),
    (203, 8), (203, 16),
]  # fmt: skip
# Each kind twice: of a size that one thread takes whole, and past the 2^20 elements from which
# threads share it (kSharedElements).
LARGE = [
    (530, 517), (1030, 1021), (40_000, 9), (120_000, 9), (9, 40_000), (9, 120_000),
    (3, 300, 301), (3, 600, 601), (70, 65, 67), (250, 65, 67), (300_001,), (1_100_001,),
    (199, 151, 3, 3), (397, 301, 3, 3),
]  # fmt: skip


@pytest.mark.parametrize(
    "options",
    [{}, {"weight_decay": 0.1, "betas": (0.5, 0.9, 0.99), "eps": (1e-3, 1.0), "clip_threshold": 5}],
    ids=["defaults", "others"],
)
def test_is_a_drop_in_for_came_pytorch(backend, options):
    ours = CAME(weights(SHAPES), 1e-3, **options, backend=backend)
    peer = came_pytorch.CAME(weights(SHAPES), 1e-3, **options)
    for steps in (range(1), range(1, 10), range(10, 100)):
        pairs = zip(parameters(train(ours, steps)), parameters(train(peer, steps)), strict=True)
        for got, want in pairs:
            assert relative_error(got, want) < 1e-5, (got.shape, steps)
    for mine, theirs in zip(parameters(ours), parameters(peer), strict=True):
        got, want = ours.state[mine], peer.state[theirs]
        assert got.keys() == want.keys() - {"RMS"}
        assert got["step"] == want["step"]
        for key in got.keys() - {"step"}:
            assert got[key].shape == want[key].shape
            assert relative_error(got[key], want[key]) < 1e-5, key


def test_large_tensors_follow_float64(backend):
    optimizer = CAME(weights(LARGE), 1e-3, backend=backend)
    references = [Float64Came(param, 1e-3) for param in parameters(optimizer)]
    for step in range(3):
        for param, reference in zip(parameters(train(optimizer, [step])), references, strict=True):
            reference.step(param.grad)
            assert relative_error(param, reference.param) < 1e-6, param.shape


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_16_bit_weights_are_the_float32_result_rounded_once(backend, dtype):
    if backend == "triton" and not is_interpreted(backend):
        pytest.skip("a GPU's thread takes 16 bytes, so the order of its sums follows the dtype")
    narrow = CAME(
        weights(SHAPES, dtype, 1.0),
        1e-2,
        weight_decay=0.1,
        stochastic_rounding=False,
        backend=backend,
    )
    wide = CAME(weights(SHAPES), 1e-2, weight_decay=0.1, backend=backend)
    pairs = list(zip(parameters(narrow), parameters(wide), strict=True))
    for step in range(3):
        give_gradients(narrow, step)
        for a, b in pairs:
            b.data, b.grad = a.detach().float(), a.grad.float()
        narrow.step()
        wide.step()
        for a, b in pairs:
            assert_identical((a, narrow.state[a]), (b.to(dtype), wide.state[b]))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"stochastic_rounding": True, "momentum_dtype": torch.bfloat16},
        {"momentum_dtype": "int8"},
    ],
    ids=str,
)
def test_threads_and_instruction_sets_change_no_bit(dtype, options):
    def run(isa, threads, flush):
        optimizer = CAME(weights(SHAPES + LARGE, dtype, 0.1), 1e-3, weight_decay=0.1, **options)
        give_gradients(optimizer, 0)
        for vector in parameters(optimizer)[-4:-2]:
            vector.grad[::2] = 1e-21  # Subnormal squares.
        with host(isa, threads, flush):
            optimizer.step()
            optimizer.step()
        return snapshot(optimizer)

    want = run("baseline", 1, False)
    for threads in (2, 3, 7):
        assert_identical(run(INSTRUCTION_SETS[0], threads, threads == 3), want)


@given(st.lists(st.integers(1, 12), max_size=4), st.sampled_from(["last_two", "matrix"]))
def test_any_shape_follows_float64(backend, shape, factoring):
    (param,) = weights([shape])
    optimizer = CAME([param], 1e-3, factoring=factoring, backend=backend)
    view = (shape[0], -1) if factoring == "matrix" and len(shape) > 2 else shape
    reference = Float64Came(param.view(view), 1e-3)
    for step in range(3):
        train(optimizer, [step])
        reference.step(param.grad.view(view))
    assert relative_error(param.view(view), reference.param) < 1e-5


@pytest.mark.parametrize(
    ("shape", "options", "low", "high"),
    [
        ((32, 16, 1, 1), {}, 20, 20),
        ((32, 16, 1, 1), {"factoring": "matrix"}, 4, 4.8),
        ((512, 512), {}, 4, 4.04),
        ((512, 512), {"momentum_dtype": torch.bfloat16}, 2, 2.04),
    ],
)
def test_bytes_of_state_for_each_weight(backend, shape, options, low, high):
    (param,) = weights([shape], torch.bfloat16)
    state = train(CAME([param], 1e-3, **options, backend=backend), 1).state[param]
    assert (
        low <= sum(t.nbytes for t in state.values() if torch.is_tensor(t)) / param.numel() <= high
    )


def test_bfloat16_momentum_stays_near_float32_momentum(backend):
    shapes = [(40, 50), (300,), (30, 3, 3)]
    narrow = train(CAME(weights(shapes), 1e-3, momentum_dtype=torch.bfloat16, backend=backend), 50)
    wide = train(CAME(weights(shapes), 1e-3, backend=backend), 50)
    for got, want in zip(parameters(narrow), parameters(wide), strict=True):
        assert 0 < relative_error(got, want) < 2**-7


def test_maximize_climbs(backend):
    up = train(CAME(weights(SHAPES), 1e-3, maximize=True, backend=backend), 3)
    down = train(CAME(weights(SHAPES), 1e-3, backend=backend), 3, scale=-1.0)
    assert_identical(snapshot(up), snapshot(down))


def test_all_tensors_and_steps_share_one_native_program(monkeypatch):
    calls, native = [], _cpu.Step
    monkeypatch.setattr(_cpu, "Step", lambda slots, n: calls.append(len(slots)) or native(slots, n))
    groups = [{"params": weights(SHAPES, dtype), "lr": 1e-3} for dtype in DTYPES]
    train(CAME(groups), 2)
    assert calls == [3 * len(SHAPES)]


def test_momentum_without_gradients_reaches_zero(backend):
    params = weights([(9, 9), (9,), (2, 3, 3)])
    optimizer = train(CAME(params, 1e-3, betas=(0.6, 0.999, 0.9999), backend=backend), 1)
    train(optimizer, 200, scale=0.0)
    assert not any(optimizer.state[param]["exp_avg"].any() for param in params)


@pytest.mark.long(*SLOW)
def test_bfloat16_factors_do_not_stall(backend):
    (param,) = weights([(8, 8)], torch.bfloat16)
    optimizer, reference = CAME([param], 1e-4, backend=backend), Float64Came(param, 1e-4)
    for grad in random((5000, 8, 8), 0, torch.bfloat16):
        param.grad = grad
        optimizer.step()
        reference.step(grad)
    for key, want in reference.means.items():
        assert relative_error(optimizer.state[param][key], want.squeeze()) < 1e-4, key


@pytest.mark.skipif(not hasattr(torch.Tensor, "grad_dtype"), reason="torch has no grad_dtype")
def test_like_tensors_may_have_gradients_of_different_dtypes(backend):
    params = weights(3 * [(16, 24)] + 3 * [(40,)])
    optimizer = CAME(params, 1e-3, backend=backend)
    references = [Float64Came(param, 1e-3) for param in params]
    for step in range(2):
        for index, (param, reference) in enumerate(zip(params, references, strict=True)):
            param.grad_dtype = None
            param.grad = random(param.shape, 10 * step + index, DTYPES[::-1][index % 3])
            reference.step(param.grad)
        optimizer.step()
    for param, reference in zip(params, references, strict=True):
        assert relative_error(param, reference.param) < 1e-6
