"""Transformers between values and the categories or bins that they fall in."""

from collections.abc import Iterator

import numpy as np
import numpy.typing as npt

from .. import _args, _labels
from .._args import Floats, Indices
from .._decoded import DecodedModel, Transformer
from .._dispatch import built_in
from .._fields import Fields
from .._kind import ModelKind


@built_in
class OneHotEncoder(Transformer):
    """Replaces each categorical column by one column for each category, and copies the others.

    Attributes:
        handle_unknown: An unknown value is an ``"error"``, or with ``"ignore"`` gives zeros.
        categories: For each column, its categories, or None if it is not categorical.
    """

    kind = ModelKind.ONE_HOT_ENCODER

    def _read(self, fields: Fields) -> None:
        self.handle_unknown = fields.option("handle_unknown", ("error", "ignore"))
        self.features = fields.count("features", item_bytes=9)
        self.output_features = fields.count("output_features")
        self.categories = tuple(_read_categories(fields) for _ in range(self.features))
        starts = np.array([0, *(block.stop for _, block in self._blocks())])
        stored = fields.get_ints(self.features + 1)
        if not np.array_equal(stored, starts) or starts[-1] != self.output_features:
            raise ValueError(
                f"the categories need blocks that start at {starts[:-1]} and end at {starts[-1]}, "
                f"got {stored} and a width of {self.output_features}"
            )

    def transform(self, X: npt.ArrayLike) -> Floats:
        """Shape (rows, output_features). A category must match exactly: -0.0 is not 0.0."""
        X = self._rows(X)
        result = np.zeros((len(X), self.output_features))
        for j, (categories, block) in enumerate(self._blocks()):
            if categories is None:
                result[:, block.start] = X[:, j]
                continue
            places = _labels.find(categories, X[:, j])
            known = places >= 0
            if self.handle_unknown == "error" and not known.all():
                row = known.argmin()
                raise ValueError(
                    f"column {j} of X must hold one of {categories}, got {X[row, j]} in row {row}"
                )
            result[known, block.start + places[known]] = 1
        return result

    def inverse_transform(self, X: npt.ArrayLike) -> Floats:
        """For each block, the category of its first largest entry; NaN if none is above 0."""
        X = self._transformed_rows(X)
        result = np.full((len(X), self.features), np.nan)
        for j, (categories, block) in enumerate(self._blocks()):
            if categories is None:
                result[:, j] = X[:, block.start]
            elif categories.size:
                hot = X[:, block].max(axis=1) > 0
                result[hot, j] = categories[X[hot, block].argmax(axis=1)]
        return result

    def _blocks(self) -> Iterator[tuple[Floats | None, slice]]:
        """Each input column's categories, and its place among the output columns."""
        end = 0
        for categories in self.categories:
            start, end = end, end + (1 if categories is None else categories.size)
            yield categories, slice(start, end)


def _read_categories(fields: Fields) -> Floats | None:
    if fields.flag():
        return fields.array("categories", fields.count("a column's category count", 0))
    fields.count("the category count of a column that is not categorical", 0, 0)
    return None


@built_in
class LabelEncoder(DecodedModel):
    """Numbers labels from 0. It takes shape (rows,) or (rows, 1), and returns the same shape.

    Attributes:
        classes: The labels, ascending; 0, 1, 2 and so on if it was fitted on strings.
        strings: Those strings, or an empty tuple.
    """

    kind = ModelKind.LABEL_ENCODER
    features = output_features = 1

    def _read(self, fields: Fields) -> None:
        size = fields.count("the class count")
        self.classes = _labels.class_table("classes", fields.array("classes", size))
        strings = fields.get_int()
        if strings > 0 and strings != size:
            raise ValueError(f"{size} classes need as many strings or none, got {strings}")
        self.strings = tuple(fields.text("a label") for _ in range(strings))

    def transform(self, X: npt.ArrayLike) -> Floats:
        """Each label's index in ``classes``, or each string's in ``strings``."""
        labels = np.asarray(X, object) if self.strings else None
        if labels is not None and any(isinstance(label, str) for label in labels.flat):
            index = {string: place for place, string in enumerate(self.strings)}
            places = np.reshape([index.get(label, -1) for label in labels.flat], labels.shape)
            _column(places)
        else:
            labels = _column(X)
            places = _labels.find(self.classes, labels)
        if places.min() < 0:
            row = int(places.argmin())
            raise ValueError(f"X must hold known labels, got {labels.item(row)!r} in row {row}")
        return places.astype(np.float64)

    def inverse_transform(self, X: npt.ArrayLike) -> Floats:
        """The entry of ``classes`` at each index."""
        return self.classes[self._indices(X)]

    def inverse_transform_strings(self, X: npt.ArrayLike) -> npt.NDArray[np.object_]:
        """The entry of ``strings`` at each index."""
        if not self.strings:
            raise RuntimeError("inverse_transform_strings needs an encoder fitted on strings")
        return np.array(self.strings, object)[self._indices(X)]

    def _indices(self, X: npt.ArrayLike) -> Indices:
        values = _column(X)
        whole: Floats = np.rint(values)
        good = (np.abs(values - whole) <= 1e-9) & (whole >= 0) & (whole < self.classes.size)
        if not good.all():
            row = int(good.argmin())
            raise ValueError(
                f"X must hold whole numbers from 0 to {self.classes.size - 1}, "
                f"got {values.item(row)} in row {row}"
            )
        return whole.astype(np.int64)


def _column(X: npt.ArrayLike) -> Floats:
    values = _args.floats("X", X)
    _args.require_matrix("X", values[:, None] if values.ndim == 1 else values, 1)
    return _args.all_finite("X", values)


@built_in
class KBinsDiscretizer(Transformer):
    """Replaces each value by its bin.

    Attributes:
        edges: Shape (features, bins + 1). A value on an edge falls in the bin above it.
        encode: ``"ordinal"`` gives the bin's index, and ``"onehot_dense"`` a column for each bin.
    """

    kind = ModelKind.KBINS_DISCRETIZER

    def _read(self, fields: Fields) -> None:
        self.bins = fields.count("bins", 2)
        self.strategy = fields.option("strategy", ("uniform", "quantile", "kmeans"))
        self.encode = fields.option("encode", ("ordinal", "onehot_dense"))
        self.features = fields.count("features")
        self.edges = fields.array("edges", self.features, self.bins + 1)
        self.output_features = self.features * (1 if self.encode == "ordinal" else self.bins)

    def transform(self, X: npt.ArrayLike) -> Floats:
        """Shape (rows, output_features). Values beyond the edges fall in the outer bins."""
        X = self._rows(X)
        # On tied data an edge can lie an ulp below the one before it. The running maximum is
        # sorted, and first exceeds a value at the same edge.
        inner = np.maximum.accumulate(self.edges[:, 1:-1], axis=1)
        bins = np.column_stack(
            [edges.searchsorted(column, "right") for edges, column in zip(inner, X.T, strict=True)]
        )
        if self.encode == "ordinal":
            return bins.astype(np.float64)
        result = np.zeros((len(X), self.output_features))
        np.put_along_axis(result, bins + self.bins * np.arange(self.features), 1, axis=1)
        return result

    def inverse_transform(self, X: npt.ArrayLike) -> Floats:
        """The midpoint of each bin. An index is rounded half up, and kept within the bins."""
        X = self._transformed_rows(X)
        if self.encode == "ordinal":
            whole, fraction = np.divmod(X.clip(0, self.bins - 1), 1)
            bins = whole.astype(np.int64) + (fraction >= 0.5)
        else:
            bins = X.reshape(len(X), self.features, self.bins).argmax(axis=2)
        midpoints = self.edges[:, :-1] / 2 + self.edges[:, 1:] / 2
        return midpoints[np.arange(self.features), bins]
