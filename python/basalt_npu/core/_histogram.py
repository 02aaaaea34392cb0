"""Quantile binning and gradient histograms, the two kernels of boosted trees."""

from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from basalt_sim.common import scalars

from . import _args, _native
from ._args import Bytes, Floats, Indices


class Binning(NamedTuple):
    """``bins[i, j] <= b`` exactly where ``X[i, j] <= thresholds[j][b]``."""

    bins: Bytes
    thresholds: list[Floats]


class Histogram(NamedTuple):
    """Sums over the samples in each bin, each of shape (features, max_bins)."""

    gradients: Floats
    hessians: Floats
    counts: Indices


def bin_features(
    X: npt.ArrayLike, max_bins: int = 64, *, split_ties: bool = True, threads: int | None = None
) -> Binning:
    """Cut each column at its quantiles, midway between neighbouring values.

    Args:
        X: Shape (rows, features), with at least two rows.
        max_bins: From 2 to 255. A column with repeated values may get fewer.
        split_ties: A quantile that falls between equal values cuts at the end of their run, so
            only a constant column has no threshold. With False it gives none, as in Java.
        threads: Changes the time taken, never the result.

    Example:
        >>> bin_features(np.arange(8.0).reshape(8, 1), 4).thresholds
        [array([1.5, 3.5, 5.5])]
    """
    X = _args.all_finite("X", _args.matrix("X", X))
    scalars.integer("the rows of X", len(X), 2)
    max_bins = scalars.integer("max_bins", max_bins, 2, 255)
    count = _args.thread_count(threads)
    bins, thresholds = _native.bin_features(X, max_bins, bool(split_ties), count)
    return Binning(bins.reshape(X.shape), thresholds)


def histogram_accumulate(
    gradients: npt.ArrayLike,
    hessians: npt.ArrayLike,
    bins: npt.ArrayLike,
    samples: npt.ArrayLike | None = None,
    active_features: npt.ArrayLike | None = None,
    *,
    max_bins: int,
    threads: int | None = None,
) -> Histogram:
    """Sum the gradients and hessians of some rows by feature and bin, and count those rows.

    Args:
        gradients: Shape (rows,).
        hessians: Shape (rows,).
        bins: Integers below ``max_bins``, shape (rows, features).
        samples: Indices of the rows to add, by default all. A repeated one counts each time.
        active_features: Distinct columns to add, by default all. The others' sums are zero.
        max_bins: From 1 to 256.
        threads: Changes the time taken, never the result.
    """
    bins, max_bins = _bins(bins, max_bins)
    gradients = _args.vector("gradients", gradients, len(bins))
    hessians = _args.vector("hessians", hessians, len(bins))
    sums = _native.histogram(
        bins,
        gradients,
        hessians,
        _indices("samples", samples, bins.shape[0]),
        _indices("active_features", active_features, bins.shape[1]),
        max_bins,
        _args.thread_count(threads),
    ).reshape(3, -1, max_bins)
    _args.require_finite_result(sums, gradients=gradients, hessians=hessians)
    return Histogram(sums[0], sums[1], sums[2].astype(np.int64))


class _Resident(NamedTuple):
    gradients: Floats
    hessians: Floats
    bins: Bytes


class HistogramSessionHandle:
    """Keeps checked copies of the bins and gradients, so that a tree node passes only its rows.

    The arguments are those of ``histogram_accumulate``, and so are the results, bit for bit. The
    memory is freed by ``close``, at the end of a ``with`` block, or with the object. A call that
    is under way in another thread meanwhile finishes on the data that it began with.

    Example:
        >>> with HistogramSessionHandle([[0], [1], [1]], [1, 2, 4], [1, 1, 1], max_bins=2) as h:
        ...     h.accumulate(samples=[1, 2]).gradients
        array([[0., 6.]])
    """

    def __init__(
        self, bins: npt.ArrayLike, gradients: npt.ArrayLike, hessians: npt.ArrayLike, max_bins: int
    ) -> None:
        bins, self._max_bins = _bins(bins, max_bins)
        scalars.position("bins", bins.max(), self._max_bins)
        # One slot, which close removes and update can only overwrite: neither needs a lock.
        self._slot = [_resident(bins.copy(), gradients, hessians)]

    @property
    def handle(self) -> int:
        """A number that tells open sessions apart, and 0 once this one is closed."""
        return id(self) if self._slot else 0

    def update(self, gradients: npt.ArrayLike, hessians: npt.ArrayLike) -> None:
        """Replace the gradients and hessians, as each round of boosting does."""
        resident = _resident(self._open().bins, gradients, hessians)
        try:
            self._slot[0] = resident
        except IndexError:
            raise RuntimeError(_CLOSED) from None

    def accumulate(
        self,
        samples: npt.ArrayLike | None = None,
        active_features: npt.ArrayLike | None = None,
        *,
        threads: int | None = None,
    ) -> Histogram:
        """Run ``histogram_accumulate`` on this session's data."""
        return histogram_accumulate(
            *self._open(), samples, active_features, max_bins=self._max_bins, threads=threads
        )

    def close(self) -> None:
        """Free the copies. Closing twice is harmless; any other use is a ``RuntimeError``."""
        self._slot.clear()

    def __enter__(self) -> "HistogramSessionHandle":
        self._open()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _open(self) -> _Resident:
        try:
            return self._slot[0]
        except IndexError:
            raise RuntimeError(_CLOSED) from None


_CLOSED = "this histogram session is closed"


def _bins(bins: npt.ArrayLike, max_bins: int) -> tuple[Bytes, int]:
    bins = _args.integers("bins", bins, np.uint8)
    _args.require_matrix("bins", bins)
    return bins, scalars.integer("max_bins", max_bins, 1, 256)


def _indices(name: str, chosen: npt.ArrayLike | None, size: int) -> Indices:
    if chosen is None:
        return np.arange(size, dtype=np.int64)
    return _args.integer_vector(name, chosen, np.int64)


def _resident(bins: Bytes, gradients: npt.ArrayLike, hessians: npt.ArrayLike) -> _Resident:
    def own(name: str, values: npt.ArrayLike) -> Floats:
        return _args.all_finite(name, _args.vector(name, values, len(bins)).copy())

    return _Resident(own("gradients", gradients), own("hessians", hessians), bins)
