import math

import pytest
import torch

from basalt_npu import CAME
from support.came_cases import assert_identical, random, seeded, train, weights

pytestmark = pytest.mark.long("compiled")  # Each dtype and option is traced anew.

# A matrix with ragged rows, a vector and filters, each of about 65,000 weights.
SHAPES = [(256, 259), (66_000,), (85, 85, 3, 3)]


def decay_once(start, keep, shape, dtype, backend):
    """Weights after one step that only multiplies them by `keep`."""
    param = torch.full(shape, start, dtype=dtype, requires_grad=True)
    train(
        seeded([param], 1.0, weight_decay=1 - keep, stochastic_rounding=True, backend=backend), 1, 0
    )
    return param.detach().double()


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize(
    ("dtype", "start", "gap"),
    [
        (torch.bfloat16, 1.0, 2.0**-8),
        (torch.bfloat16, -3.0, -(2.0**-6)),
        (torch.float16, 1.0, 2.0**-11),
        (torch.float16, -(2.0**-14), -(2.0**-24)),
        (torch.float16, 2.0**-24, 2.0**-24),
    ],
)
@pytest.mark.parametrize("share", [0, 1 / 64, 0.5, 0.75])
def test_rounds_to_a_neighbour_with_the_right_odds(backend, shape, dtype, start, gap, share):
    result = decay_once(start, 1 - share * gap / start, shape, dtype, backend)
    moved = result != start
    assert (result[moved] == start - gap).all()
    deviation = math.sqrt(share * (1 - share) / moved.numel())
    assert abs(moved.double().mean() - share) <= 4.5 * deviation


def test_rows_columns_steps_and_parameters_round_independently(backend):
    params = [torch.ones(256, 256, dtype=torch.bfloat16, requires_grad=True) for _ in range(2)]
    optimizer = seeded(params, 1.0, weight_decay=2.0**-9, stochastic_rounding=True, backend=backend)
    coins = []
    for _ in range(2):
        train(optimizer, 1, scale=0)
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
    optimizer = seeded([narrow, wide], 1e-6, stochastic_rounding=stochastic, backend=backend)
    for step in range(200):
        narrow.grad = (random((64, 64), step) + 0.5).bfloat16()
        wide.grad = narrow.grad.float()
        optimizer.step()
    share = (narrow.double().mean() - start) / (wide.double().mean() - start)
    assert share.item() == pytest.approx(1 if stochastic else 0, abs=0.02)


def test_weight_decay_below_half_a_step_takes_effect(backend):
    param = torch.ones(64, 64, dtype=torch.bfloat16, requires_grad=True)
    train(
        seeded([param], 1e-3, weight_decay=0.1, stochastic_rounding=True, backend=backend), 200, 0
    )
    assert param.double().mean().item() == pytest.approx(0.9999**200, abs=6e-4)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", [(16, 19), (300,)], ids=str)
@pytest.mark.parametrize("value", [math.inf, -math.inf, math.nan, 0.0])
def test_special_values_survive(backend, dtype, shape, value):
    want = torch.full(shape, value, dtype=torch.float64)
    got = decay_once(value, 0.999, shape, dtype, backend)
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


def test_the_stream_follows_torchs_seed(backend):
    def run(seed):
        torch.manual_seed(seed)
        (param,) = weights([(32, 32)], torch.bfloat16, 1.0)
        train(CAME([param], 1e-4, stochastic_rounding=True, backend=backend), 2)
        return param

    assert_identical(run(1), run(1))
    assert not torch.equal(run(1), run(2))


def test_without_it_torchs_generator_is_left_alone(backend):
    before = torch.get_rng_state()
    train(CAME(weights([(4, 4)], torch.bfloat16), 1e-3, backend=backend), 1)
    assert torch.equal(torch.get_rng_state(), before)
