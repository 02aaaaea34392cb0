"""Formulas that several models share, in forms that neither overflow nor take unbounded memory."""

import functools
from collections.abc import Callable, Iterator
from typing import ParamSpec

import numpy as np

from ._args import Floats

_P = ParamSpec("_P")

# The elements of a temporary whose size would otherwise grow with the input: 2 MiB of float64.
CHUNK = 1 << 18


def chunks(rows: int, width: int, elements: int = CHUNK) -> Iterator[slice]:
    """Split ``rows`` into runs of at most ``elements / width``, and at least one."""
    step = max(1, elements // max(1, width))
    return (slice(start, start + step) for start in range(0, rows, step))


def refuses_overflow(method: Callable[_P, Floats]) -> Callable[_P, Floats]:
    """Have a method raise ``ValueError`` where it would warn and return infinity or NaN."""

    @functools.wraps(method)
    def checked(*args: _P.args, **kwargs: _P.kwargs) -> Floats:
        with np.errstate(all="ignore"):
            result = method(*args, **kwargs)
        if not np.isfinite(result).all():
            raise ValueError("the result overflows float64: X is too large for this model")
        return result

    return checked


def sigmoid(x: Floats) -> Floats:
    """``1 / (1 + exp(-x))``."""
    lesser_odds: Floats = np.exp(-np.abs(x))  # Cannot overflow.
    return np.where(x >= 0, 1.0, lesser_odds) / (1 + lesser_odds)


def softmax(x: Floats) -> Floats:
    """Probabilities from log odds, along the last axis."""
    odds: Floats = np.exp(x - x.max(axis=-1, keepdims=True))
    odds /= odds.sum(axis=-1, keepdims=True)
    return odds


def log_sum_exp(x: Floats) -> Floats:
    """``log(sum(exp(x)))`` of each row. A row of minus infinities gives minus infinity."""
    top = np.maximum(x.max(axis=1), np.finfo(np.float64).min)
    with np.errstate(divide="ignore"):
        result: Floats = top + np.log(np.exp(x - top[:, None]).sum(axis=1))
    return result


def gaussian_log_densities(X: Floats, means: Floats, variances: Floats) -> Floats:
    """Each row's log density under each of some diagonal Gaussians: shape (rows, Gaussians)."""
    deviations = np.sqrt(variances)
    squares = np.empty((len(X), len(means)))
    with np.errstate(over="ignore"):
        # Small chunks, which stay in the cache from one Gaussian to the next.
        for rows in chunks(len(X), X.shape[1], elements=1 << 15):
            for c, (mean, deviation) in enumerate(zip(means, deviations, strict=True)):
                z = X[rows] - mean
                z /= deviation
                squares[rows, c] = np.einsum("ij,ij->i", z, z)
    spread: Floats = (np.log(2 * np.pi) + np.log(variances)).sum(axis=1)
    return (spread + squares) / -2


def squared_distances(X: Floats, Y: Floats, tolerance: float) -> Iterator[Floats]:
    """Yield the squared distances from a chunk of ``X``'s rows at a time to all rows of ``Y``.

    ``|x|² + |y|² - 2 x·y`` is one fast matrix product, but loses digits to cancellation. Where its
    rounding error could exceed about ``tolerance``, the differences are summed instead.
    """
    center = Y.mean(axis=0)
    y = Y - center
    y_norms = np.einsum("ij,ij->i", y, y)
    columns = np.ascontiguousarray(Y.T)
    for rows in chunks(len(X), max(Y.shape)):
        x = X[rows] - center
        x_norms = np.einsum("ij,ij->i", x, x)
        if np.finfo(np.float64).eps * (x_norms.max() + y_norms.max()) < tolerance:
            squares = (-2 * x) @ y.T
            squares += x_norms[:, None]
            squares += y_norms
            yield np.maximum(squares, 0, out=squares)
        else:
            squares, difference = np.zeros((2, len(x), len(y)))
            for x_column, y_column in zip(X[rows].T, columns, strict=True):
                np.subtract.outer(x_column, y_column, out=difference)
                squares += np.square(difference, out=difference)
            yield squares
