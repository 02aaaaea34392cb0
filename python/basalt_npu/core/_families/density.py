"""Models of where the data lie: densities and anomaly scores."""

import math

import numpy as np
import numpy.typing as npt

from basalt_sim.common import scalars

from .. import _args
from .._args import Floats
from .._decoded import TableModel
from .._dispatch import built_in
from .._fields import Fields
from .._kind import ModelKind
from .._numerics import (
    gaussian_log_densities,
    log_sum_exp,
    refuses_overflow,
    softmax,
    squared_distances,
)
from .._tree_codec import MAX_TREES, read_trees
from .._trees import covering_features, forest_predict
from .kernel import EXPONENT_TOLERANCE


@built_in
class GaussianMixture(TableModel):
    """Gaussians with diagonal covariance.

    Attributes:
        weights: Shape (components,).
        means: Shape (components, features).
        variances: The same shape.
    """

    kind = ModelKind.GAUSSIAN_MIXTURE

    def _read(self, fields: Fields) -> None:
        components, self.features = fields.count("the component count"), fields.count("features")
        self.converged = fields.flag()
        self.iterations = fields.get_int()
        self.lower_bound = fields.get_double()
        self.weights = fields.array("weights", components)
        self.means = fields.array("means", components, self.features)
        self.variances = fields.array("variances", components, self.features)
        scalars.finite("each variance", self.variances.min(), above=0)

    def predict(self, X: npt.ArrayLike) -> Floats:
        """The index of each row's likeliest component, the first on ties."""
        return np.asarray(self.predict_probability(X).argmax(axis=1), np.float64)

    @refuses_overflow
    def predict_probability(self, X: npt.ArrayLike) -> Floats:
        """Shape (rows, components)."""
        return softmax(self._scores(X))

    def score_samples(self, X: npt.ArrayLike) -> Floats:
        """The log density of each row."""
        return log_sum_exp(self._scores(X))

    def aic(self, X: npt.ArrayLike) -> float:
        """Akaike's information criterion on these rows. Lower is better."""
        return 2 * self._free_parameters() - 2 * float(self.score_samples(X).sum())

    def bic(self, X: npt.ArrayLike) -> float:
        """The Bayesian information criterion on these rows. Lower is better."""
        scores = self.score_samples(X)
        return self._free_parameters() * math.log(len(scores)) - 2 * float(scores.sum())

    def _free_parameters(self) -> int:
        return 2 * self.means.size + self.weights.size - 1

    def _scores(self, X: npt.ArrayLike) -> Floats:
        scores = gaussian_log_densities(self._rows(X), self.means, self.variances)
        scores += np.log(np.maximum(self.weights, 1e-15))
        return scores


@built_in
class KernelDensity(TableModel):
    """A ``"gaussian"`` or ``"tophat"`` ``kernel`` of one ``bandwidth`` on each training row."""

    kind = ModelKind.KERNEL_DENSITY

    def _read(self, fields: Fields) -> None:
        self.bandwidth = fields.finite("bandwidth", above=0)
        scalars.finite("the bandwidth's square", self.bandwidth * self.bandwidth, above=0)
        self.kernel = fields.option("the kernel", ("gaussian", "tophat"))
        self.features, rows = fields.count("features"), fields.count("the row count")
        self.training_rows = fields.array("training_rows", rows, self.features)

    def predict(self, X: npt.ArrayLike) -> Floats:
        """The same as ``score_samples``."""
        return self.score_samples(X)

    def score_samples(self, X: npt.ArrayLike) -> Floats:
        """The log density of each row: minus infinity where no top hat reaches it."""
        X, square, half = self._rows(X), self.bandwidth**2, self.features / 2
        with np.errstate(all="ignore"):
            if self.kernel == "gaussian":
                distances = squared_distances(X, self.training_rows, EXPONENT_TOLERANCE * square)
                sums = [log_sum_exp(chunk / square / -2) for chunk in distances]
                log_volume = half * math.log(2 * math.pi)
            else:
                # No tolerance: on a grid, many rows lie exactly on the edge of the ball.
                distances = squared_distances(X, self.training_rows, 0)
                sums = [np.log((chunk <= square).sum(axis=1)) for chunk in distances]
                log_volume = half * math.log(math.pi) - math.lgamma(half + 1)
        log_volume += self.features * math.log(self.bandwidth)
        return np.concatenate(sums) - (math.log(len(self.training_rows)) + log_volume)


@built_in
class IsolationForest(TableModel):
    """Random trees, in which an anomaly reaches a leaf after few splits.

    Attributes:
        trees: A leaf's value is its depth, plus the expected depth of the rows left in it.
        samples: The rows that each tree was grown on.
        threshold: What ``decision_function`` subtracts to put the boundary at 0.
    """

    kind = ModelKind.ISOLATION_FOREST

    def _read(self, fields: Fields) -> None:
        self.requested_trees = fields.count("requested_trees")
        self.max_samples = fields.count("max_samples", 2)
        self.contamination = fields.get_double()
        if not 0 < self.contamination < 0.5:
            raise ValueError(f"contamination must be in (0, 0.5), got {self.contamination}")
        self.seed = fields.get_long()
        features, self.samples = fields.count("features"), fields.count("samples")
        self.threshold = fields.finite("threshold")
        self.trees = read_trees(fields, fields.count("the tree count", 1, MAX_TREES))
        self.features = covering_features(self.trees, features)
        scalars.finite(
            "each path length", self.trees.value[self.trees.feature < 0].min(), at_least=0
        )

    def predict(self, X: npt.ArrayLike) -> Floats:
        """-1.0 for an anomaly, else 1.0."""
        return np.where(self.decision_function(X) >= 0, 1.0, -1.0)

    def decision_function(self, X: npt.ArrayLike) -> Floats:
        """``0.5 - anomaly_score - threshold``, which is negative for an anomaly."""
        return (0.5 - self.anomaly_score(X)) - self.threshold

    @refuses_overflow
    def anomaly_score(self, X: npt.ArrayLike) -> Floats:
        """From 0 to 1, and higher for a stranger row: minus scikit-learn's ``score_samples``."""
        X = _args.matrix("X", X, self.features)
        lengths = forest_predict(X, self.trees, scale=1 / len(self.trees))
        return np.power(2.0, -lengths / max(1e-12, _expected_path_length(self.samples)))


def _expected_path_length(rows: int) -> float:
    """The mean depth at which a random tree isolates one of ``rows`` (Liu, Ting and Zhou, 2008)."""
    if rows <= 2:
        return rows - 1
    return 2 * (math.log(rows - 1) + np.euler_gamma) - 2 * (rows - 1) / rows
