"""The kernels, on a GPU if there is one and otherwise in Triton's interpreter."""

import copy
import dataclasses
import math
from unittest import mock

import numpy as np
import pytest
import torch

from basalt_npu import CAME
from basalt_npu._verify import trials
from basalt_npu.optim import engines
from basalt_npu.optim._options import Numbers
from basalt_npu.optim._phases import Phase
from basalt_npu.optim._sharding.exchange import _PARTIAL_ALONG, Role
from basalt_npu.optim.engines._protocol import Gradients
from basalt_npu.optim.engines.triton import TRIALS, UNCHECKED, _launches
from basalt_npu.optim.engines.triton._cuts import FILTER_TILES, MATRIX_TILES, Kind, cut_of
from basalt_npu.optim.engines.triton._self_check import SHAPES
from basalt_sim.conformance.verdicts import judge
from support.came_cases import (
    Float64Came,
    assert_identical,
    random,
    relative_error,
    snapshot,
    train,
    weights,
)
from support.slots import slot_of, take_step
from support.triton_interpreter import watching

LONG = pytest.mark.long
NUMBERS = Numbers(1e-2, weight_decay=0.1)


def assert_passes(trial, device):
    got, want = trial.run(UNCHECKED, device), trial.run(engines.load("torch"), trials.HOST)
    verdict = judge(got, want, trial.error_bounds(want))
    assert verdict.passed, verdict.detail


@pytest.mark.parametrize("trial", TRIALS, ids=lambda trial: trial.name)
def test_each_kind_format_and_option_agrees_with_the_torch_engine(device, trial):
    count = 2 if trial.edit_gradient else 1
    assert_passes(dataclasses.replace(trial, shapes=trial.shapes[:count]), device)


@LONG
@pytest.mark.parametrize("trial", [*trials.TRIALS, *TRIALS], ids=lambda trial: trial.name)
def test_every_trial_agrees_with_the_torch_engine(device, trial):
    assert_passes(trial, device)


def test_the_self_check_reaches_every_tile_and_every_way_to_cut():
    filters, matrices = (
        [cut_of(slot_of(torch.empty(shape, device="meta"))) for shape in SHAPES[kind]]
        for kind in (Kind.FILTERS, Kind.MATRICES)
    )
    for cuts, tiles in ((filters, FILTER_TILES), (matrices, MATRIX_TILES)):
        assert {cut.width for cut in cuts} == {width for _, width in tiles}
    assert len({(cut.owns_rows, cut.owns_cols) for cut in matrices}) == 4
    assert max(cut.row_blocks for cut in matrices) > 1


def watched_step(slots, grads, program):
    """Step in the interpreter, where any access outside these tensors fails."""
    tensors = {f"workspace {index}": each for index, each in enumerate(program.memory)}
    for index, (slot, grad) in enumerate(zip(slots, grads, strict=True)):
        named = {"param": slot.param, "grad": grad, **slot.state}
        tensors |= {f"{key} {index}": each for key, each in named.items()}
    program.memory[0].fill_(math.nan)
    with watching(tensors) as counts:
        take_step(program, grads, NUMBERS)
    return counts


@pytest.mark.parametrize(
    "shapes",
    [
        [(), (2100,), (130, 3, 3), (5, 1, 1), (3, 16, 9), (2, 40, 17), (2, 259, 9), (2, 3, 2100)],
        pytest.param([(4200, 3), (2, 1100, 50), (2, 3, 4300), (515, 2051)], marks=LONG),
    ],
    ids=["small", "many blocks"],
)
def test_follows_float64_and_stays_within_its_tensors(interpreter, shapes):
    slots = [slot_of(random(shape, 0, scale=0.01)) for shape in shapes]
    references = [Float64Came(slot.param, 1e-2, weight_decay=0.1) for slot in slots]
    program = UNCHECKED.bind(slots, [0] * len(slots))
    for step in (1, 2):
        grads = [random(shape, step) for shape in shapes]
        assert watched_step(slots, grads, program)["launches"] == 13 - 4 * (len(shapes[0]) > 1)
        for slot, grad, reference in zip(slots, grads, references, strict=True):
            reference.step(grad)
            assert relative_error(slot.param, reference.param) < 1e-6, slot.layout.shape


@pytest.mark.parametrize(
    ("shape", "dtype", "momentum", "sweeps"),
    [
        ((256, 1024), torch.float32, torch.float32, 28),
        ((256, 2304), torch.float32, torch.float32, 32),
        pytest.param((256, 2048), torch.bfloat16, torch.int8, 11, marks=LONG),
        pytest.param((256, 3072), torch.bfloat16, torch.int8, 13, marks=LONG),
    ],
    ids=str,
)
def test_bytes_for_each_weight(interpreter, shape, dtype, momentum, sweeps):
    slot, grad = (
        slot_of(torch.zeros(shape, dtype=dtype), momentum_dtype=momentum),
        random(shape, 1, dtype),
    )
    reference = Float64Came(slot.param, NUMBERS.lr)
    counts = watched_step([slot], [grad], UNCHECKED.bind([slot], [0]))
    reference.step(grad)
    assert relative_error(slot.param, reference.param) < (1e-6 if dtype == torch.float32 else 0.02)
    full_size = sum(counts.pop(f"{key} 0") for key in ("param", "grad", "exp_avg"))
    assert full_size == sweeps * math.prod(shape)
    assert sum(counts.values()) < 0.5 * math.prod(shape)  # Factors, scales, sums and the table.


def test_the_watch_notices_an_overrun(interpreter):
    slot = slot_of(torch.zeros(40))
    with pytest.raises(Exception, match="past grad 0"):
        watched_step([slot], [torch.ones(40)[:39]], UNCHECKED.bind([slot], [0]))


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, pytest.param(torch.float32, marks=LONG)], ids=str
)
def test_addresses_orders_and_neighbours_change_no_bit(device, dtype):
    def run(place, shapes):
        params = [place(random(shape, 0, dtype)).requires_grad_() for shape in shapes]
        optimizer = CAME(params, 1e-2, momentum_dtype="int8", factoring="auto", backend="triton")
        for param in params:
            param.grad = place(random(param.shape, 1, dtype))
        optimizer.step()
        return snapshot(optimizer)

    def oddly(tensor):
        moved = tensor.movedim(min(1, tensor.ndim - 1), -1)
        memory = tensor.new_empty(tensor.numel() + 1)[1:]
        return memory.view(moved.shape).copy_(moved).movedim(-1, min(1, tensor.ndim - 1))

    shapes = [(24, 208), (16, 32, 3, 3), (48,), (2, 2, 16, 16)]
    assert_identical(run(oddly, [*shapes, (5,)][::-1])[:0:-1], run(torch.clone, shapes))


@pytest.mark.parametrize("other", ["triton", "torch"])
@pytest.mark.parametrize(
    ("shape", "axis", "border"),
    [
        ((21, 40), 0, 13),
        ((2, 5, 9), 2, 4),
        ((3, 1), 1, 1),  # The second shard is empty.
        pytest.param((1, 30), 0, 1, marks=LONG),
        pytest.param((1100, 40), 0, 1030, marks=LONG),
        pytest.param((5, 4300), 1, 2100, marks=LONG),
        pytest.param((5, 2100), 0, 2, marks=LONG),
    ],
    ids=str,
)
def test_two_shards_step_like_their_whole_even_on_two_engines(device, shape, axis, border, other):
    """A rank whose self-check has failed sends the torch engine's sums."""

    def halves(tensor):
        return [each.contiguous() for each in tensor.tensor_split([border], axis)]

    role = Role.COLS if axis == len(shape) - 1 else Role.ROWS
    whole, grad = slot_of(random(shape, 0, scale=0.01)), random(shape, 1)
    slots = [slot_of(each.clone(), whole=shape) for each in halves(whole.param)]
    second = UNCHECKED if other == "triton" else engines.load(other)
    programs = [UNCHECKED.bind(slots[:1], [0]), second.bind(slots[1:], [0])]
    for program, half in zip(programs, halves(grad), strict=True):
        program.load(Gradients.of([half]), [NUMBERS])
    for phase in Phase:
        for program in programs:
            program.run(phase, phase)
        for name, roles in _PARTIAL_ALONG.get(phase, {}).items():
            one, two = (slot.shard.sums[name] for slot in slots)
            if role in roles:
                two.copy_(one.add_(two))

    take_step(engines.load("torch").bind([whole], [0]), [grad], NUMBERS)
    assert relative_error(torch.cat([slot.param for slot in slots], axis), whole.param) < 1e-6
    shared = "row" if role == Role.COLS else "col"
    for slot, program in zip(slots, programs, strict=True):
        assert program.counts(wait=True).steps.tolist() == [1]
        for key in (f"exp_avg_sq_{shared}", f"exp_avg_res_{shared}"):
            assert relative_error(slot.state[key], whole.state[key]) < 1e-6


def test_int8_momentum_is_unbiased_far_below_its_runs_largest(device):
    """Without a gradient, one step takes codes of 1 to these values, and rounds them."""
    for value in (0.3, 1 / 64):
        slot = slot_of(torch.zeros(32, 2048), momentum_dtype=torch.int8)
        slot.state["exp_avg"].fill_(1)
        slot.state["exp_avg_scale"].fill_(value / 127)
        grad = torch.zeros(32, 2048)
        grad[:, ::256] = 1  # These get the largest momentum of their runs.
        exact = slot_of(torch.zeros(32, 2048))
        exact.state["exp_avg"].fill_(value / 127)
        take_step(UNCHECKED.bind([slot], [0]), [grad], NUMBERS)
        take_step(engines.load("torch").bind([exact], [0]), [grad], NUMBERS)
        scales = slot.state["exp_avg_scale"].repeat_interleave(256, 1)
        want, got = (exact.state["exp_avg"] / scales)[grad == 0], slot.state["exp_avg"][grad == 0]
        assert want.max() < 1
        assert abs(got.sum() - want.sum()) < 4.5 * want.sum().sqrt()


def test_a_count_past_float32s_integers_goes_on(device):
    slots = [slot_of(torch.ones(300, dtype=torch.bfloat16)) for _ in range(2)]
    program = UNCHECKED.bind(slots, [2**40, 2**40 + 1])
    take_step(program, [random(300, 0, torch.bfloat16)] * 2, NUMBERS._replace(bias_correction=True))
    assert program.counts(wait=True).steps.tolist() == [2**40 + 1, 2**40 + 2]
    assert not torch.equal(slots[0].param, slots[1].param), "each count has noise of its own"


def untouched_zeros(shape, dtype, device):
    """Zeros that take memory only where they are written."""
    return (
        torch.from_numpy(np.zeros(math.prod(shape) * dtype.itemsize, np.uint8))
        .view(dtype)
        .view(shape)
    )


@LONG
@pytest.mark.parametrize(
    ("shape", "tail"),
    [((2**32 + 40,), 40), ((2**24 + 2, 16, 16), 2), ((2**20 + 256, 2048), 256)],
    ids=str,
)
def test_the_last_block_past_2_to_the_31_elements(interpreter, shape, tail):
    """The other blocks are not run. Their gradient is zero, and so are the sums that they leave."""
    listed = _launches._Planner.sweep

    def last_block(*arguments, **options):
        return [
            each._replace(items=each.items[-1:].copy()) for each in listed(*arguments, **options)
        ]

    param, grad = (untouched_zeros(shape, torch.float16, "cpu") for _ in range(2))
    grad[-tail:] = random((tail, *shape[1:]), 0)
    slot = slot_of(param, zeros=untouched_zeros, stochastic_rounding=False)
    with mock.patch.object(_launches._Planner, "sweep", last_block):
        program = UNCHECKED.bind([slot], [0])
    program.memory[0].zero_()
    reference = Float64Came(param[-tail:], 1e-2, clip_threshold=math.inf)
    take_step(program, [grad], Numbers(1e-2, clip_threshold=math.inf))
    reference.step(grad[-tail:])
    assert relative_error(param[-tail:], reference.param) < 1e-3


def test_a_lack_of_memory_for_the_table_changes_nothing(device):
    optimizer = train(CAME(weights([(5,), (6,)]), 1e-2, backend="triton"), 1)
    optimizer.add_param_group({"params": weights([(7,)])})
    before = snapshot(optimizer)
    with (
        mock.patch.object(torch, "from_numpy", side_effect=torch.OutOfMemoryError),
        pytest.raises(torch.OutOfMemoryError),
    ):
        train(optimizer, 1)
    assert_identical(snapshot(optimizer), before)


def test_a_copy_of_an_optimizer_has_a_table_of_its_own(device):
    param = torch.zeros(5, requires_grad=True)
    optimizer, param.grad = CAME([param], 1e-2, backend="triton"), torch.ones(5)
    optimizer.step()
    twin, before = copy.deepcopy(optimizer), snapshot(optimizer)
    twin.param_groups[0]["params"][0].grad = torch.ones(5)
    twin.step()
    assert_identical(snapshot(optimizer), before)
    optimizer.step()
    assert_identical(snapshot(optimizer), snapshot(twin))
