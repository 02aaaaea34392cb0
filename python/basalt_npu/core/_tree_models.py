"""The fitted models that are made of trees."""

from typing import Literal, get_args

import numpy as np
import numpy.typing as npt

from basalt_sim.common import scalars

from ._args import Floats, Indices
from ._dispatch import built_in
from ._errors import ModelFormatException
from ._kind import ModelKind
from ._labels import class_table, find_leaves
from ._model import Model, Names
from ._numerics import sigmoid
from ._stream import ModelReader, ModelWriter, read_count
from ._tree_codec import MAX_TREES, read_trees, write_trees
from ._trees import Trees, covering_features, forest_predict, forest_vote

# A file stores each of these as its position here.
Algorithm = Literal["xgboost", "lightgbm"]
Objective = Literal["squared_error", "logistic"]
_CLASSIFICATION, _REGRESSION = 0, 1


@built_in
class DecisionTree(Model):
    """One tree.

    Attributes:
        tree: A ``Trees`` of length 1. In a classifier, a leaf's value is the label itself.
        features: The columns of the data.
        classes: The labels, ascending; None for regression.
    """

    kind = ModelKind.DECISION_TREE

    def __init__(
        self,
        tree: Trees,
        features: int,
        classes: npt.ArrayLike | None = None,
        *,
        feature_names: Names = None,
    ) -> None:
        self.tree = scalars.instance("tree", tree, Trees)
        if len(tree) != 1:
            raise ValueError(f"tree must hold one tree, got {len(tree)}")
        self._set_features(covering_features(tree, features), feature_names)
        self.classes = _classes(tree, classes)

    def predict(self, X: npt.ArrayLike, *, threads: int | None = None) -> Floats:
        """The label or value of the leaf that each row reaches."""
        X = self._rows(X)
        # Added to a base of 0.0, the label -0.0 would lose its sign.
        return forest_predict(X, self.tree, base=-0.0, threads=threads)

    def write(self, writer: ModelWriter) -> None:
        """Append this model's payload."""
        write_trees(writer, self.tree, _tree_head(self.features, self.classes))

    @classmethod
    def _read(cls, reader: ModelReader) -> "DecisionTree":
        features, task = read_count(reader, "features"), _read_task(reader)
        classes = _read_classes(reader, task)
        return cls(read_trees(reader, 1), features, classes)

    def __repr__(self) -> str:
        return self._describe(nodes=self.tree.feature.size)


@built_in
class RandomForest(Model):
    """Trees that average their values, or that cast one vote each for a label.

    Attributes:
        trees: In a classifier, a leaf's value is the label itself.
        features: The columns of the data.
        classes: The labels, ascending; None for regression.
    """

    kind = ModelKind.RANDOM_FOREST

    def __init__(
        self,
        trees: Trees,
        features: int,
        classes: npt.ArrayLike | None = None,
        *,
        feature_names: Names = None,
    ) -> None:
        self.trees = scalars.instance("trees", trees, Trees)
        self._set_features(covering_features(trees, features), feature_names)
        self.classes = _classes(trees, classes)

    def predict(self, X: npt.ArrayLike, *, threads: int | None = None) -> Floats:
        """The trees' mean, or the label with the most votes, the first on ties."""
        if self.classes is not None:
            winners: Indices = self.predict_probability(X, threads=threads).argmax(axis=1)
            return self.classes[winners]
        X = self._rows(X)
        return forest_predict(X, self.trees, scale=1 / len(self.trees), threads=threads)

    def predict_probability(self, X: npt.ArrayLike, *, threads: int | None = None) -> Floats:
        """The share of trees that vote for each class, shape (rows, classes)."""
        if self.classes is None:
            raise RuntimeError("predict_probability needs a classifier, got a regression forest")
        X = self._rows(X)
        votes = forest_vote(X, self.trees, self.classes, threads=threads)
        votes /= len(self.trees)
        return votes

    def write(self, writer: ModelWriter) -> None:
        """Append this model's payload."""
        writer.put_int(_task(self.classes)).put_int(self.features)
        _write_classes(writer, self.classes).put_int(len(self.trees))
        write_trees(writer, self.trees, _tree_head(self.features, self.classes))

    @classmethod
    def _read(cls, reader: ModelReader) -> "RandomForest":
        task, features = _read_task(reader), read_count(reader, "features")
        classes = _read_classes(reader, task)
        head = _tree_head(features, classes)

        def read_head() -> None:
            if reader.get_bytes(len(head)) != head:
                raise ModelFormatException(
                    "a tree's features, task or classes are not its forest's"
                )

        count = read_count(reader, "the tree count", 1, MAX_TREES)
        return cls(read_trees(reader, count, read_head), features, classes)

    def __repr__(self) -> str:
        return self._describe(trees=len(self.trees))


@built_in
class HistogramGradientBoosting(Model):
    """Boosted trees, whose raw score is ``base_score + Σ learning_rate · leaf``.

    Attributes:
        trees: With leaves not yet scaled by the learning rate.
        features: The columns of the data.
        objective: ``"squared_error"`` predicts the raw score. ``"logistic"`` takes it as the log
            odds of label 1 against label 0.
        algorithm: Records how the trees grew: depth first (``"xgboost"``) or best leaf first
            (``"lightgbm"``). It plays no part in prediction.
    """

    kind = ModelKind.HISTOGRAM_BOOSTING

    def __init__(
        self,
        trees: Trees,
        features: int,
        *,
        learning_rate: float = 0.1,
        base_score: float = 0.0,
        objective: Objective = "squared_error",
        algorithm: Algorithm = "xgboost",
        feature_names: Names = None,
    ) -> None:
        self.trees = scalars.instance("trees", trees, Trees)
        self._set_features(covering_features(trees, features), feature_names)
        self.learning_rate = scalars.finite("learning_rate", learning_rate, above=0)
        self.base_score = scalars.finite("base_score", base_score)
        self.objective: Objective = scalars.choice("objective", objective, get_args(Objective))
        self.algorithm: Algorithm = scalars.choice("algorithm", algorithm, get_args(Algorithm))

    def predict(self, X: npt.ArrayLike, *, threads: int | None = None) -> Floats:
        """The raw score; if logistic, 1.0 where the probability is at least a half, else 0.0."""
        if self.objective == "logistic":
            return (self.predict_probability(X, threads=threads) >= 0.5).astype(np.float64)
        return self.predict_raw(X, threads=threads)

    def predict_raw(self, X: npt.ArrayLike, *, threads: int | None = None) -> Floats:
        """``base_score + Σ learning_rate · leaf`` for each row."""
        X = self._rows(X)
        return forest_predict(
            X, self.trees, scale=self.learning_rate, base=self.base_score, threads=threads
        )

    def predict_probability(self, X: npt.ArrayLike, *, threads: int | None = None) -> Floats:
        """The probability of label 1: one value a row."""
        if self.objective != "logistic":
            raise RuntimeError(
                f"predict_probability needs the logistic objective, got {self.objective}"
            )
        return sigmoid(self.predict_raw(X, threads=threads))

    def write(self, writer: ModelWriter) -> None:
        """Append this model's payload."""
        writer.put_int(get_args(Algorithm).index(self.algorithm))
        writer.put_int(get_args(Objective).index(self.objective))
        writer.put_double(self.learning_rate).put_double(self.base_score)
        write_trees(writer.put_int(self.features).put_int(len(self.trees)), self.trees)

    @classmethod
    def _read(cls, reader: ModelReader) -> "HistogramGradientBoosting":
        algorithm = get_args(Algorithm)[read_count(reader, "the algorithm", 0, 1)]
        objective = get_args(Objective)[read_count(reader, "the objective", 0, 1)]
        learning_rate, base_score = reader.get_double(), reader.get_double()
        features = read_count(reader, "features")
        return cls(
            read_trees(reader, read_count(reader, "the tree count", 1, MAX_TREES)),
            features,
            learning_rate=learning_rate,
            base_score=base_score,
            objective=objective,
            algorithm=algorithm,
        )

    def __repr__(self) -> str:
        return self._describe(trees=len(self.trees), objective=self.objective)


def _classes(trees: Trees, classes: npt.ArrayLike | None) -> Floats | None:
    if classes is None:
        return None
    table = class_table("classes", classes)
    leaves = trees.value[trees.feature < 0]
    strays = leaves[find_leaves(table, leaves) < 0]
    if strays.size:
        raise ValueError(f"each leaf's value must be one of the classes, got {strays[0]}")
    return table


def _task(classes: Floats | None) -> int:
    return _REGRESSION if classes is None else _CLASSIFICATION


def _read_task(reader: ModelReader) -> int:
    return read_count(reader, "the task", _CLASSIFICATION, _REGRESSION)


def _write_classes(writer: ModelWriter, classes: Floats | None) -> ModelWriter:
    if classes is None:
        return writer.put_int(0)
    return writer.put_int(classes.size).put_doubles(classes)


def _read_classes(reader: ModelReader, task: int) -> Floats | None:
    if task == _REGRESSION:
        read_count(reader, "a regressor's class count", 0, 0)
        return None
    return reader.get_doubles(read_count(reader, "a classifier's class count"))


def _tree_head(features: int, classes: Floats | None) -> bytes:
    """What precedes a tree's nodes, alone or in a forest. The forest's own order differs."""
    writer = ModelWriter().put_int(features).put_int(_task(classes))
    return _write_classes(writer, classes).to_byte_array()
