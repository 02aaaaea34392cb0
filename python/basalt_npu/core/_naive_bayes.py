"""Gaussian naive Bayes: the kernel and the fitted model."""

import numpy as np
import numpy.typing as npt

from basalt_npu._common.frames import column_names
from basalt_sim.common import scalars

from . import _args, _native
from ._args import Floats, Indices, Ints
from ._dispatch import built_in
from ._kind import ModelKind
from ._labels import class_table
from ._model import Model, Names, parameters
from ._numerics import gaussian_log_densities, log_sum_exp, softmax
from ._stream import ModelReader, ModelWriter, read_count

_SMOOTHING = 1e-6  # By default, as a share of the largest variance in the same column.
# The variance of a constant column: so wide that no later value of it sways the scores.
_UNINFORMATIVE = 1e200


@built_in
class GaussianNaiveBayes(Model):
    """One Gaussian for each class and feature.

    Attributes:
        classes: The labels, ascending.
        means: Shape (classes, features).
        variances: The same shape, positive, with the smoothing included.
        log_priors: Shape (classes,).
        counts: The training rows of each class. A file does not hold them, so after a load, None.
    """

    kind = ModelKind.GAUSSIAN_NAIVE_BAYES

    def __init__(
        self,
        classes: npt.ArrayLike,
        means: npt.ArrayLike,
        variances: npt.ArrayLike,
        log_priors: npt.ArrayLike,
        counts: npt.ArrayLike | None = None,
        *,
        feature_names: Names = None,
    ) -> None:
        self.classes = class_table("classes", classes)
        self.means = parameters("means", _args.matrix("means", means))
        self.variances = parameters("variances", _args.matrix("variances", variances))
        self._set_features(self.means.shape[1], feature_names)
        size = self.classes.size
        for name, array in (("means", self.means), ("variances", self.variances)):
            if array.shape != (size, self.features):
                raise ValueError(f"{name} needs shape {size, self.features}, got {array.shape}")
        scalars.finite("each variance", self.variances.min(), above=0)
        self.log_priors = parameters("log_priors", _args.vector("log_priors", log_priors, size))
        self.counts = (
            None
            if counts is None
            else _args.frozen(_args.integer_vector("counts", counts, np.int64, size))
        )

    def predict(self, X: npt.ArrayLike) -> Floats:
        """The likeliest label of each row, the first on ties."""
        winners: Indices = self._usable_scores(X).argmax(axis=1)
        return self.classes[winners]

    def predict_probability(self, X: npt.ArrayLike) -> Floats:
        """Shape (rows, classes). A row too far from every class to score gets the priors."""
        return softmax(self._usable_scores(X))

    def predict_log_probability(self, X: npt.ArrayLike, *, normalize: bool = True) -> Floats:
        """The log of ``predict_probability``. Unnormalised, as in Java: log prior + likelihood."""
        if normalize:
            scores = self._usable_scores(X)
            scores -= scores.max(axis=1, keepdims=True)
            return scores - log_sum_exp(scores)[:, None]
        X = _args.all_finite("X", self._rows(X))
        return self.log_priors + gaussian_log_densities(X, self.means, self.variances)

    def write(self, writer: ModelWriter) -> None:
        """Append this model's payload."""
        writer.put_int(self.features).put_int(self.classes.size)
        for array in (self.classes, self.means, self.variances, self.log_priors):
            writer.put_doubles(array)

    @classmethod
    def _read(cls, reader: ModelReader) -> "GaussianNaiveBayes":
        features, size = read_count(reader, "features"), read_count(reader, "the class count")
        classes = reader.get_doubles(size)
        means, variances = reader.get_doubles(2 * size * features).reshape(2, size, features)
        return cls(classes, means, variances, reader.get_doubles(size))

    def _usable_scores(self, X: npt.ArrayLike) -> Floats:
        scores = self.predict_log_probability(X, normalize=False)
        scores[~np.isfinite(scores.max(axis=1))] = self.log_priors
        return scores

    def __repr__(self) -> str:
        return self._describe(classes=self.classes.size)


def gaussian_nb_fit(
    X: npt.ArrayLike,
    y: npt.ArrayLike,
    *,
    variance_smoothing: float | None = None,
    threads: int | None = None,
) -> GaussianNaiveBayes:
    """Fit each class's prior, and its mean and biased variance in each feature.

    Args:
        X: Shape (rows, features).
        y: Numeric labels, shape (rows,). The classes are the distinct ones.
        variance_smoothing: By default each variance is raised by 1e-6 of the largest in its
            column, so the fit does not depend on any column's units. With this, all are raised by
            this times the largest of all, or by this itself if that is 0. Java uses 1e-9.
        threads: Changes the time taken, never the result.
    """
    names = column_names(X)
    X = _args.matrix("X", X)
    classes, indices = _encode(_args.labels("y", y, len(X)))
    if variance_smoothing is not None:
        variance_smoothing = scalars.finite("variance_smoothing", variance_smoothing, above=0)
    means, variances, counts = _native.class_moments(
        X, indices, classes.size, _args.thread_count(threads)
    )
    _args.require_finite_result(variances, X=X)
    means, variances = means.reshape(classes.size, -1), variances.reshape(classes.size, -1)
    priors = counts / len(X)
    if variance_smoothing is None:
        _smooth_each_column(X, priors, means, variances)
    else:
        variances += variance_smoothing * variances.max() or variance_smoothing
    return GaussianNaiveBayes(
        classes, means, variances, np.log(priors), counts, feature_names=names
    )


def _smooth_each_column(X: Floats, priors: Floats, means: Floats, variances: Floats) -> None:
    """In place, raise each variance by a share of its column's, and disarm constant columns."""
    with np.errstate(over="ignore"):
        center = np.average(means, axis=0, weights=priors)
        totals = np.average(variances + (means - center) ** 2, axis=0, weights=priors)
    # The rounding of its means gives even a constant column some variance, which differs by class.
    doubtful = np.flatnonzero(np.sqrt(totals) <= len(X) * 2.0**-50 * np.abs(center))
    constant = doubtful[np.ptp(X[:, doubtful], axis=0) == 0]
    _args.require_finite_result(totals, X=X)
    # The second term serves a column that is constant within each class.
    smoothing = _SMOOTHING * np.maximum(variances.max(axis=0), 1e-12 * totals)
    means[:, constant], smoothing[constant] = X[0, constant], _UNINFORMATIVE
    if smoothing.min() < np.finfo(np.float64).tiny:
        raise ValueError(
            f"the variance of column {smoothing.argmin()} of X underflows float64; scale it up"
        )
    variances[:, constant] = 0
    variances += smoothing


def _encode(y: Floats) -> tuple[Floats, Ints]:
    """The distinct labels, ascending, and each row's index among them."""
    low, high = y.min(), y.max()
    # The usual labels are small whole numbers. Those can be counted, where sorting them would take
    # about as long as the fit.
    if -(2**30) < low <= high < min(low + y.size, 2**30):
        whole = y.astype(np.int32)
        if np.array_equal(whole, y):
            whole -= int(low)
            present = np.bincount(whole) > 0
            return low + np.flatnonzero(present), (present.cumsum(dtype=np.int32) - 1).take(whole)
    classes, indices = np.unique(y, return_inverse=True)
    return classes, indices.astype(np.int32)
