"""The table that tells the kernels about each slot, and the workspace that it points into."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from basalt_npu.optim._slot import Slot
from basalt_npu.optim.engines._step_arrays import COLUMNS, StepArrays
from basalt_npu.optim.engines.triton._cuts import Cut, Kind, order_of, shares_matrices

# The sums of a matrix, which have the names of ``Layout.sums``. Each block leaves its part of a
# sum, and a later launch adds the parts up. With each stands the side that it has a value for.
ROWS, COLS, MATRIX = range(3)
GRADIENT_SUMS = {"grad_rows": ROWS, "grad_cols": COLS, "grad_mean": MATRIX}
RESIDUAL_SUMS = {"res_rows": ROWS, "res_cols": COLS, "res_total": MATRIX, "res_row_total": MATRIX}
SUMS = GRADIENT_SUMS | RESIDUAL_SUMS
# One program takes this many values of a sum, or of the factors.
CHUNK = 256

# A slot's row has an int64 for each of these. A kernel reaches the field of another side, or of
# another sum, by adding its number to the first one's place.
FIELDS = (
    # The addresses of its tensors, and what ``order_of`` says of them.
    *("param", "param_order", "grad_order", "exp_avg", "exp_avg_scale", "exp_avg_sq"),
    *("exp_avg_sq_row", "exp_avg_sq_col"),
    *("exp_avg_res_row", "exp_avg_res_col"),
    # The addresses of its entries in the ``StepArrays``.
    *("gradient", "numbers", "steps", "skips"),
    # Its sizes and settings.
    *("rows", "cols", "global_size", "factored", "rounds_randomly", "skips_nonfinite", "noise_key"),
    # Its ``Cut``.
    *("width", "block_rows", "block_cols", "stack_size", "blocks"),
    *("owns_rows", "owns_cols"),
    # For each side: the values of a sum, the parts of each value, and the terms of a mean.
    *("all_rows", "all_cols", "batch"),
    *("col_blocks", "row_blocks", "matrix_blocks"),
    *("global_cols", "global_rows"),
    # The addresses of the sums and of their parts, or 0 for those that it does not keep.
    *SUMS,
    *(f"{name}_parts" for name in SUMS),
    *("norm", "norm_parts"),
    # What the kernel ``decide`` writes at each step. The last four are float32.
    *("is_stepping", "key", "clip", "rate", "keep", "least_momentum"),
)
_PLACES = {name: place for place, name in enumerate(FIELDS)}


class Room(NamedTuple):
    """Where one slot's sums lie, in floats from the start of its share of the workspace."""

    offsets: dict[str, int]
    floats: int


def sides_of(slot: Slot, cut: Cut) -> list[tuple[int, int]]:
    """For each side, how many values a sum has, and how many parts each value has."""
    batch, rows, cols = slot.layout.batch, slot.layout.rows, slot.layout.cols
    parts = (cut.col_blocks, cut.row_blocks, cut.row_blocks * cut.col_blocks)
    return list(zip((batch * rows, batch * cols, batch), parts, strict=True))


def kept_sums(cut: Cut) -> list[str]:
    """The sums that pass from one launch to another."""
    if cut.kind != Kind.MATRICES or not cut.blocks:
        return []
    unkept = {ROWS} if cut.owns_rows else set()
    unkept |= {COLS} if cut.owns_cols else set()
    names = [name for name, side in SUMS.items() if side not in unkept]
    return [name for name in names if name != "grad_mean" or len(unkept) < 2]


def room_of(slot: Slot, cut: Cut) -> Room:
    """Parts lie one after the other, and are added up into the first or into a shard's sums."""
    offsets = {"norm": 0, "norm_parts": 2}
    end = 2 + 2 * cut.blocks  # The norm's parts are float64.
    sides, is_shared = sides_of(slot, cut), shares_matrices(slot)
    for name in kept_sums(cut):
        values, parts = sides[SUMS[name]]
        if is_shared and parts == 1:
            continue
        if name == "res_rows":
            # Of the gradient's parts, only the first is still needed when the residual's come.
            start = offsets["grad_rows"] + values
        else:
            start, end = end, end + values * (parts + (name == "grad_rows"))
        offsets[name] = offsets[f"{name}_parts"] = start
    return Room(offsets, end + end % 2)


def table_of(
    slots: Sequence[Slot],
    cuts: Sequence[Cut],
    rooms: Sequence[Room],
    workspace: int,
    arrays: StepArrays,
) -> npt.NDArray[np.int64]:
    """The table, for a workspace at this address."""
    table = np.zeros((len(slots), len(FIELDS)), np.int64)
    for row, slot, cut, room in zip(table, slots, cuts, rooms, strict=True):
        fields = _fields_of(slot, cut) | _addresses_of_sums(slot, room, workspace)
        row[[_PLACES[name] for name in fields]] = list(fields.values())
        workspace += 4 * room.floats
    each, groups = np.arange(len(slots)), np.array([slot.group for slot in slots])
    table[:, _PLACES["gradient"]] = arrays.gradients.data_ptr() + 8 * each
    table[:, _PLACES["steps"]] = arrays.steps.data_ptr() + 8 * each
    table[:, _PLACES["skips"]] = arrays.skips.data_ptr() + 8 * each
    table[:, _PLACES["numbers"]] = arrays.numbers.data_ptr() + 4 * len(COLUMNS) * groups
    return table


def _fields_of(slot: Slot, cut: Cut) -> dict[str, Any]:
    layout, param, state = slot.layout, slot.param, slot.state
    (all_rows, col_blocks), (all_cols, row_blocks), (batch, matrix_blocks) = sides_of(slot, cut)
    return {
        "param": param.data_ptr(),
        "param_order": order_of(layout.shape, param.stride()),
        "grad_order": order_of(layout.shape, tuple(slot.grad.strides)),
        **{entry.key: state[entry.key].data_ptr() for entry in layout.state},
        "rows": layout.rows,
        "cols": layout.cols,
        "factored": layout.factored,
        **dict(zip(("global_rows", "global_cols", "global_size"), slot.whole_sizes, strict=True)),
        "rounds_randomly": slot.settings.stochastic_rounding,
        "skips_nonfinite": slot.settings.skips_nonfinite,
        "noise_key": slot.noise_key,
        **{name: getattr(cut, name) for name in ("width", "block_rows", "block_cols", "blocks")},
        **{name: getattr(cut, name) for name in ("stack_size", "owns_rows", "owns_cols")},
        "all_rows": all_rows,
        "all_cols": all_cols,
        "batch": batch,
        "col_blocks": col_blocks,
        "row_blocks": row_blocks,
        "matrix_blocks": matrix_blocks,
    }


def _addresses_of_sums(slot: Slot, room: Room, start: int) -> dict[str, int]:
    addresses = {name: start + 4 * offset for name, offset in room.offsets.items()}
    for name, sums in slot.shard.sums.items() if slot.shard else ():
        addresses[name] = sums.data_ptr()
        addresses.setdefault(f"{name}_parts", sums.data_ptr())  # A single part is the sum.
    return addresses
