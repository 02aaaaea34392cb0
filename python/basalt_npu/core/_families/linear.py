"""Linear regressors and classifiers."""

import numpy as np
import numpy.typing as npt

from .._args import Floats
from .._decoded import TableModel
from .._dispatch import built_in
from .._fields import Fields
from .._kind import ModelKind
from .._numerics import refuses_overflow, sigmoid


class _Linear(TableModel):
    def _read_schedule(self, fields: Fields) -> None:
        self.learning_rate = fields.finite("learning_rate", above=0)
        self.epochs = fields.count("epochs")
        self.l2 = fields.finite("l2", at_least=0)

    def _read_intercept(self, fields: Fields) -> None:
        self.features = fields.count("features")
        self.intercept = fields.finite("intercept")

    def _read_weights(self, fields: Fields) -> None:
        self.weights = fields.array("weights", self.features)

    @refuses_overflow
    def _scores(self, X: npt.ArrayLike) -> Floats:
        return self._rows(X) @ self.weights + self.intercept


@built_in
class LinearRegression(_Linear):
    """Least squares, fitted by gradient descent. It has ``weights`` and an ``intercept``."""

    kind = ModelKind.LINEAR_REGRESSION

    def _read(self, fields: Fields) -> None:
        self._read_schedule(fields)
        self.fit_intercept = fields.flag()
        self._read_intercept(fields)
        self._read_weights(fields)

    def predict(self, X: npt.ArrayLike) -> Floats:
        """``X @ weights + intercept``, whatever ``fit_intercept`` says."""
        return self._scores(X)


@built_in
class Lasso(_Linear):
    """Least squares with an L1 penalty. It has ``weights`` and an ``intercept``."""

    kind = ModelKind.LASSO

    def _read(self, fields: Fields) -> None:
        self.alpha = fields.finite("alpha", at_least=0)
        self.max_iterations = fields.count("max_iterations")
        self.tolerance = fields.finite("tolerance", above=0)
        self._read_intercept(fields)
        self._read_weights(fields)

    def predict(self, X: npt.ArrayLike) -> Floats:
        """``X @ weights + intercept``."""
        return self._scores(X)


@built_in
class LogisticRegression(_Linear):
    """A classifier for the labels 0 and 1. It has ``weights`` and an ``intercept``."""

    kind = ModelKind.LOGISTIC_REGRESSION

    def _read(self, fields: Fields) -> None:
        self._read_schedule(fields)
        self._read_intercept(fields)
        self._read_weights(fields)

    def predict(self, X: npt.ArrayLike) -> Floats:
        """1.0 where the probability is at least a half, else 0.0."""
        return (self.predict_probability(X) >= 0.5).astype(np.float64)

    def predict_probability(self, X: npt.ArrayLike) -> Floats:
        """The probability of label 1: one value a row."""
        return sigmoid(self._scores(X))

    def decision_function(self, X: npt.ArrayLike) -> Floats:
        """The log odds of label 1: ``X @ weights + intercept``."""
        return self._scores(X)


@built_in
class LinearSVM(_Linear):
    """A support vector machine for two ``classes``. It has ``weights`` and an ``intercept``."""

    kind = ModelKind.LINEAR_SVM

    def _read(self, fields: Fields) -> None:
        self.l2 = fields.finite("l2", above=0)
        self.epochs = fields.count("epochs")
        self.seed = fields.get_long()
        self._read_intercept(fields)
        self.classes = fields.array("classes", 2)
        self._read_weights(fields)

    def predict(self, X: npt.ArrayLike) -> Floats:
        """The second class where ``decision_function`` is at least 0, else the first."""
        return self.classes[(self._scores(X) >= 0).astype(np.int64)]

    def decision_function(self, X: npt.ArrayLike) -> Floats:
        """``X @ weights + intercept``."""
        return self._scores(X)
