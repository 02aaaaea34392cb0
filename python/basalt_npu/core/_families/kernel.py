"""Models that compare each input row with stored training rows through a kernel function."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from .._args import Floats
from .._decoded import TableModel, Transformer
from .._dispatch import built_in
from .._fields import Fields
from .._kind import ModelKind
from .._numerics import chunks, refuses_overflow, sigmoid, squared_distances

# The rounding error allowed in the exponent of a radial basis function, and so relative to it.
EXPONENT_TOLERANCE = 1e-13


class Kernel(NamedTuple):
    """A kernel function. A ``gamma`` of 0 stands for one over the number of features."""

    type: str
    gamma: float
    degree: int
    coef0: float

    @classmethod
    def read(cls, fields: Fields) -> "Kernel":
        """Read the 24 bytes that start a kernel model's payload."""
        return cls(
            fields.option("the kernel type", ("linear", "rbf", "poly", "sigmoid")),
            fields.finite("gamma", at_least=0),
            fields.count("degree"),
            fields.finite("coef0"),
        )

    def values(self, X: Floats, Y: Floats) -> Iterator[Floats]:
        """Yield the kernel between a chunk of ``X``'s rows at a time and all rows of ``Y``."""
        gamma = self.gamma or 1 / X.shape[1]
        if self.type == "rbf":
            for squares in squared_distances(X, Y, EXPONENT_TOLERANCE / gamma):
                squares *= -gamma
                yield np.exp(squares, out=squares)
            return
        for rows in chunks(len(X), len(Y)):
            products = X[rows] @ Y.T
            if self.type == "linear":
                yield products
            elif self.type == "poly":
                yield (gamma * products + self.coef0) ** self.degree
            else:
                yield np.tanh(gamma * products + self.coef0)


@built_in
class SVC(TableModel):
    """A kernel support vector classifier: one machine for two classes, else one for each class.

    Attributes:
        classes: The labels.
        training_rows: Shape (training rows, features).
        coefficients: Shape (machines, training rows), with the sign of each row's label.
        intercepts: Shape (machines,).
        platt: The slopes and offsets of Platt scaling, shape (2, machines); None if not fitted.
    """

    kind = ModelKind.SVC

    def _read(self, fields: Fields) -> None:
        self.kernel = Kernel.read(fields)
        self.cost = fields.finite("cost", above=0)
        self.tolerance = fields.finite("tolerance", above=0)
        self.max_iterations = fields.count("max_iterations")
        self.seed = fields.get_long()
        self.features = fields.count("features")
        self.classes = fields.array("classes", fields.count("the class count", 2))
        rows = fields.count("the row count")
        self.training_rows = fields.array("training_rows", rows, self.features)
        machines = 1 if self.classes.size == 2 else self.classes.size
        fields.count("the machine count", machines, machines)
        self.coefficients = fields.array("coefficients", machines, rows)
        self.intercepts = fields.array("intercepts", machines)
        self.platt = fields.array("platt", 2, machines) if fields.flag() else None

    def predict(self, X: npt.ArrayLike) -> Floats:
        """The class that scores highest. Of two classes, the second if the score is at least 0."""
        scores = self.decision_values(X)
        winners = scores[:, 0] >= 0 if self.classes.size == 2 else scores.argmax(axis=1)
        return self.classes[np.asarray(winners, np.int64)]

    def predict_probability(self, X: npt.ArrayLike) -> Floats:
        """Shape (rows, classes), by Platt scaling. The largest need not be what is predicted."""
        if self.platt is None:
            raise RuntimeError("predict_probability needs an SVC fitted with probabilities")
        slopes, offsets = self.platt
        with np.errstate(over="ignore"):
            shares = sigmoid(-(slopes * self.decision_values(X) + offsets))
        if self.classes.size == 2:
            return np.hstack([1 - shares, shares])
        totals: Floats = shares.sum(axis=1, keepdims=True)
        return shares / np.where(totals > 0, totals, 1.0)

    def decision_function(self, X: npt.ArrayLike) -> Floats:
        """One score a row for two classes. For more, shape (rows, classes)."""
        scores = self.decision_values(X)
        return scores[:, 0] if self.classes.size == 2 else scores

    @refuses_overflow
    def decision_values(self, X: npt.ArrayLike) -> Floats:
        """Every machine's score: shape (rows, machines)."""
        # A file holds all training rows, of which only the support vectors count.
        support = self.coefficients.any(axis=0)
        X, coefficients = self._rows(X), self.coefficients[:, support].T
        if not support.any():
            return np.tile(self.intercepts, (len(X), 1))
        values = self.kernel.values(X, self.training_rows[support])
        return np.concatenate([chunk @ coefficients + self.intercepts for chunk in values])


@built_in
class KernelRidge(TableModel):
    """Kernel ridge regression, with one of ``coefficients`` for each of ``training_rows``."""

    kind = ModelKind.KERNEL_RIDGE

    def _read(self, fields: Fields) -> None:
        self.kernel = Kernel.read(fields)
        self.alpha = fields.get_double()
        self.features, rows = fields.count("features"), fields.count("the row count")
        self.training_rows = fields.array("training_rows", rows, self.features)
        self.coefficients = fields.array("coefficients", rows)

    @refuses_overflow
    def predict(self, X: npt.ArrayLike) -> Floats:
        """The weighted sum of the kernel with each training row. There is no intercept."""
        values = self.kernel.values(self._rows(X), self.training_rows)
        return np.concatenate([chunk @ self.coefficients for chunk in values])


@built_in
class KernelPCA(Transformer):
    """Principal components in a kernel's feature space. It has no inverse.

    Attributes:
        row_means: The mean of each row of the training kernel matrix; ``grand_mean`` is theirs.
        coefficients: The eigenvectors over the roots of ``eigenvalues``, one in each row.
    """

    kind = ModelKind.KERNEL_PCA

    def _read(self, fields: Fields) -> None:
        self.kernel = Kernel.read(fields)
        self.output_features = fields.count("the component count")
        self.features, rows = fields.count("features"), fields.count("the row count")
        self.grand_mean = fields.finite("grand_mean")
        self.training_rows = fields.array("training_rows", rows, self.features)
        self.row_means = fields.array("row_means", rows)
        self.eigenvalues = fields.array("eigenvalues", self.output_features, finite=False)
        self.coefficients = fields.array("coefficients", self.output_features, rows)

    @refuses_overflow
    def transform(self, X: npt.ArrayLike) -> Floats:
        """Each row's components: shape (rows, output_features)."""
        offsets = self.grand_mean - self.row_means
        return np.concatenate(
            [
                (chunk - chunk.mean(axis=1, keepdims=True) + offsets) @ self.coefficients.T
                for chunk in self.kernel.values(self._rows(X), self.training_rows)
            ]
        )
