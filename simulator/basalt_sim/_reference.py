"""The operator's arithmetic. Every operation is float32 and rounds once, left to right."""

import warnings
from collections.abc import Sequence

import numpy as np

from basalt_sim.contract import OP, Array, Operands, check, read_values

Scalar = float | np.float32 | Array

SUM_LANES = 256
_SMALLEST_SUBNORMAL = np.array([1], np.uint32).view(np.float32)


def apply_came_part4(
    param_in: Array,
    m: Array,
    r_in: Array,
    c_in: Array,
    weight_decay: Scalar,
    lr: Scalar,
    beta3: Scalar,
    sum_u_r: Array,
    sum_u_c: Array,
    sum_u_rc: Scalar,
    sum_r: Scalar | None = None,
    global_shape: Sequence[int] | Array | None = None,
) -> tuple[Array, Array, Array]:
    """Update the instability's factors and, with them, the parameter.

    Args:
        param_in: Parameter, shape (rows, cols): float32, float16 or bfloat16.
        m: Momentum, same shape, in ``param_in``'s dtype or float32.
        r_in: Row factor, shape (rows,), in ``param_in``'s dtype or float32.
        c_in: Column factor, shape (cols,), in ``r_in``'s dtype.
        weight_decay: Decoupled weight decay.
        lr: Learning rate.
        beta3: Share of ``r_in`` and ``c_in`` that is kept.
        sum_u_r: The squared residual summed along each row, float32, shape (rows,).
        sum_u_c: The squared residual summed along each column, float32, shape (cols,).
        sum_u_rc: The squared residual summed over the whole matrix.
        sum_r: Sum of ``r_in`` over all shards. By default, that of this ``r_in``.
        global_shape: Rows and columns of the whole matrix. By default, ``param_in``'s.

    Returns:
        New arrays ``param_out``, ``r_out`` and ``c_out``, each in its input's dtype. An empty
        ``param_in`` gives the factors back unchanged.

    Example:
        >>> one, sums = np.float32([1.0]), np.float32([7.0])
        >>> apply_came_part4(one[None], one[None], one, one, 0.0, 0.5, 0.5, sums, sums, 7.0)
        (array([[0.75]], dtype=float32), array([4.], dtype=float32), array([4.], dtype=float32))
    """
    x = Operands(
        param_in, m, r_in, c_in, weight_decay, lr, beta3,
        sum_u_r, sum_u_c, sum_u_rc, sum_r, global_shape,
    )  # fmt: skip
    check(x, np.ndarray)
    return simulate(read_values(x))


@np.errstate(all="ignore")
def simulate(x: Operands) -> tuple[Array, Array, Array]:
    """Run the formula on arrays that have passed ``check`` and ``read_values``."""
    if x.param_in.size == 0:
        return x.param_in.copy(), x.r_in.copy(), x.c_in.copy()
    if not (_SMALLEST_SUBNORMAL + _SMALLEST_SUBNORMAL).view(np.uint32)[0]:
        warnings.warn(f"{OP}: this thread flushes subnormals, so the simulator does", stacklevel=4)

    one = np.float32(1)
    weight_decay, lr, beta3, sum_u_rc = map(np.float32, (x.weight_decay, x.lr, x.beta3, x.sum_u_rc))
    rows, cols = np.array(x.global_shape or x.param_in.shape, np.int64).astype(np.float32)
    sum_r = sum_in_lanes(_widen(x.r_in)) if x.sum_r is None else np.float32(x.sum_r)

    k = one - beta3
    r_out = (beta3 * _widen(x.r_in) + (k / cols) * x.sum_u_r).astype(x.r_in.dtype)
    c_out = (beta3 * _widen(x.c_in) + (k / rows) * x.sum_u_c).astype(x.c_in.dtype)
    denom = beta3 * sum_r / rows + k * sum_u_rc / (cols * rows)

    # The root of the outer product, split in two. Where both factors are negative their product
    # is inside the domain, so the sign moves from the row to the column.
    q = _widen(r_out)[:, None] / denom
    s = np.where(q < 0, -one, one)
    step = (lr / np.sqrt(s * q)) * (one / np.sqrt(s * _widen(c_out)))
    param_out = (one - lr * weight_decay) * _widen(x.param_in) - _widen(x.m) * step
    return param_out.astype(x.param_in.dtype, order="C"), r_out, c_out


def sum_in_lanes(values: Array) -> np.float32:
    """Sum float32 values in the one order that all back ends follow.

    Element ``i`` is added, in rising order, to lane ``i % 256``; the lanes start at +0. Then the
    upper half of the lanes is added to the lower half until one lane is left.
    """
    lanes = np.zeros(SUM_LANES, np.float32)
    for start in range(0, len(values), SUM_LANES):
        chunk = values[start : start + SUM_LANES]
        lanes[: len(chunk)] += chunk
    while len(lanes) > 1:
        half = len(lanes) // 2
        lanes = lanes[:half] + lanes[half:]
    return np.float32(lanes[0])


def _widen(values: Array) -> Array:
    return np.asarray(values, np.float32)
