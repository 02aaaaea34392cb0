"""Transformers that select columns or combine them into new ones."""

import math

import numpy as np
import numpy.typing as npt

from basalt_sim.common import scalars

from .. import _args
from .._args import Floats
from .._decoded import Transformer
from .._dispatch import built_in
from .._fields import Fields
from .._kind import ModelKind
from .._numerics import refuses_overflow

MAX_TERMS = 1_000_000


@built_in
class PCA(Transformer):
    """Principal component analysis.

    Attributes:
        mean: Shape (features,).
        components: Shape (output_features, features).
        explained_variance: The variance along each component.
        whiten: Whether each output is divided by its standard deviation.
    """

    kind = ModelKind.PCA

    def _read(self, fields: Fields) -> None:
        self.output_features = fields.count("the component count")
        self.features = fields.count("features")
        self.whiten = fields.strict_flag("whiten")
        self.total_variance = fields.get_double()
        self.mean = fields.array("mean", self.features)
        self.explained_variance = fields.array("explained_variance", self.output_features)
        self.components = fields.array("components", self.output_features, self.features)

    @property
    def explained_variance_ratio(self) -> Floats:
        """Each component's share of the total variance; zeros if there is none."""
        if self.total_variance > 0:
            return self.explained_variance / self.total_variance
        return np.zeros(self.output_features)

    @refuses_overflow
    def transform(self, X: npt.ArrayLike) -> Floats:
        """Each row's coordinates along the components."""
        return (self._rows(X) - self.mean) @ self.components.T / self._deviations()

    @refuses_overflow
    def inverse_transform(self, X: npt.ArrayLike) -> Floats:
        """The rows that these coordinates stand for."""
        return (self._transformed_rows(X) * self._deviations()) @ self.components + self.mean

    def _deviations(self) -> Floats | float:
        return np.sqrt(np.maximum(self.explained_variance, 1e-12)) if self.whiten else 1.0


@built_in
class SelectKBest(Transformer):
    """Keeps the ``columns`` that had the best ``scores``. It has no inverse."""

    kind = ModelKind.SELECT_K_BEST

    def _read(self, fields: Fields) -> None:
        self.output_features = fields.count("the count of columns kept")
        self.score = fields.option("score", ("f_classif", "f_regression", "chi2"))
        self.features = fields.count("features", self.output_features)
        self.scores = fields.array("scores", self.features, finite=False)
        self.columns = _args.frozen(fields.get_ints(self.output_features))
        for extreme in (self.columns.min(), self.columns.max()):
            scalars.integer("each column", extreme, 0, self.features - 1)

    def transform(self, X: npt.ArrayLike) -> Floats:
        """The listed columns, in that order."""
        return self._rows(X).take(self.columns, axis=1)


@built_in
class PolynomialFeatures(Transformer):
    """The products of up to ``degree`` columns, in scikit-learn's order. It has no inverse.

    Attributes:
        interaction_only: Whether a column occurs at most once in a product.
        include_bias: Whether a column of ones comes first.
    """

    kind = ModelKind.POLYNOMIAL_FEATURES

    def _read(self, fields: Fields) -> None:
        self.degree = fields.count("degree")
        self.interaction_only, self.include_bias = fields.flag(), fields.flag()
        self.features = fields.count("features")
        self.output_features = self._count_products() + self.include_bias
        if self.output_features > MAX_TERMS:
            raise ValueError(
                f"a polynomial has at most {MAX_TERMS} terms, "
                f"got more from degree {self.degree} in {self.features} features"
            )

    def _count_products(self) -> int:
        """The number of products, or, where that is far above ``MAX_TERMS``, a lower bound."""
        # There are at least 2^factors - 1 products. The cap keeps the count itself cheap.
        factors = min(self.degree, self.features, MAX_TERMS.bit_length() + 1)
        if self.interaction_only:
            return sum(math.comb(self.features, k) for k in range(1, factors + 1))
        return math.comb(self.features + self.degree, factors) - 1

    @refuses_overflow
    def transform(self, X: npt.ArrayLike) -> Floats:
        """Shape (rows, output_features)."""
        X = self._rows(X)
        terms = np.empty((len(X), self.output_features), order="F")
        first = int(self.include_bias)
        end = first + self.features
        terms[:, :first] = 1
        terms[:, first:end] = X
        if self.features == 1:  # Up to a million degrees of one term each, too many to loop over.
            terms[:, first:] = X
            np.multiply.accumulate(terms[:, first:], axis=1, out=terms[:, first:])
            return terms
        # Among the terms of the latest degree, those whose lowest column is j begin at starts[j].
        starts = list(range(first, end + 1))
        while end < self.output_features:
            previous, starts = starts, [end]
            for j in range(self.features):
                factors = terms[:, previous[j + self.interaction_only] : previous[-1]]
                np.multiply(factors, X[:, j, None], out=terms[:, end : end + factors.shape[1]])
                end += factors.shape[1]
                starts.append(end)
        return terms
