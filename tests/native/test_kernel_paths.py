"""Every path through the CPU kernels keeps the order of its sums."""

import math
import zlib

import pytest
import torch

from basalt_npu import CAME
from support.came_cases import Float64Came, relative_error
from support.host import INSTRUCTION_SETS, host

# The CRC-32 of weights and state after `train`, which is the same on every machine. A change to the
# arithmetic may change them on purpose; the comparisons below and with float64 say if it is right.
CHECKSUMS = {
    # A vector, and filters with a last group that is not full.
    (70001,): 0x5036ADD3,
    (9001, 3, 3): 0x477C3EB0,
    (101, 1, 1): 0xD6AAFF77,
    (29, 7, 7): 0xBBD74E9B,
    (77, 2, 5): 0xDD79BB58,
    # Narrow matrices.
    (768, 1): 0xB4881DE7,
    (70001, 2): 0xC04ECC9C,
    (3, 700, 3): 0xD4CE62A8,
    (333, 4): 0x2064E5D3,
    (203, 8): 0xD646C4A5,
    (9000, 9): 0x4D152CD1,
    (257, 31): 0xB2CAF3A0,
    # Blocks of rows.
    (768, 16): 0xC2219D98,
    (13, 20, 33): 0xBD4BEA6F,
    (530, 517): 0x981198EA,
    (130, 4100): 0xDE324BA2,
    (2, 768): 0x1AE71FD6,
    # Segments of columns.
    (4, 20001): 0x3FBCDE59,
    (2, 7, 9001): 0x1D9F64DB,
}
# Batches of matrices with a side above 8 that go one to a lane.
ONE_TO_A_LANE = [(41, 9, 9), (50, 11, 1), (100, 1, 31), (17, 16, 16), (18, 19, 21)]
# Matrices of one column or of at most three rows: alone, and in short and long batches.
THIN = [(70001, 1), (1, 70001), (3, 2, 16411), (13, 3, 2051), (300, 257, 1)]


def values(shape, seed):
    """The same numbers on every machine: a hash of the position, scaled to (-1, 1)."""
    x = (torch.arange(math.prod(shape)) + seed * 7919) * 48271 % 2147483647
    return ((x * x % 2147483647 % 65521 - 32760).float() / 32768).reshape(shape)


def train(shape, dtype=torch.float32, **options):
    """Return the weights and the state's tensors after three steps."""
    torch.manual_seed(0)
    param = values(shape, 0).to(dtype)
    optimizer = CAME([param], 1e-2, weight_decay=0.1, **options)
    for step in range(3):
        param.grad = values(shape, step + 1).to(dtype)
        optimizer.step()
    state = optimizer.state[param]
    return [param, *(state[key] for key in sorted(state) if key.startswith("exp_avg"))]


def checksum(tensors):
    return zlib.crc32(b"".join(each.view(torch.uint8).numpy().tobytes() for each in tensors))


@pytest.mark.parametrize("isa", INSTRUCTION_SETS)
@pytest.mark.parametrize("shape", CHECKSUMS, ids=str)
def test_float32_results_are_the_same_everywhere(shape, isa):
    with host(isa, threads=3):
        assert checksum(train(shape)) == CHECKSUMS[shape]


@pytest.mark.parametrize("shape", ONE_TO_A_LANE + THIN, ids=str)
def test_small_and_thin_matrices_follow_the_torch_engine(shape):
    for got, want in zip(train(shape), train(shape, backend="torch"), strict=True):
        torch.testing.assert_close(got, want, rtol=1e-5, atol=1e-5 * want.abs().max().item())


@pytest.mark.parametrize("momentum_dtype", [torch.bfloat16, torch.int8], ids=str)
@pytest.mark.parametrize("shape", [*CHECKSUMS, *ONE_TO_A_LANE, *THIN], ids=str)
def test_random_rounding_depends_on_neither_threads_nor_instruction_set(shape, momentum_dtype):
    checksums = set()
    for threads, isa in enumerate(INSTRUCTION_SETS, start=1):
        with host(isa, threads):
            options = {"stochastic_rounding": True, "momentum_dtype": momentum_dtype}
            checksums.add(checksum(train(shape, torch.bfloat16, **options)))
    assert len(checksums) == 1


@pytest.mark.parametrize("scale", [1e-25, 1e-12, 1.0, 1e15])
@pytest.mark.parametrize("shape", [(32 * 1030, 1), (1, 32 * 1030), (11, 3, 1030)], ids=str)
def test_thin_matrices_follow_float64_beside_idle_rows_and_columns(shape, scale):
    param = torch.zeros(shape)
    optimizer, reference = CAME([param], 1e-2), Float64Came(param, 1e-2)
    for step in range(3):
        param.grad = values(shape, step) * scale
        param.grad.view(-1, 1030)[:, ::3] = 0
        param.grad.view(-1, 1030)[1::3] = 0
        optimizer.step()
        reference.step(param.grad)
    assert relative_error(param, reference.param) < 1e-5


@pytest.mark.parametrize(
    "key", ["grad", "exp_avg_sq_row", "exp_avg_sq_col", "exp_avg_res_row", "exp_avg_res_col"]
)
@pytest.mark.parametrize("shape", [(33001, 1), (11, 3, 1030)], ids=str)
def test_a_thin_matrix_notices_what_is_not_finite(shape, key):
    param = values(shape, 0)
    param.grad = values(shape, 1)
    optimizer = CAME([param], 1e-2, nonfinite="raise")
    optimizer.step()
    {"grad": param.grad, **optimizer.state[param]}[key].view(-1)[-1] = math.inf
    before = param.clone()
    with pytest.raises(FloatingPointError):
        optimizer.step()
    assert torch.equal(param, before)


@pytest.mark.parametrize(
    "shape", [(601, 8), (203, 31), (3, 1500), (2, 2, 8200), (70, 9, 9), (50, 2, 50)], ids=str
)
def test_int8_codes_lie_within_one_step_of_float32_momentum(shape):
    states = []
    for momentum_dtype in (torch.int8, torch.float32):
        param = values(shape, 0)
        param.grad = values(shape, 1)
        param.grad[..., 0, :] = 0
        optimizer = CAME([param], 1e-2, momentum_dtype=momentum_dtype)
        optimizer.step()
        states.append(optimizer.state[param])
    runs = (state["exp_avg"].split(256, dim=-1) for state in states)
    for codes, exact, scale in zip(*runs, states[0]["exp_avg_scale"].split(1, -1), strict=True):
        torch.testing.assert_close(scale, exact.abs().amax(-1, True) / 127, rtol=1e-6, atol=0)
        assert ((codes * scale - exact).abs() <= scale).all()
