"""bfloat16 and int8 momentum, and the factoring with the smallest state."""

import math
import warnings

import pytest
import torch

from basalt_npu import CAME
from shapes import resnet18
from support.came_cases import (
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

# One run of scales a row, several with a ragged last one, a batch, and the narrowest rows.
INT8_SHAPES = [(64, 64), (9, 700), (3, 40, 50), (600, 8)]


def bytes_a_weight(optimizer):
    tensors = [
        t for state in optimizer.state.values() for t in state.values() if torch.is_tensor(t)
    ]
    return sum(t.nbytes for t in tensors) / sum(param.numel() for param in parameters(optimizer))


def decoded(state):
    scales = state["exp_avg_scale"].double().repeat_interleave(256, -1)
    return state["exp_avg"] * scales[..., : state["exp_avg"].shape[-1]], scales


@pytest.mark.parametrize("shape", INT8_SHAPES, ids=str)
def test_int8_codes_are_the_momentum_rounded_to_a_neighbour_without_bias(backend, shape):
    narrow = train(CAME(weights([shape]), 1e-3, momentum_dtype="int8", backend=backend), 1)
    (want,) = (s["exp_avg"] for s in train(CAME(weights([shape]), 1e-3), 1).state.values())
    (state,) = narrow.state.values()
    got, scales = decoded(state)
    largest = torch.stack([run.abs().amax(-1) for run in want.split(256, -1)], -1)
    torch.testing.assert_close(state["exp_avg_scale"] * 127, largest)
    errors = (got - want) / scales[..., : shape[-1]]
    assert errors.abs().max() < 1.001
    assert abs((errors * want.sign()).mean()) < 4.5 * 0.41 / math.sqrt(errors.numel())


def test_a_large_matrix_takes_about_a_byte_a_weight(backend):
    optimizer = CAME(weights([(1024, 1024)]), 1e-3, momentum_dtype=torch.int8, backend=backend)
    assert bytes_a_weight(train(optimizer, 1)) <= 1.06
    assert optimizer.param_groups[0]["momentum_dtype"] is torch.int8


def test_vectors_and_small_or_narrow_tensors_keep_float32():
    shapes = [(5000,), (16, 24), (2000, 3)]
    narrow = train(CAME(weights(shapes), 1e-3, momentum_dtype="int8"), 2)
    assert_identical(snapshot(narrow), snapshot(train(CAME(weights(shapes), 1e-3), 2)))


# Unbiased rounding leaves noise, which grows with the root of how long the momentum remembers.
@pytest.mark.parametrize(
    ("dtype", "beta1", "bound"),
    [
        pytest.param("bfloat16", 0.9, 0.01, marks=pytest.mark.long(*SLOW)),
        pytest.param("bfloat16", 0.99, 0.02, marks=pytest.mark.long(*SLOW)),
        pytest.param("int8", 0.9, 0.03, marks=pytest.mark.long(*SLOW)),
        ("int8", 0.99, 0.07),
    ],
)
def test_narrow_momentum_does_not_stall(backend, dtype, beta1, bound):
    noises = (0, 0.01, 0.3, 3, 1000)
    shapes = len(noises) * [(16, 256)] + ([(300,)] if dtype == "bfloat16" else [])
    options = {"lr": 1e-3, "betas": (beta1, 0.999, 0.9999)}
    narrow = CAME(weights(shapes), **options, momentum_dtype=dtype, backend=backend)
    wide = CAME(weights(shapes), **options)
    pairs = list(zip(parameters(narrow), parameters(wide), strict=True))
    steady = [random(shape, 0) for shape in shapes]
    torch.manual_seed(1)
    for _ in range(1000):
        for (a, b), mean, noise in zip(pairs, steady, (*noises, 0), strict=False):
            a.grad = b.grad = mean + noise * torch.randn(a.shape) if noise else mean
        narrow.step()
        wide.step()
    errors = [relative_error(a, b) for a, b in pairs]
    assert max(errors) < bound, errors


@pytest.mark.parametrize("ratio", [1 / 100, 1 / 500, 1 / 5000])
def test_int8_entries_far_below_their_runs_largest_move_as_far_as_in_float32(backend, ratio):
    large = torch.arange(256)[:, None] == torch.arange(256)

    def moved(**options):
        param = torch.zeros(256, 256)
        param.grad = torch.where(large, 1.0, ratio)
        optimizer = CAME([param], 1e-3, **options)
        for _ in range(40):
            optimizer.step()
        return param[~large].mean().item()

    assert moved(momentum_dtype="int8", backend=backend) / moved() == pytest.approx(1, abs=0.05)


def test_int8_momentum_stays_finite_beside_zero_rows_and_carries_nan(backend):
    quiet, poisoned = params = weights(2 * [(20, 300)])
    optimizer = CAME(params, 1e-3, momentum_dtype="int8", nonfinite="propagate", backend=backend)
    give_gradients(optimizer, 0, scale=1e10)
    quiet.grad[3:] = quiet.grad[:, 256:] = 0
    poisoned.grad[0, 0] = math.nan
    optimizer.step()
    assert quiet.isfinite().all()
    assert not quiet[quiet.grad == 0].any()
    assert poisoned.isnan().all()
    assert decoded(optimizer.state[poisoned])[0].isnan().all()


def test_momentum_may_move_to_and_from_int8(backend):
    changing, wide = (train(CAME(weights(INT8_SHAPES), 1e-3, backend=backend), 2) for _ in range(2))
    for step, dtype in enumerate([torch.int8, torch.float32], start=2):
        changing.param_groups[0]["momentum_dtype"] = dtype
        CAME(weights(INT8_SHAPES), 1e-3).load_state_dict(changing.state_dict())
        for state in train(changing, [step]).state.values():
            assert state["exp_avg"].dtype == dtype
            assert ("exp_avg_scale" in state) == (dtype == torch.int8)
    for got, want in zip(parameters(changing), parameters(train(wide, [2, 3])), strict=True):
        assert relative_error(got, want) < 0.01


@pytest.mark.parametrize(
    ("shape", "same_as"), [((8, 6, 3, 3), "matrix"), ((3, 20, 30), "last_two")], ids=str
)
def test_auto_factors_a_convolution_as_a_matrix_and_experts_each_alone(backend, shape, same_as):
    auto, named = (
        train(CAME(weights([shape]), 1e-3, factoring=factoring, backend=backend), 2)
        for factoring in ("auto", same_as)
    )
    assert_identical(snapshot(auto), snapshot(named))


@pytest.mark.parametrize(("dtype", "most"), [("float32", 4.1), ("int8", 1.15)])
def test_resnet18s_state(dtype, most):
    optimizer = CAME(weights(resnet18()), 1e-3, factoring="auto", momentum_dtype=dtype)
    assert bytes_a_weight(train(optimizer, 1)) <= most


def test_a_state_larger_than_adamws_is_warned_of_once():
    with pytest.warns(UserWarning, match=r"20\.0 MiB, more than AdamW's 8\.0 MiB.*auto") as caught:
        optimizer = CAME(weights([(1024, 1024, 1, 1)]), 1e-3)
    assert len(caught) == 1
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        optimizer.add_param_group({"params": weights([(64, 64, 1, 1)])})
        CAME(weights([(64, 64, 1, 1)]), 1e-3, factoring="auto")
        CAME(weights([(64, 64)], torch.bfloat16), 1e-3)  # Larger, but "auto" would not help.
        CAME(weights([(512, 512), (16, 16, 3, 3)]), 1e-3)  # "auto" would help, but it is smaller.
