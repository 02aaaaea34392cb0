"""Stacks of small matrices, such as a convolution's filters. A tile holds several of them whole.

They share only the norm. So one sweep finds that, and a second takes the whole step in registers.
The arithmetic is that of the three phases for matrices.
"""

from typing import NamedTuple

import triton.language as tl

from basalt_npu.optim.engines.triton import _cuts
from basalt_npu.optim.engines.triton.kernels.decorators import apart, inlined, kernel
from basalt_npu.optim.engines.triton.kernels.formats import (
    MOMENTUM_NOISE,
    WEIGHT_NOISE,
    noise,
    quantized,
    rounded_randomly,
    rounded_weights,
    widened,
)
from basalt_npu.optim.engines.triton.kernels.formula import (
    Average,
    advance,
    blend,
    instability,
    root_of_mean,
    second_moment,
)
from basalt_npu.optim.engines.triton.kernels.table import (
    decided,
    field,
    floats,
    gradient_address,
    item,
    number,
    store_part_of_norm,
)
from basalt_npu.optim.engines.triton.kernels.tiles import offsets

TILES, TILE_COUNT = tl.constexpr(_cuts.FILTER_TILES), tl.constexpr(len(_cuts.FILTER_TILES))


class Factors(NamedTuple):
    """Something for each row of each filter in a tile, and something for each column."""

    row: tl.tensor
    col: tl.tensor


class Filters(NamedTuple):
    """A tile of the shape (filters, rows, columns), padded to a square of a power of two."""

    first: tl.tensor
    rows: tl.tensor
    cols: tl.tensor
    exists: tl.tensor
    has_factor: Factors


@kernel
def filter_norm(table: tl.tensor, items: tl.tensor, GRAD: tl.constexpr) -> None:
    row, stack, _ = item(table, items)
    if gradient_address(row) != 0:
        for i in tl.static_range(TILE_COUNT):
            if field(row, "width") == TILES[i][1]:
                _norm(row, stack, GRAD, TILES[i][0], TILES[i][1])


@kernel
def filter_step(
    table: tl.tensor,
    items: tl.tensor,
    PARAM: tl.constexpr,
    GRAD: tl.constexpr,
    MOMENTUM: tl.constexpr,
) -> None:
    row, stack, _ = item(table, items)
    if field(row, "is_stepping") != 0:
        for i in tl.static_range(TILE_COUNT):
            if field(row, "width") == TILES[i][1]:
                _step(row, stack, PARAM, GRAD, MOMENTUM, TILES[i][0], TILES[i][1])


@inlined
def _range_of(row: tl.tensor, stack: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    size = field(row, "stack_size")
    return stack * size, tl.minimum(field(row, "batch") - stack * size, size).to(tl.int32)


@inlined
def _tile(
    row: tl.tensor, first: tl.tensor, count: tl.tensor, COUNT: tl.constexpr, WIDTH: tl.constexpr
) -> Filters:
    rows, cols = field(row, "rows").to(tl.int32), field(row, "cols").to(tl.int32)
    has_filter, i = (tl.arange(0, COUNT) < count)[:, None], tl.arange(0, WIDTH)
    has_row, has_col = has_filter & (i < rows)[None, :], has_filter & (i < cols)[None, :]
    exists = has_row[:, :, None] & has_col[:, None, :]
    return Filters(first, rows, cols, exists, Factors(has_row, has_col))


@inlined
def _offsets(tile: Filters, order: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Where each element lies in a full-size tensor, as an int64 to which an int32 is added."""
    each, i = tl.arange(0, tile.exists.shape[0]), tl.arange(0, tile.exists.shape[1])
    size, zero = tile.rows * tile.cols, tl.full([], 0, tl.int64)
    first, starts = offsets(tile.first * size, each * size, order)
    within = offsets(zero, i * tile.cols, order)[1][:, None] + offsets(zero, i, order)[1][None, :]
    return first, starts[:, None, None] + within[None, :, :]


@inlined
def _elements(
    tile: Filters, address: tl.tensor, order: tl.tensor, FORMAT: tl.constexpr
) -> tl.tensor:
    first, steps = _offsets(tile, order)
    pointers = address.to(tl.pointer_type(FORMAT)) + first + steps
    if steps.shape[2] > 1:  # As in tiles.py, this only spreads threads along the last axes first.
        pointers = tl.max_contiguous(pointers, [1, 2, 4])
    return pointers


@inlined
def _along(tile: Filters, array: tl.tensor, length: tl.tensor) -> tl.tensor:
    """The pointers into an array that has so many values for each filter."""
    each, i = tl.arange(0, tile.exists.shape[0]), tl.arange(0, tile.exists.shape[1])
    return array + tile.first * length + (each[:, None] * length + i[None, :])


@inlined
def _factors(row: tl.tensor, tile: Filters, NAME: tl.constexpr) -> tuple[Factors, Factors]:
    """The pointers to a pair of factors, and their values. ``NAME`` is that of the rows'."""
    by_row = _along(tile, floats(row, NAME), tile.rows)
    by_col = _along(tile, floats(row + 1, NAME), tile.cols)
    has = tile.has_factor
    return Factors(by_row, by_col), Factors(
        tl.load(by_row, has.row, 1.0), tl.load(by_col, has.col, 1.0)
    )


@inlined
def _gradient(row: tl.tensor, tile: Filters, GRAD: tl.constexpr) -> tl.tensor:
    pointers = _elements(tile, gradient_address(row), field(row, "grad_order"), GRAD)
    return tl.load(pointers, tile.exists, 0)


@inlined
def _blended(of_rows: Average, of_cols: Average, old: Factors, x: tl.tensor) -> Factors:
    squares = x * x
    return Factors(
        blend(of_rows, old.row, tl.sum(squares, 2)), blend(of_cols, old.col, tl.sum(squares, 1))
    )


@inlined
def _divided(x: tl.tensor, factors: Factors, gain: tl.tensor, tile: Filters) -> tl.tensor:
    """gain * x / sqrt(row * col / mean(row)), and zero in the padding."""
    mean = tl.sum(tl.where(tile.has_factor.row, factors.row, 0.0), 1) / tile.rows
    by_col = (root_of_mean(mean) * gain)[:, None] * tl.rsqrt(factors.col)
    return tl.where(tile.exists, x * tl.rsqrt(factors.row)[:, :, None] * by_col[:, None, :], 0.0)


@apart
def _norm(
    row: tl.tensor, stack: tl.tensor, GRAD: tl.constexpr, COUNT: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    first, count = _range_of(row, stack)
    plain = tl.zeros([COUNT, WIDTH, WIDTH], tl.float32)
    scaled, damage = tl.zeros_like(plain), tl.zeros([COUNT, WIDTH], tl.float32)
    for start in range(0, count, COUNT):
        tile = _tile(row, first + start, count - start, COUNT, WIDTH)
        stored = _gradient(row, tile, GRAD)
        _, old = _factors(row, tile, "exp_avg_sq_row")
        _, unsteady = _factors(row, tile, "exp_avg_res_row")

        g = widened(stored)
        moments = _blended(second_moment(row, tile.cols), second_moment(row, tile.rows), old, g)
        update = _divided(g, moments, 1.0, tile)
        plain += update * update
        update *= 2.0**-64  # This sum stands in where the other overflows.
        scaled += update * update
        # Products with zero turn state that is not finite into NaN, so that the step sees it.
        damage += moments.row * 0.0 + moments.col * 0.0 + unsteady.row * 0.0 + unsteady.col * 0.0
    squares, unscaled = tl.sum(plain), tl.sum(scaled).to(tl.float64) * 2.0**64 * 2.0**64
    squares = tl.where(squares < float("inf"), squares.to(tl.float64), unscaled)
    store_part_of_norm(row, stack, squares + tl.sum(damage))


@apart
def _step(
    row: tl.tensor,
    stack: tl.tensor,
    PARAM: tl.constexpr,
    GRAD: tl.constexpr,
    MOMENTUM: tl.constexpr,
    COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    first, count = _range_of(row, stack)
    for start in range(0, count, COUNT):
        _step_tile(
            row, _tile(row, first + start, count - start, COUNT, WIDTH), PARAM, GRAD, MOMENTUM
        )


@inlined
def _step_tile(
    row: tl.tensor, tile: Filters, PARAM: tl.constexpr, GRAD: tl.constexpr, MOMENTUM: tl.constexpr
) -> None:
    first, steps = _offsets(tile, 0)
    index, key, has = first + steps, field(row, "key"), tile.has_factor
    at_weights = _elements(tile, field(row, "param"), field(row, "param_order"), PARAM)
    at_momentum = _elements(tile, field(row, "exp_avg"), 0, MOMENTUM)
    stored_grad = _gradient(row, tile, GRAD)
    weights, stored = tl.load(at_weights, tile.exists, 0), tl.load(at_momentum, tile.exists, 0)
    at_moments, old_moments = _factors(row, tile, "exp_avg_sq_row")
    at_unsteady, old_unsteady = _factors(row, tile, "exp_avg_res_row")
    old = widened(stored)
    if MOMENTUM == tl.int8:
        at_scales = _along(tile, floats(row, "exp_avg_scale"), tile.rows)
        old *= tl.load(at_scales, has.row, 0.0)[:, :, None]
    tl.debug_barrier()

    g = widened(stored_grad)
    moments = _blended(second_moment(row, tile.cols), second_moment(row, tile.rows), old_moments, g)
    update = _divided(g, moments, decided(row, "clip"), tile)
    new, gap = advance(old, update, number(row, "gain1"), decided(row, "least_momentum"), MOMENTUM)
    if MOMENTUM == tl.int8:
        stored, scales = quantized(new, noise(key, MOMENTUM_NOISE, index))
        tl.store(at_scales, scales, has.row)
        new = widened(stored) * scales[:, :, None]
    else:
        stored = rounded_randomly(new, MOMENTUM, noise(key, MOMENTUM_NOISE, index))
        new = widened(stored)
    tl.store(at_momentum, stored, tile.exists)
    tl.store(at_moments.row, moments.row, has.row)
    tl.store(at_moments.col, moments.col, has.col)

    residual = gap * number(row, "beta1")
    unsteady = _blended(
        instability(row, tile.cols), instability(row, tile.rows), old_unsteady, residual
    )
    tl.store(at_unsteady.row, unsteady.row, has.row)
    tl.store(at_unsteady.col, unsteady.col, has.col)
    step = _divided(new, unsteady, decided(row, "rate"), tile)
    moved, random = widened(weights) * decided(row, "keep") - step, noise(key, WEIGHT_NOISE, index)
    weights = rounded_weights(moved, PARAM, random, field(row, "rounds_randomly"))
    tl.store(at_weights, weights, tile.exists)
