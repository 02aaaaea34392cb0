"""Matrix products on NumPy's BLAS, within a thread budget."""

import functools
import threading
from typing import Any

import numpy as np
import numpy.typing as npt
import threadpoolctl

from . import _args
from ._args import Floats

# The BLAS has one thread setting for the whole process. Two overlapping limits would restore each
# other's value and leave it changed, so products with a budget take turns.
_budget = threading.Lock()

# No BLAS starts a thread for so few multiply-adds, and setting a limit takes longer than they do.
_SERIAL_WORK = 4096


def gemm(a: npt.ArrayLike, b: npt.ArrayLike, *, threads: int | None = None) -> Floats:
    """Multiply a (m, k) by a (k, n) matrix in float64.

    This is the one kernel whose last bits are the BLAS's business, and may vary with ``threads``.
    Without ``threads``, the BLAS's own setting holds.
    """
    return multiply(*product_operands(a, b, names=("a", "b")), threads)


def multiply(a: Floats, b: Floats, threads: int | None, out: Floats | None = None) -> Floats:
    """The product of two checked matrices, on at most ``threads`` threads."""
    limit = _args.thread_count(threads)
    if threads is None or a.size * b.shape[1] <= _SERIAL_WORK:
        return np.matmul(a, b, out=out)
    with _budget, _libraries().limit(limits=limit):
        return np.matmul(a, b, out=out)


def product_operands(
    a: npt.ArrayLike, b: npt.ArrayLike, names: tuple[str, str]
) -> tuple[Floats, Floats]:
    """Two float64 matrices that can be multiplied."""
    a, b = _args.matrix(names[0], a), _args.matrix(names[1], b)
    if a.shape[1] != b.shape[0]:
        raise ValueError(
            f"{names[1]} needs one row per column of {names[0]} ({a.shape[1]}), got shape {b.shape}"
        )
    return a, b


@functools.cache
def _libraries() -> Any:
    # Finding the loaded libraries takes milliseconds. NumPy's is there from its import on.
    return threadpoolctl.ThreadpoolController().select(user_api="blas")
