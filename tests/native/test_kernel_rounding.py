"""The CPU kernels' random rounding has no bias, and keeps float16 weights finite."""

import math

import pytest
import torch

from basalt_npu import CAME
from support.host import INSTRUCTION_SETS, host

# Swept by rows, narrow, thin, and in chunks.
SHAPES = [(1024, 256), (32768, 8), (64, 2, 2048), (1024, 16, 16)]


def large_entries(shape):
    """A mask with the same share of every row and column, and some of every run."""
    rows, cols = shape[-2:]
    period = min(rows, cols, 16)
    return (torch.arange(rows)[:, None] % period == torch.arange(cols) % period).expand(shape)


def moved(gradient, steps, **options):
    param = torch.zeros(gradient.shape)
    param.grad = gradient
    optimizer = CAME([param], 1e-3, **options)
    for _ in range(steps):
        optimizer.step()
    return param.double()


@pytest.mark.parametrize("ratio", [1e-3, -1e-4, 1e-5])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_int8_entries_far_below_their_runs_largest_move_as_far_as_in_float32(shape, ratio):
    large, steps = large_entries(shape), 200
    gradient = torch.where(large, 1.0, ratio)
    got, want = (moved(gradient, steps, momentum_dtype=t)[~large] for t in ("int8", "float32"))
    # Such an entry's code is rarely not zero, and then stays so for ten steps on average.
    deviation = math.sqrt(20 / (127 * abs(ratio) * steps * got.numel()))
    assert (got.mean() / want.mean()).item() == pytest.approx(1, abs=4 * deviation)


@pytest.mark.parametrize("beta1", [0.5, 0.9, 0.99])
@pytest.mark.parametrize("shape", [*SHAPES, (2**18,)], ids=str)
def test_bfloat16_momentum_is_float32s_on_average_at_every_step(shape, beta1):
    params = [torch.zeros(shape) for _ in range(2)]
    groups = [
        {"params": [param], "momentum_dtype": dtype}
        for param, dtype in zip(params, (torch.bfloat16, torch.float32), strict=True)
    ]
    optimizer = CAME(groups, 1e-3, betas=(beta1, 0.999, 0.9999))
    for step in range(20):
        # All entries are alike, so rounding to nearest would move the mean by up to 2^-8.
        params[0].grad = params[1].grad = torch.full(shape, float(step < 10))
        optimizer.step()
        got, want = (optimizer.state[param]["exp_avg"].double().mean().item() for param in params)
        assert got == pytest.approx(want, rel=2**-12)


@pytest.mark.parametrize("isa", INSTRUCTION_SETS)
@pytest.mark.parametrize("lr", [1.0, 1e6])
@pytest.mark.parametrize("shape", [(300,), (40, 50), (40, 3, 3), (2, 300), (300, 5)], ids=str)
def test_a_float16_weight_stops_at_the_largest_finite_value(shape, lr, isa):
    sign = (torch.arange(math.prod(shape)) % 2 * 2 - 1).reshape(shape).half()
    param = 65504 * sign
    param.grad = -sign
    with host(isa):
        CAME([param], lr, stochastic_rounding=True).step()
    assert torch.equal(param, 65504 * sign)
