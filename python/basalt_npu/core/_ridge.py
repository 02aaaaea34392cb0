"""Ridge regression: the kernel and the fitted model."""

import numpy as np
import numpy.typing as npt

from basalt_npu._common.frames import column_names
from basalt_sim.common import scalars

from . import _args, _native
from ._args import Floats
from ._dispatch import built_in
from ._kind import ModelKind
from ._model import Model, Names, parameters
from ._stream import ModelReader, ModelWriter, read_count

# A penalty of 1 takes nine tenths of the weight of a column with this sum of squares.
_SMALL_COLUMN = 0.1
# The share of y's sum of squares that the default penalty may cost through such columns.
_TOLERATED_LOSS = 0.05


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
        feature_names: Names = None,
    ) -> None:
        self.weights = parameters("weights", _args.vector("weights", weights))
        self._set_features(scalars.count("the number of weights", self.weights.size), feature_names)
        self.intercept = scalars.finite("intercept", intercept)
        self.alpha = scalars.finite("alpha", alpha, at_least=0)
        self.fit_intercept = bool(fit_intercept)

    def predict(self, X: npt.ArrayLike) -> Floats:
        """``X @ weights + intercept``."""
        return _args.all_finite("X", self._rows(X)) @ self.weights + self.intercept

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
    alpha: float | None = None,
    *,
    fit_intercept: bool = True,
    threads: int | None = None,
) -> Ridge:
    """Minimise ``|X w + b - y|² + alpha |w|²``.

    Memory grows with the square of the features. At ``alpha=0``, a column that earlier ones span
    gets a weight of zero.

    Args:
        X: Shape (rows, features).
        y: Shape (rows,).
        alpha: The penalty, at least 0. The default is 1, and a ``ValueError`` where that would
            silence columns that predict ``y`` only because their units are small.
        fit_intercept: Whether to centre the data first. If not, ``b`` is 0.
        threads: Changes the time taken, never the result.
    """
    names = column_names(X)
    X = _args.matrix("X", X)
    y = _args.vector("y", y, len(X))
    penalty = 1.0 if alpha is None else scalars.finite("alpha", alpha, at_least=0)
    solution = _native.ridge_fit(X, y, penalty, bool(fit_intercept), _args.thread_count(threads))
    _args.require_finite_result(solution, X=X, y=y)
    model = Ridge(
        solution[:-1], solution[-1], alpha=penalty, fit_intercept=fit_intercept, feature_names=names
    )
    if alpha is None:
        _require_suitable_units(model, X, y, threads)
    return model


def _require_suitable_units(model: Ridge, X: Floats, y: Floats, threads: int | None) -> None:
    """Refuse a fit that leaves much of ``y`` to columns that are too small for its penalty."""

    def squares(values: Floats) -> Floats:
        with np.errstate(over="ignore"):
            offsets = values - values.mean(axis=0) if model.fit_intercept else values
            return np.asarray(np.square(offsets).sum(axis=0))

    # The first rows clear most columns, which saves a sweep.
    small = np.flatnonzero(squares(X[:256]) < _SMALL_COLUMN)
    small = small[squares(X[:, small]) < _SMALL_COLUMN]
    if not small.size or not (unit := np.abs(y).max()):
        return
    residual, columns = (y - model.predict(X)) / unit, X[:, small]
    free = ridge_fit(columns, residual, 0, fit_intercept=model.fit_intercept, threads=threads)
    left = squares(residual - free.predict(columns))
    gain = squares(residual) - left
    # Any k columns explain about k rows' worth of noise. This allows four deviations more.
    used = np.count_nonzero(free.weights)
    beyond_chance = gain * (len(X) - used - 1) > left * (used + 4 * np.sqrt(2 * used) + 4)
    if beyond_chance and gain > _TOLERATED_LOSS * squares(y / unit) > 0:
        labels = [(model.feature_names or range(model.features))[j] for j in small[:8]]
        raise ValueError(
            f"X has columns that predict y, in units so small that the default alpha of 1 would "
            f"silence them, among {labels}: scale them up, or give alpha (0 suits any units)"
        )
