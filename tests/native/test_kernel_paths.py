"""Every path through the CPU kernels keeps the order of its sums, and follows float64."""

import math
import zlib

import pytest
import torch

from basalt_npu import CAME
from support.came_cases import Float64Came, relative_error
from support.host import INSTRUCTION_SETS, host

# The CRC-32 of weights and state after `train`, which is the same on every machine. A change to the
# arithmetic may change them on purpose; the comparisons with float64 say whether it is right.
CHECKSUMS = {
    # A vector.
    (70001,): 0x5036ADD3,
    # Lines.
    (101, 1, 1): 0xA56EB6FF,
    (3001, 1, 7): 0x10C50040,
    (100, 1, 31): 0x023AC6F6,
    (50, 11, 1): 0x83C46FFA,
    (37, 128, 1): 0x21C4E6C7,
    # One to a lane, with a last group that is not full.
    (9001, 3, 3): 0x690F034D,
    (29, 7, 7): 0xE953C0D3,
    (77, 2, 5): 0x01051DB6,
    (21, 57, 7): 0x1C15AC7C,
    # Small matrices.
    (203, 8): 0xC5E65FE3,
    (41, 9, 9): 0x6A1ED1BD,
    (17, 16, 16): 0x3B43322C,
    (18, 19, 21): 0x64F189D9,
    (301, 2, 31): 0x317AF7C4,
    (13, 20, 33): 0x3A47F8C8,
    (3, 8, 511): 0x5998D0C6,
    # Thin matrices: alone, and in short and long batches.
    (768, 1): 0x1E1EB686,
    (70001, 1): 0xBA70B157,
    (1, 70001): 0xF9F6F493,
    (2, 768): 0xF7C8B330,
    (3, 2, 16411): 0x54AACDEF,
    (13, 3, 2051): 0x66B7979E,
    (300, 257, 1): 0x44AC0701,
    # Narrow matrices.
    (70001, 2): 0xC04ECC9C,
    (3, 700, 3): 0x1478E61F,
    (333, 4): 0x698158A5,
    (603, 8): 0xC12E0077,
    (9000, 9): 0xE7BDAF72,
    (257, 31): 0x04559AF9,
    # Blocks of rows.
    (768, 16): 0xC2219D98,
    (13, 130, 33): 0x8331242F,
    (530, 517): 0x981198EA,
    (130, 4100): 0xDE324BA2,
    # Segments of columns.
    (4, 20001): 0x3FBCDE59,
    (2, 7, 9001): 0x1D9F64DB,
}
# Lines, filters, small matrices with and without a constant width, and thin matrices.
BATCHES = [(41, 1, 17), (41, 17, 1), (41, 3, 3), (41, 4, 5), (41, 5, 13), (9, 6, 50)]
BATCHES += [(33001, 1), (1, 33001), (11, 3, 1030)]
FACTORS = ["exp_avg_sq_row", "exp_avg_sq_col", "exp_avg_res_row", "exp_avg_res_col"]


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


def assert_follows_float64(param, optimizer, reference):
    assert relative_error(param, reference.param) < 1e-5
    for key, want in reference.means.items():
        got = optimizer.state[param][key]
        assert relative_error(got.flatten(), want.flatten()) < 1e-5, key


def run_beside_float64(gradients, **options):
    param = torch.zeros(gradients[0].shape)
    optimizer, reference = CAME([param], 1e-2, **options), Float64Came(param, 1e-2, **options)
    for param.grad in gradients:
        optimizer.step()
        reference.step(param.grad)
    return param, optimizer, reference


@pytest.mark.parametrize("shape", CHECKSUMS, ids=str)
def test_every_path_follows_float64(shape):
    assert_follows_float64(*run_beside_float64([values(shape, step) for step in range(3)]))


@pytest.mark.parametrize("other", [1, 2, 3, 4, 9])
def test_every_short_side_follows_float64(other):
    for side in [*range(1, 42), 95, 96, 128, 129, 512, 513]:
        for shape in ((19, other, side), (19, side, other)):
            assert_follows_float64(*run_beside_float64([values(shape, 1), values(shape, 2) ** 3]))


@pytest.mark.parametrize("shape", BATCHES, ids=str)
def test_factors_that_no_steps_could_have_made_are_taken_as_they_are(shape):
    param, optimizer, reference = run_beside_float64([values(shape, 1)])
    for key, factor in zip(FACTORS, (3, 50, 7, 0.1), strict=True):
        optimizer.state[param][key] *= factor
        reference.means[key] *= factor
    optimizer.step()
    reference.step(param.grad)
    assert_follows_float64(param, optimizer, reference)


@pytest.mark.parametrize("momentum_dtype", [torch.bfloat16, torch.int8], ids=str)
@pytest.mark.parametrize("shape", CHECKSUMS, ids=str)
def test_random_rounding_depends_on_neither_threads_nor_instruction_set(shape, momentum_dtype):
    checksums = set()
    for threads, isa in enumerate(INSTRUCTION_SETS, start=1):
        with host(isa, threads):
            options = {"stochastic_rounding": True, "momentum_dtype": momentum_dtype}
            checksums.add(checksum(train(shape, torch.bfloat16, **options)))
    assert len(checksums) == 1


@pytest.mark.parametrize("idle", [0, 1e-25])
@pytest.mark.parametrize("scale", [1e-25, 1e-12, 1.0, 1e6, 1e15])
@pytest.mark.parametrize("shape", BATCHES, ids=str)
def test_results_follow_float64_beside_idle_rows_and_columns(shape, scale, idle):
    gradients = [values(shape, step) * scale for step in range(3)]
    for gradient in gradients:
        gradient[..., 1::3] = gradient[..., 1::3, :] = idle
    param, _, reference = run_beside_float64(gradients)
    assert relative_error(param, reference.param) < 1e-5


@pytest.mark.parametrize("axis", [-1, -2])
@pytest.mark.parametrize("shape", BATCHES, ids=str)
def test_a_sum_of_squares_that_overflows_is_noticed(shape, axis):
    param = values(shape, 0)
    param.grad = values(shape, 1)
    # Two such squares overflow, and one does not.
    size = 1.5e19 if shape[axis] > 1 else 2e19
    param.grad.view(-1, *shape[-2:])[-1].movedim(axis, 0)[-2:, -1] = size
    with pytest.raises(FloatingPointError):
        CAME([param], 1e-2, nonfinite="raise").step()
    assert torch.equal(param, values(shape, 0))


@pytest.mark.parametrize("key", ["grad", *FACTORS])
@pytest.mark.parametrize("shape", BATCHES, ids=str)
def test_what_is_not_finite_is_noticed(shape, key):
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
    "shape",
    [(601, 8), (203, 31), (3, 1500), (2, 2, 8200), (70, 9, 9), (50, 2, 50), (300, 1, 17)],
    ids=str,
)
def test_int8_codes_lie_within_one_step_of_float32_momentum(shape):
    states = []
    for momentum_dtype in (torch.int8, torch.float32):
        param = values(shape, 0)
        param.grad = values(shape, 1)
        param.grad.view(-1, shape[-1])[::5] = 0
        optimizer = CAME([param], 1e-2, momentum_dtype=momentum_dtype)
        optimizer.step()
        states.append(optimizer.state[param])
    runs = (state["exp_avg"].split(256, dim=-1) for state in states)
    for codes, exact, scale in zip(*runs, states[0]["exp_avg_scale"].split(1, -1), strict=True):
        torch.testing.assert_close(scale, exact.abs().amax(-1, True) / 127, rtol=1e-6, atol=0)
        assert ((codes * scale - exact).abs() <= scale).all()
