"""k-means: the kernels and the fitted model."""

from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from basalt_npu._common.frames import column_names, require_columns
from basalt_sim.common import scalars

from . import _args, _native
from ._args import INT32_MAX, Floats, Ints
from ._dispatch import built_in
from ._kind import ModelKind
from ._model import Model, Names, parameters
from ._stream import ModelReader, ModelWriter, read_count

# Restart r draws from the seed xor r times this, 2^64 over the golden ratio.
_RESTART_STEP = 0x9E3779B97F4A7C15
# Below this, the squares of the smaller differences between rows underflow.
_LEAST_SPREAD = 1e-140


class Assignment(NamedTuple):
    """For each row, its nearest centre and the squared distance to it."""

    assignments: Ints
    distances: Floats


@built_in
class KMeans(Model):
    """Cluster centres.

    Attributes:
        centers: Shape (clusters, features).
        inertia: The training rows' summed squared distance to their centres.
        iterations: The rounds that the fit took.
    """

    kind = ModelKind.KMEANS

    def __init__(
        self,
        centers: npt.ArrayLike,
        inertia: float = 0.0,
        iterations: int = 0,
        *,
        feature_names: Names = None,
    ) -> None:
        self.centers = parameters("centers", _args.matrix("centers", centers))
        self._set_features(self.centers.shape[1], feature_names)
        self.inertia = scalars.finite("inertia", inertia, at_least=0)
        self.iterations = scalars.integer("iterations", iterations, 0, INT32_MAX)

    def predict(self, X: npt.ArrayLike, *, threads: int | None = None) -> Ints:
        """The index of each row's nearest centre, the lowest on ties."""
        return self._assign(X, threads).assignments

    def transform(self, X: npt.ArrayLike, *, threads: int | None = None) -> Floats:
        """Each row's squared distance to its nearest centre: one value a row."""
        return self._assign(X, threads).distances

    def write(self, writer: ModelWriter) -> None:
        """Append this model's payload."""
        writer.put_ints(self.centers.shape).put_double(self.inertia).put_int(self.iterations)
        writer.put_doubles(self.centers)

    @classmethod
    def _read(cls, reader: ModelReader) -> "KMeans":
        clusters, features = read_count(reader, "clusters"), read_count(reader, "features")
        inertia, iterations = reader.get_double(), reader.get_int()
        centers = reader.get_doubles(clusters * features).reshape(clusters, features)
        return cls(centers, inertia, iterations)

    def _assign(self, X: npt.ArrayLike, threads: int | None) -> Assignment:
        return kmeans_assign(self._rows(X), self.centers, threads=threads)

    def __repr__(self) -> str:
        return self._describe(clusters=len(self.centers), inertia=self.inertia)


def kmeans_assign(
    X: npt.ArrayLike, centers: npt.ArrayLike, *, threads: int | None = None
) -> Assignment:
    """Find each row's nearest centre, the lowest on ties.

    Distances are summed from differences, so they stay accurate far from the origin.

    Example:
        >>> found = kmeans_assign([[1, 1], [10, 12]], centers=[[0, 0], [10, 10]])
        >>> found.assignments.tolist(), found.distances.tolist()
        ([0, 1], [2.0, 4.0])
    """
    require_columns("X", X, column_names(centers))
    X = _args.matrix("X", X)
    centers = _args.finite_matrix("centers", centers, X.shape[1])
    found = Assignment(*_native.kmeans_assign(X, centers, _args.thread_count(threads)))
    _args.require_finite_result(found.distances, X=X)
    if found.distances.max() < _LEAST_SPREAD**2:
        _require_spread("centers", centers)
    return found


def kmeans_fit(
    X: npt.ArrayLike,
    clusters: int = 8,
    *,
    restarts: int = 1,
    max_iterations: int = 300,
    tolerance: float | None = None,
    seed: int = 42,
    init: npt.ArrayLike | None = None,
    threads: int | None = None,
) -> KMeans:
    """Cluster the rows of ``X`` by k-means++ and Lloyd's iteration.

    Args:
        X: Shape (rows, features).
        clusters: From 1 to the number of rows.
        restarts: Fits from different starts. The earliest with the lowest inertia is kept.
        max_iterations: The most rounds of one fit.
        tolerance: By default a fit ends when no centre moves, whatever the units of ``X``. With
            this, it ends once their summed squared movement is at most ``tolerance²``. Java
            uses 1e-6.
        seed: Taken modulo 2^64. Seeds 2k and 2k + 1 give the same starts.
        init: Centres to start from in place of k-means++, shape (clusters, features).
        threads: Changes the time taken, never the result.
    """
    names = column_names(X)
    require_columns("init", init, names)
    X = _args.finite_matrix("X", X)
    clusters = scalars.integer("clusters", clusters, 1, len(X))
    restarts = scalars.integer("restarts", restarts, 1)
    max_iterations = scalars.integer("max_iterations", max_iterations, 1, INT32_MAX)
    settled = 0.0 if tolerance is None else scalars.finite("tolerance", tolerance, at_least=0)
    seed = scalars.integer("seed", seed)
    count = _args.thread_count(threads)
    shape = (clusters, X.shape[1])
    given = None if init is None else _args.finite_matrix("init", init)
    if given is not None and given.shape != shape:
        raise ValueError(f"init needs shape (clusters, features) = {shape}, got {given.shape}")
    if given is not None and restarts != 1:
        raise ValueError(f"restarts must be 1 when init is given, got {restarts}")

    def fit(restart: int) -> KMeans:
        state = (seed ^ restart * _RESTART_STEP) % 2**64
        start = X[_native.kmeans_seed(X, clusters, state, count)] if given is None else given
        centers, inertia, rounds = _native.kmeans_lloyd(X, start, max_iterations, settled, count)
        _args.require_finite_result(centers, X=X)
        _args.require_finite_result(inertia, X=X)
        if tolerance is None and inertia < len(X) * _LEAST_SPREAD**2:
            _require_spread("X", X)
        return KMeans(centers.reshape(shape), inertia, rounds, feature_names=names)

    return min(map(fit, range(restarts)), key=lambda model: model.inertia)


def _require_spread(name: str, rows: Floats) -> None:
    if 0 < (spread := np.ptp(rows, axis=0).max()) < _LEAST_SPREAD:
        raise ValueError(
            f"the rows of {name} differ by at most {spread:.3g}, so their squared distances "
            "underflow float64; scale the data up"
        )
