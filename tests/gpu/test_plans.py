"""Launches, workspace and blocks, counted on tensors without memory. These need no Triton."""

import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

from basalt_npu.optim.engines.triton._cuts import Kind, cut_of, order_of
from basalt_npu.optim.engines.triton._launches import launches_of
from basalt_npu.optim.engines.triton._table import FIELDS, SUMS, room_of, sides_of
from shapes import gpt2_small, large_lora, llama_1b, lora, resnet18
from support.slots import slot_of

MOMENTA = (torch.float32, torch.bfloat16, torch.int8)
EVERY_KIND = [(9,), (64, 3, 3), (99, 8, 8), (9, 20), (64, 64), (600, 4100), (3, 5000), (9000, 2)]


def slots_of(shapes, **options):
    params = [torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in shapes]
    return [slot_of(param, **options) for param in params]


def launches(slots):
    return launches_of(slots, [cut_of(slot) for slot in slots])


def workspace(slots):
    """The bytes of the sums and of the lists of items."""
    lists = {id(launch.items): launch.items.nbytes for launch in launches(slots)}
    return sum(4 * room_of(slot, cut_of(slot)).floats for slot in slots) + sum(lists.values())


def test_a_model_of_one_dtype_takes_at_most_24_launches_with_any_momentum():
    slots = [slot for dtype in MOMENTA for slot in slots_of(EVERY_KIND, momentum_dtype=dtype)]
    assert len(launches(slots)) == len(launches(30 * slots)) == 20
    assert len(launches(slots_of(EVERY_KIND))) == 13


@pytest.mark.parametrize("model", [gpt2_small, llama_1b, lora, large_lora, resnet18])
def test_the_benchmarks_models_keep_within_their_workspace(model):
    slots = slots_of(model(), momentum_dtype=torch.int8)
    assert len(launches(slots)) <= 13
    assert workspace(slots) + 8 * len(FIELDS) * len(slots) < 2**26


SIDES = st.one_of(st.integers(1, 600), st.integers(1, 5000), st.integers(1, 10**6))


@settings(max_examples=200)
@given(SIDES, SIDES)
@example(256, 2049)
@example(512, 2049)
@example(256, 17)
@example(1, 9)
@example(1, 2049)
@example(27, 27)
def test_the_workspace_is_at_most_a_fiftieth_of_16_bit_weights(rows, cols):
    assume(rows * cols < 2**31)
    (slot,) = slots = slots_of([(max(1, 2**22 // (rows * cols)), rows, cols)])
    # A matrix that is no filter has at least one block, which takes 28 bytes.
    is_tiny = cut_of(slot).kind == Kind.MATRICES and rows * cols < 710
    limit = 28 * slot.layout.batch + 100 if is_tiny else slot.param.nbytes / 50
    assert workspace(slots) <= limit


@given(st.integers(1, 5), SIDES, SIDES)
def test_the_blocks_cover_a_tensor_once_and_none_is_empty(batch, rows, cols):
    assume(rows * cols < 2**31)
    slots = slots_of([(batch, rows, cols)])
    cut = cut_of(slots[0])
    for size, each, count in (
        (batch, cut.stack_size, cut.stacks),
        (rows, cut.block_rows, cut.row_blocks),
        (cols, cut.block_cols, cut.col_blocks),
    ):
        assert (count - 1) * each < size <= count * each
    assert cut.block_cols <= cut.width
    assert cut.col_blocks == 1 or cut.block_cols % 256 == 0, "a run of int8 codes is split"
    want = itertools.product([0], range(cut.stacks), range(cut.row_blocks * cut.col_blocks))
    assert launches(slots)[-1].items.tolist() == list(map(list, want))


@given(st.integers(1, 3), SIDES, SIDES, st.booleans())
@example(1, 256, 2064, False)
def test_sums_that_are_needed_at_one_time_do_not_overlap(batch, rows, cols, is_shard):
    whole = (batch, rows, 2 * cols) if is_shard else None
    slot = slot_of(torch.empty(batch, rows, cols, device="meta"), whole)
    cut = cut_of(slot)
    room, sides = room_of(slot, cut), sides_of(slot, cut)
    for summed in (False, True):  # Before and after the gradient's parts are added up.
        spans = [(0, 2), (room.offsets["norm_parts"], 2 * cut.blocks), (room.floats, 0)]
        for name in SUMS.keys() & room.offsets.keys():
            values, parts = sides[SUMS[name]]
            if name != "res_rows" or summed:
                spans.append(
                    (room.offsets[name], values * (1 if summed and "grad" in name else parts))
                )
        for (start, size), (following, _) in itertools.pairwise(sorted(spans)):
            assert start + size <= following


def test_long_blocks_start_first_and_few_blocks_are_shared():
    slots = slots_of([(20, 20), (4096, 2048), (300, 700)])
    (last,) = (each for each in launches(slots) if each.kernel == "matrix_parameter")
    assert last.items[:, 0].tolist() == 16 * [1] + [2, 0]
    assert last.shares == 8
    assert launches(100 * slots + slots_of([(10**6, 2048)]))[-1].shares == 1


@given(st.lists(st.integers(1, 4), min_size=1, max_size=5), st.data())
def test_an_order_says_where_each_element_lies(shape, data):
    axes = data.draw(st.permutations(range(len(shape))))
    places = torch.arange(math.prod(shape)).view([shape[axis] for axis in axes])
    places = places.permute(np.argsort(axes).tolist())
    order = order_of(tuple(shape), places.stride())
    assert (order == 0) == places.is_contiguous()
    if order:
        channels, positions = divmod(order, 2**32)
        want = torch.arange(places.numel()).view(-1, positions, channels).transpose(1, 2)
        assert places.flatten().tolist() == want.flatten().tolist()


def test_which_strides_the_kernels_follow():
    def order(tensor):
        return order_of(tuple(tensor.shape), tensor.stride())

    filters = torch.empty(4, 5, 2, 3, 3, device="meta")
    assert order(filters.contiguous(memory_format=torch.channels_last_3d)) == 5 << 32 | 18
    assert order(torch.empty(6, 7, device="meta").T) == 7 << 32 | 6
    assert order(filters[:, :, 0]) is None
    assert order(torch.empty(1, device="meta").expand(4, 4)) is None
    assert order(torch.empty(2**16, 2**15, device="meta").T) is None
