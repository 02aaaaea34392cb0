import math

import pytest
import torch

from basalt_npu import CAME
from basalt_npu.optim.engines.eager import pieces
from support.came_cases import assert_identical, random, train, weights

# A matrix with ragged rows, a vector and filters, each of about 65,000 weights.
SHAPES = [(256, 259), (66_000,), (85, 85, 3, 3)]


def decay_once(start, keep, shape, dtype, backend):
    """Weights after one step that only multiplies them by `keep`."""
    param = torch.full(shape, start, dtype=dtype, requires_grad=True)
    train(
        CAME([param], 1.0, weight_decay=1 - keep, stochastic_rounding=True, backend=backend), 1, 0
    )
    return param.detach().double()


GAPS = [
    (torch.bfloat16, 1.0, 2.0**-8),
    (torch.bfloat16, -3.0, -(2.0**-6)),
    (torch.float16, 1.0, 2.0**-11),
    (torch.float16, -(2.0**-14), -(2.0**-24)),
    (torch.float16, 2.0**-24, 2.0**-24),
]


@pytest.mark.parametrize(
    ("shape", "dtype", "start", "gap", "share"),
    [  # Every pair of a shape, a gap and a share.
        (SHAPES[(i + j) % len(SHAPES)], *gap, share)
        for i, gap in enumerate(GAPS)
        for j, share in enumerate([0, 1 / 64, 0.5, 0.75])
    ],
    ids=str,
)
def test_rounds_to_a_neighbour_with_the_right_odds(backend, shape, dtype, start, gap, share):
    result = decay_once(start, 1 - share * gap / start, shape, dtype, backend)
    moved = result != start
    assert (result[moved] == start - gap).all()
    deviation = math.sqrt(share * (1 - share) / moved.numel())
    assert abs(moved.double().mean() - share) <= 4.5 * deviation


def test_rows_columns_steps_and_parameters_round_independently(backend):
    params = [torch.ones(256, 256, dtype=torch.bfloat16, requires_grad=True) for _ in range(2)]
    # The gradients move no weight, but tell the two tensors apart.
    optimizer = CAME(params, 2.0**-40, weight_decay=2.0**31, backend=backend)
    coins = []
    for _ in range(2):
        train(optimizer, 1)
        coins += [(param == 1).double() * 2 - 1 for param in params]
        for param in params:
            param.data.fill_(1)
    for other in (*coins[1:], coins[0].roll(1, 0), coins[0].roll(1, 1), coins[0].roll(8, 1)):
        assert abs((coins[0] * other).mean()) < 4.5 / 256
    for axis in (0, 1):
        assert 0.5 < coins[0].sum(axis).var() / 256 < 2
    # Independent signs have a largest singular value near 2 * sqrt(256).
    assert torch.linalg.matrix_norm(coins[0], 2) < 36


@pytest.mark.parametrize("stochastic", [False, True])
def test_small_steps_add_up_only_with_stochastic_rounding(backend, stochastic):
    narrow = torch.full((64, 64), 0.02, dtype=torch.bfloat16, requires_grad=True)
    wide, start = narrow.detach().float().requires_grad_(), narrow[0, 0].item()
    optimizer = CAME([narrow, wide], 1e-6, stochastic_rounding=stochastic, backend=backend)
    for step in range(200):
        narrow.grad = (random((64, 64), step) + 0.5).bfloat16()
        wide.grad = narrow.grad.float()
        optimizer.step()
    share = (narrow.double().mean() - start) / (wide.double().mean() - start)
    assert share.item() == pytest.approx(1 if stochastic else 0, abs=0.02)


def test_weight_decay_below_half_a_step_takes_effect(backend):
    param = torch.ones(64, 64, dtype=torch.bfloat16, requires_grad=True)
    train(CAME([param], 1e-3, weight_decay=0.1, stochastic_rounding=True, backend=backend), 200, 0)
    assert param.double().mean().item() == pytest.approx(0.9999**200, abs=6e-4)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", [(16, 19), (300,)], ids=str)
@pytest.mark.parametrize("value", [math.inf, -math.inf, math.nan, 0.0])
def test_special_values_survive(backend, dtype, shape, value):
    want = torch.full(shape, value, dtype=torch.float64)
    got = decay_once(value, 0.999, shape, dtype, backend)
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


def test_the_noise_owes_nothing_to_torchs_generator_or_to_other_tensors(backend):
    def run(seed, others):
        torch.manual_seed(seed)
        before = torch.get_rng_state()
        *_, param = params = weights([*others, (64, 64)], torch.bfloat16, 1.0)
        optimizer = CAME(params, 1e-3, momentum_dtype="int8", backend=backend)
        for step in range(2):
            for each in params:
                each.grad = random(each.shape, step, torch.bfloat16)
            optimizer.step()
        assert torch.equal(torch.get_rng_state(), before)
        return param, optimizer.state[param]

    assert_identical(run(1, []), run(2, [(64, 64), (9,)]))


@pytest.mark.parametrize("shape", [(16, 19), (300,), (40, 3, 3)], ids=str)
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("lr", [1.0, 1e4])
def test_a_finite_float16_weight_stays_finite(backend, shape, sign, lr):
    param = torch.full(shape, sign * 65504.0, dtype=torch.float16)
    param.grad = torch.full_like(param, -sign)
    CAME([param], lr, bias_correction=True, backend=backend).step()
    assert (param == sign * 65504).all()


def rounded_up_or_down(shape, backend):
    """Which weights, and which entries of the momentum, were rounded up."""
    param = torch.ones(shape, dtype=torch.bfloat16)
    options = {"weight_decay": 2.0**31, "betas": (1 - 2.0**-7, 0.999, 0.9999), "backend": backend}
    optimizer = CAME([param], 2.0**-40, momentum_dtype="bfloat16", **options)
    state = train(optimizer, 1, scale=0).state[param]
    param.fill_(1)
    state["exp_avg"].fill_(1.25)  # It decays by 1.25 of its steps, so a quarter go down by two.
    optimizer.step()
    return (param == 1).double(), (state["exp_avg"] == 1.25 - 2.0**-7).double()


def correlation(first, second):
    return torch.corrcoef(torch.stack([first.flatten(), second.flatten()]))[0, 1].abs()


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_weights_and_momentum_round_independently(backend, shape):
    weights_kept, momentum_kept = rounded_up_or_down(shape, backend)
    assert momentum_kept.mean().item() == pytest.approx(0.75, abs=0.01)
    assert correlation(weights_kept, momentum_kept) < 4.5 / 256


@pytest.mark.parametrize("shape", [(1024, 256), (2**18,), (4, 256, 256)], ids=str)
def test_all_parts_of_a_tensor_round_independently(backend, shape, monkeypatch):
    monkeypatch.setattr(pieces, "MOST_FLOATS", 1000)
    for kept in rounded_up_or_down(shape, backend):
        # Noise that starts anew anywhere shows as an autocorrelation of a half or more.
        centred = (kept - kept.mean()).flatten() / kept.std()
        by_shift = torch.fft.irfft(torch.fft.rfft(centred).abs().square()) / len(centred)
        assert by_shift[1:].abs().max() < 0.25
