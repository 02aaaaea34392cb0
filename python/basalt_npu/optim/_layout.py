"""How a parameter's shape is factored, and the shapes of its state and sums. Pure and cached."""

import functools
import math
import sys
from typing import Any, NamedTuple

import torch

Shape = tuple[int, ...]
State = dict[str, Any]

# int8 momentum has one float32 scale for each run of this many columns of a row.
SCALE_COLS = 256
# Smaller or narrower tensors would save too little with int8 momentum, and keep float32.
_LEAST_INT8_SIZE, _LEAST_INT8_COLS = 4096, 8

FACTORS = ("exp_avg_sq_row", "exp_avg_sq_col", "exp_avg_res_row", "exp_avg_res_col")
STATE_KEYS = frozenset(("step", "exp_avg", "exp_avg_scale", "exp_avg_sq", *FACTORS))


class Entry(NamedTuple):
    """One tensor of the state.

    Attributes:
        axes: The axes of the parameter that it has, in its order. The scales have one more.
        as_matrices: Its shape when the parameter is seen as (batch, rows, cols).
    """

    key: str
    shape: Shape
    dtype: torch.dtype
    axes: Shape
    as_matrices: Shape


class Layout(NamedTuple):
    """A parameter as ``batch`` matrices. A vector is not factored, and counts as one row.

    The extension reads these fields by name, and the entries of ``state`` in their order.
    """

    shape: Shape
    factored: bool
    first_col_axis: int
    batch: int
    rows: int
    cols: int
    state: tuple[Entry, ...]

    @property
    def size(self) -> int:
        return self.batch * self.rows * self.cols

    @property
    def momentum_dtype(self) -> torch.dtype:
        return self.state[0].dtype

    @property
    def state_bytes(self) -> int:
        return sum(math.prod(entry.shape) * entry.dtype.itemsize for entry in self.state)

    def of_shard(self, shape: Shape) -> "Layout":
        """The layout of a part of this parameter: factored alike, and with the same formats."""
        return _layout(tuple(shape), self.first_col_axis, self.momentum_dtype)

    def with_momentum(self, dtype: torch.dtype) -> "Layout":
        return _layout(self.shape, self.first_col_axis, dtype)

    def sums(self) -> dict[str, Shape]:
        """The sums that pass from phase to phase, as in ``Sums`` of csrc/came/job.h."""
        if not self.factored:
            return {"norm": (1, 1, 2)}
        by_row, by_col = (self.batch, self.rows, 1), (self.batch, 1, self.cols)
        return {
            "norm": (1, 1, 2),
            **dict.fromkeys(("grad_rows", "res_rows"), by_row),
            **dict.fromkeys(("grad_cols", "res_cols"), by_col),
            **dict.fromkeys(("grad_mean", "res_total", "res_row_total"), (self.batch, 1, 1)),
        }


@functools.lru_cache(maxsize=4096)
def layout_of(shape: Shape, factoring: str, momentum_dtype: torch.dtype) -> Layout:
    """The layout of a whole parameter under a group's options.

    Example:
        >>> filters = layout_of((64, 32, 3, 3), "auto", torch.float32)
        >>> filters.batch, filters.rows, filters.cols
        (1, 64, 288)
    """
    shape, rank = tuple(shape), len(shape)
    first_col_axes = {"last_two": [rank - 1], "matrix": [1], "auto": [rank - 1, 1]}[factoring]
    choices = [_layout(shape, axis if rank >= 2 else 0, torch.float32) for axis in first_col_axes]
    layout = min(choices, key=lambda choice: choice.state_bytes)
    if momentum_dtype == torch.int8 and not (
        layout.factored and layout.size >= _LEAST_INT8_SIZE and layout.cols >= _LEAST_INT8_COLS
    ):
        return layout
    return layout.with_momentum(momentum_dtype)


@functools.lru_cache(maxsize=4096)
def _layout(shape: Shape, first_col_axis: int, momentum_dtype: torch.dtype) -> Layout:
    every = tuple(range(len(shape)))
    row_axes, batch_axes = every[:first_col_axis], every[:first_col_axis][:-1]
    col_axes = batch_axes + every[first_col_axis:]
    batch, cols = math.prod(shape[: len(batch_axes)]), math.prod(shape[first_col_axis:])
    rows = shape[first_col_axis - 1] if first_col_axis else 1

    def entry(key: str, axes: Shape, as_matrices: Shape) -> Entry:
        dtype = momentum_dtype if key == "exp_avg" else torch.float32
        key = sys.intern(key)  # The signature looks these keys up in every state at every step.
        return Entry(key, tuple(shape[axis] for axis in axes), dtype, axes, as_matrices)

    state = [entry("exp_avg", every, (batch, rows, cols))]
    if first_col_axis:
        for name in ("exp_avg_sq", "exp_avg_res"):
            state.append(entry(f"{name}_row", row_axes, (batch, rows, 1)))
            state.append(entry(f"{name}_col", col_axes, (batch, 1, cols)))
    else:
        state.append(entry("exp_avg_sq", every, (1, 1, cols)))
    if momentum_dtype == torch.int8:
        runs = -(-cols // SCALE_COLS)
        scales = entry("exp_avg_scale", row_axes, (batch, rows, runs))
        state.append(scales._replace(shape=(*scales.shape, runs)))
    return Layout(shape, first_col_axis > 0, first_col_axis, batch, rows, cols, tuple(state))
