"""Transformers that change each column's values and keep the columns."""

import numpy as np
import numpy.typing as npt

from basalt_npu._common.frames import from_pandas
from basalt_sim.common import scalars

from .. import _args
from .._args import Floats
from .._decoded import Transformer
from .._dispatch import built_in
from .._fields import Fields
from .._kind import ModelKind
from .._numerics import refuses_overflow


@built_in
class StandardScaler(Transformer):
    """Subtracts ``mean`` if ``with_mean``, then divides by ``scale`` if ``with_std``."""

    kind = ModelKind.STANDARD_SCALER

    def _read(self, fields: Fields) -> None:
        self.with_mean, self.with_std = fields.flag(), fields.flag()
        self.features = self.output_features = fields.count("features")
        self.samples = fields.count("samples")
        self.mean = fields.array("mean", self.features, finite=self.with_mean)
        self.scale = fields.array("scale", self.features, finite=self.with_std)
        self.variance = fields.array("variance", self.features, finite=False)
        if self.with_std:
            scalars.finite("each scale", self.scale.min(), above=0)

    @refuses_overflow
    def transform(self, X: npt.ArrayLike) -> Floats:
        """The standardised rows."""
        result = self._rows(X) - (self.mean if self.with_mean else 0.0)
        if self.with_std:
            result /= self.scale
        return result

    @refuses_overflow
    def inverse_transform(self, X: npt.ArrayLike) -> Floats:
        """The rows in their original units."""
        result = self._transformed_rows(X) * (self.scale if self.with_std else 1.0)
        if self.with_mean:
            result += self.mean
        return result


@built_in
class MinMaxScaler(Transformer):
    """Maps each column from ``data_min`` and ``data_max`` to ``low`` and ``high``."""

    kind = ModelKind.MIN_MAX_SCALER

    def _read(self, fields: Fields) -> None:
        self.low = fields.finite("low")
        self.high = fields.finite("high", above=self.low)
        self.clip = fields.flag()
        self.features = self.output_features = fields.count("features")
        self.data_min = fields.array("data_min", self.features, finite=False)
        self.data_max = fields.array("data_max", self.features, finite=False)
        self.data_range = fields.array("data_range", self.features, finite=False)
        self.scale = fields.array("scale", self.features)
        self.offset = fields.array("offset", self.features)

    @refuses_overflow
    def transform(self, X: npt.ArrayLike) -> Floats:
        """``X * scale + offset``, kept from ``low`` to ``high`` if ``clip``."""
        result = self._rows(X) * self.scale + self.offset
        return result.clip(self.low, self.high) if self.clip else result

    @refuses_overflow
    def inverse_transform(self, X: npt.ArrayLike) -> Floats:
        """``(X - offset) / scale``, which is never clipped."""
        return (self._transformed_rows(X) - self.offset) / self.scale


@built_in
class SimpleImputer(Transformer):
    """Fills in missing values with their column's entry of ``statistics``. It has no inverse."""

    kind = ModelKind.SIMPLE_IMPUTER

    def _read(self, fields: Fields) -> None:
        self.strategy = fields.option("strategy", ("mean", "median", "most_frequent", "constant"))
        self.fill_value = fields.finite("fill_value")
        self.features = self.output_features = fields.count("features")
        self.statistics = fields.array("statistics", self.features)

    def transform(self, X: npt.ArrayLike) -> Floats:
        """The rows with NaN, masked entries and pandas' missing values filled in."""
        if isinstance(X, np.ma.MaskedArray):
            X = np.where(X.mask, np.nan, X.data)
        rows = _args.matrix("X", from_pandas("X", X, allow_missing=True), self.features)
        return _args.all_finite("X", np.where(np.isnan(rows), self.statistics, rows))
