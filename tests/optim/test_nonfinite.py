import copy
import math
import warnings

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from basalt_npu import CAME
from basalt_npu.optim._layout import FACTORS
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
from support.host import host

SCALES = st.integers(-20, 15).map(lambda exponent: 10.0**exponent)
SHAPES = st.sampled_from(
    [(16, 24), (3, 9, 10), (9, 3, 3), (11, 1, 1), (5, 2, 7), (270, 130), (33,)]
)
KINDS = [(16, 24), (40,), (5, 4, 3, 3)]


@st.composite
def sparse_gradients(draw):
    """A few steps' gradients, each with a scale and with zero rows and columns of its own."""
    shape, gradients = draw(SHAPES), []
    for _ in range(draw(st.integers(1, 4))):
        seed = draw(st.integers(0, 2**20))
        grad = random(shape, seed, scale=draw(SCALES))
        for axis in range(len(shape)):
            zero = random(shape[axis], seed + axis + 1) < draw(st.sampled_from([-9, 0, 1.2]))
            grad.movedim(axis, 0)[zero] = 0
        gradients.append(grad)
    return gradients


def assert_follows_float64(gradients, backend, flush):
    (param,) = weights([gradients[0].shape])
    optimizer = CAME([param], 1e-3, nonfinite="raise", backend=backend)
    reference = Float64Came(param, 1e-3)
    for grad in gradients:
        param.grad = grad
        with host(threads=1, flush=flush):
            optimizer.step()
        reference.step(grad)
    assert all(torch.isfinite(torch.as_tensor(t)).all() for t in optimizer.state[param].values())
    assert not param[torch.stack(gradients).eq(0).all(0)].any()
    if reference.param.any():
        assert relative_error(param, reference.param) < 1e-5


@settings(max_examples=300)
@given(sparse_gradients(), st.booleans())
def test_finite_gradients_of_any_scale_and_pattern_follow_float64(backend, gradients, flush):
    assert_follows_float64(gradients, backend, flush)


@pytest.mark.parametrize(
    ("large", "small", "shape", "row", "flush"),
    [  # Every pair of the two sizes, and of each with the other three.
        (
            large,
            small,
            [(16, 24), (9, 4, 4)][(i + j) % 2],
            -((i + j // 2) % 2),
            (i // 2 + j) % 2 > 0,
        )
        for i, large in enumerate([1e5, 1e8, 1e15])
        for j, small in enumerate([0, 1e-20, 1e-15, 1e-8])
    ],
    ids=str,
)
def test_a_tiny_gradient_in_an_idle_column(backend, flush, large, small, shape, row):
    grad = random(shape, 0, scale=large)
    grad[..., 3:, :] = grad[..., -1] = 0
    grad[..., row, -1] = small
    assert_follows_float64([grad, grad], backend, flush)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_lora_pair_warms_up_from_zero(backend, dtype):
    a, b = random((4, 32), 0, dtype, 0.1).requires_grad_(), *weights([(32, 4)], dtype)
    optimizer = CAME([a, b], 1e-3, backend=backend)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(step / 5, 1))
    target, losses = random((32, 32), 1, scale=0.1), []
    for _ in range(20):
        optimizer.zero_grad()
        losses.append((b.float() @ a.float() - target).square().mean())
        losses[-1].backward()
        optimizer.step()
        schedule.step()
    assert losses[-1] < 0.95 * losses[0]


@pytest.mark.filterwarnings("ignore:CAME. skipped")
@pytest.mark.parametrize("poison", [math.nan, math.inf, -math.inf, 1e30])
@pytest.mark.parametrize("victim", range(len(KINDS)))
@pytest.mark.parametrize(("mode", "steps"), [("raise", 0), ("skip", 2)])
def test_a_non_finite_gradient_leaves_its_parameter_alone(backend, mode, poison, victim, steps):
    def start(**options):
        named = zip("abc", weights(KINDS, scale=1.0), strict=True)
        return train(CAME(named, 1e-3, weight_decay=0.1, backend=backend, **options), steps)

    optimizer, want = start(nonfinite=mode), snapshot(train(start(), [9]))
    want[victim] = snapshot(optimizer)[victim]
    give_gradients(optimizer, 9)
    parameters(optimizer)[victim].grad.view(-1)[-1] = poison
    if mode == "raise":
        with pytest.raises(FloatingPointError, match=f"parameter '{'abc'[victim]}'"):
            optimizer.step()
    else:
        optimizer.step()
    assert_identical(snapshot(optimizer), want)
    assert optimizer.nonfinite_count == 1


@pytest.mark.filterwarnings("ignore:CAME. skipped")
def test_a_column_whose_sum_alone_overflows_is_noticed(backend):
    params = weights([(16, 24), (2, 8, 8)])
    for param in params:
        param.grad = torch.zeros_like(param)
        param.grad[..., 0] = 1e19
    optimizer = CAME(params, 1e-3, nonfinite="skip", backend=backend)
    optimizer.step()
    assert optimizer.nonfinite_count == 2


def test_by_default_a_bad_gradient_is_skipped_with_ever_rarer_warnings(backend):
    good, bad = weights([(4, 4), (4, 4)])
    optimizer = CAME([("good", good), ("bad", bad)], 1e-3, backend=backend)
    good.grad, bad.grad = torch.ones(4, 4), torch.full((4, 4), math.nan)
    warned_at = []
    for step in range(1, 10):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            optimizer.step()
            assert optimizer.nonfinite_count == step
        assert all("'bad'" in str(w.message) and "'good'" not in str(w.message) for w in caught)
        warned_at += len(caught) * [step]
    assert warned_at == [1, 2, 4, 8]
    assert not bad.any()
    assert optimizer.state[good]["step"] == 9


def test_nan_reaches_the_weights_if_it_is_let_in(backend):
    optimizer = CAME(weights(KINDS), 1e-3, nonfinite="propagate", backend=backend)
    give_gradients(optimizer, 0)
    for param in parameters(optimizer):
        param.grad.view(-1)[0] = math.nan
    optimizer.step()
    assert all(param.isnan().all() for param in parameters(optimizer))
    assert optimizer.nonfinite_count == 0


@pytest.mark.parametrize("shape", [(2, 2), (20, 20), (3, 2, 2)], ids=str)
@pytest.mark.parametrize("clip_threshold", [math.inf, 1e30])
@pytest.mark.filterwarnings("ignore:CAME. skipped")
def test_an_unclipped_update_that_would_overflow_is_skipped(backend, shape, clip_threshold):
    (param,) = weights([shape])
    param.grad = torch.zeros(shape)
    param.grad[..., 0, 0], param.grad[..., 1, 1] = 1e10, 1e-10
    optimizer = CAME(
        [param], 1e-3, clip_threshold=clip_threshold, nonfinite="skip", backend=backend
    )
    optimizer.step()
    assert (optimizer.nonfinite_count, bool(param.any())) == (1, False)


@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize(
    ("victim", "key"), [(1, "exp_avg_sq"), *((at, key) for at in (0, 2) for key in FACTORS)]
)
def test_a_loaded_factor_that_is_not_finite_is_noticed(backend, victim, key, poison):
    optimizer = train(CAME(weights(KINDS), 1e-3, nonfinite="raise", backend=backend), 1)
    saved, before = optimizer.state_dict(), snapshot(optimizer)[victim][0]
    saved["state"][victim][key].view(-1)[-1] = poison
    optimizer.load_state_dict(saved)
    with pytest.raises(FloatingPointError, match=f"parameter {victim} "):
        train(optimizer, 1)
    assert_identical(parameters(optimizer)[victim], before)


@pytest.mark.parametrize(("key", "poison"), [("exp_avg", math.nan), ("exp_avg_res_row", -1.0)])
def test_damage_that_no_step_would_notice_is_refused_in_a_new_state(key, poison):
    optimizer = train(CAME(weights(KINDS), 1e-3, nonfinite="skip"), 1)
    saved = copy.deepcopy(optimizer.state_dict())
    saved["state"][0][key].view(-1)[0] = poison
    with pytest.raises(ValueError, match=f"{key} of parameter 0"):
        optimizer.load_state_dict(saved)
    optimizer.state[parameters(optimizer)[0]] = saved["state"][0]
    with pytest.raises(ValueError, match=f"{key} of parameter 0"):
        optimizer.step()


def test_many_bad_gradients_cost_no_more_each_and_give_a_short_message():
    class CountedList(list):
        reads = 0

        def __getitem__(self, index):
            self.reads += 1
            return super().__getitem__(index)

        def __iter__(self):
            self.reads += len(self)
            return super().__iter__()

    optimizer = train(CAME(weights(2000 * [(2,)]), 1e-3, nonfinite="raise"), 1)
    give_gradients(optimizer, 1, scale=math.nan)
    params = optimizer.param_groups[0]["params"] = CountedList(parameters(optimizer))
    with pytest.raises(FloatingPointError, match=r"parameter 0 .* and 1997 more") as raised:
        optimizer.step()
    assert len(str(raised.value)) < 400
    assert params.reads < 3 * len(params)
    assert optimizer.nonfinite_count == 2000
