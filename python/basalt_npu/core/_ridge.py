"""Ridge regression: the kernel and the fitted model."""

import numpy.typing as npt

from basalt_sim.common import scalars

from . import _args, _native
from ._args import Floats
from ._dispatch import built_in
from ._kind import ModelKind
from ._model import Model, parameters
from ._stream import ModelReader, ModelWriter, read_count


@built_in
class Ridge(Model):
    """A linear model. ``alpha`` and ``fit_intercept`` record how it was fitted.

    Example:
        >>> Ridge([2.0, -1.0], intercept=0.5).predict([[1.0, 1.0]])
        array([1.5])
    """

    kind = ModelKind.RIDGE

    def __init__(
        self,
        weights: npt.ArrayLike,
        intercept: float = 0.0,
        *,
        alpha: float = 1.0,
        fit_intercept: bool = True,
    ) -> None:
        self.weights = parameters("weights", _args.vector("weights", weights))
        self.features = scalars.integer("the number of weights", self.weights.size, 1)
        self.intercept = scalars.finite("intercept", intercept)
        self.alpha = scalars.finite("alpha", alpha, at_least=0)
        self.fit_intercept = bool(fit_intercept)

    def predict(self, X: npt.ArrayLike) -> Floats:
        """``X @ weights + intercept``."""
        return self._rows(X) @ self.weights + self.intercept

    def write(self, writer: ModelWriter) -> None:
        """Append this model's payload."""
        writer.put_double(self.alpha).put_byte(self.fit_intercept).put_int(self.features)
        writer.put_double(self.intercept).put_doubles(self.weights)

    @classmethod
    def _read(cls, reader: ModelReader) -> "Ridge":
        alpha, fit_intercept = reader.get_double(), reader.get_byte() != 0
        features, intercept = read_count(reader, "features"), reader.get_double()
        weights = reader.get_doubles(features)
        return cls(weights, intercept, alpha=alpha, fit_intercept=fit_intercept)

    def __repr__(self) -> str:
        return self._describe(alpha=self.alpha, intercept=self.intercept)


def ridge_fit(
    X: npt.ArrayLike,
    y: npt.ArrayLike,
    alpha: float = 1.0,
    *,
    fit_intercept: bool = True,
    threads: int | None = None,
) -> Ridge:
    """Minimise ``|X w + b - y|² + alpha |w|²`` by Cholesky on the normal equations.

    Memory grows with the square of the features. At ``alpha=0``, a column that earlier ones span
    gets a weight of zero.

    Args:
        X: Shape (rows, features).
        y: Shape (rows,).
        alpha: The penalty, at least 0.
        fit_intercept: Whether to centre the data first. If not, ``b`` is 0.
        threads: Changes the time taken, never the result.
    """
    X = _args.matrix("X", X)
    y = _args.vector("y", y, len(X))
    alpha = scalars.finite("alpha", alpha, at_least=0)
    solution = _native.ridge_fit(X, y, alpha, bool(fit_intercept), _args.thread_count(threads))
    _args.require_finite_result(solution, X=X, y=y)
    return Ridge(solution[:-1], solution[-1], alpha=alpha, fit_intercept=fit_intercept)
