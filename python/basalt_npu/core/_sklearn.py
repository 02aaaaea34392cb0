"""Converting scikit-learn's fitted models."""

from functools import partial
from typing import Any

import numpy as np

from ._args import Floats
from ._kmeans import KMeans
from ._labels import class_table
from ._model import Names
from ._naive_bayes import GaussianNaiveBayes
from ._ridge import Ridge
from ._tree_models import DecisionTree, RandomForest
from ._trees import Trees

# A file holds finite numbers only. This log prior stands for a class that is never predicted.
_LOG_OF_ZERO = -1e300


def from_sklearn(
    estimator: object, *, hard_vote: bool = False
) -> DecisionTree | RandomForest | Ridge | KMeans | GaussianNaiveBayes:
    """Convert a fitted tree, random forest, extra trees, ``Ridge``, ``KMeans`` or ``GaussianNB``.

    The result predicts what the estimator does, and keeps its column names.

    Args:
        estimator: With one output, numbers as labels, and no categorical splits.
        hard_vote: Convert a classifier forest even if a leaf holds several classes. scikit-learn
            averages their shares. Here each tree casts one vote, which gives other results.

    Raises:
        ValueError: The model cannot predict the same here.
    """
    try:
        from sklearn import cluster, ensemble, linear_model, naive_bayes, tree
    except ImportError as error:
        raise ImportError(
            "from_sklearn needs scikit-learn: pip install 'basalt-npu[sklearn]'"
        ) from error

    trees = (tree.DecisionTreeClassifier, tree.DecisionTreeRegressor)
    forests = (
        ensemble.RandomForestClassifier,
        ensemble.RandomForestRegressor,
        ensemble.ExtraTreesClassifier,
        ensemble.ExtraTreesRegressor,
    )
    name = type(estimator).__name__
    for classes, fitted_attribute, convert in (
        (trees, "tree_", _tree),
        (forests, "estimators_", partial(_forest, hard_vote=hard_vote)),
        (linear_model.Ridge, "coef_", _ridge),
        (cluster.KMeans, "cluster_centers_", _kmeans),
        (naive_bayes.GaussianNB, "theta_", _naive_bayes),
    ):
        if isinstance(estimator, classes):
            if not hasattr(estimator, fitted_attribute):
                raise ValueError(f"estimator must be fitted, got an unfitted {name}")
            return convert(estimator, getattr(estimator, "feature_names_in_", None))
    raise TypeError(
        f"estimator must be a scikit-learn tree, forest, Ridge, KMeans or GaussianNB, got {name}"
    )


def _ridge(source: Any, names: Names) -> Ridge:
    weights = np.atleast_2d(source.coef_)
    _require_one_output(len(weights))
    intercept, alpha = np.ravel(source.intercept_)[0], np.ravel(source.alpha)[0]
    return Ridge(
        weights[0], intercept, alpha=alpha, fit_intercept=source.fit_intercept, feature_names=names
    )


def _kmeans(source: Any, names: Names) -> KMeans:
    return KMeans(source.cluster_centers_, source.inertia_, source.n_iter_, feature_names=names)


def _naive_bayes(source: Any, names: Names) -> GaussianNaiveBayes:
    with np.errstate(divide="ignore"):
        log_priors = np.maximum(np.log(source.class_prior_, dtype=np.float64), _LOG_OF_ZERO)
    return GaussianNaiveBayes(
        _classes(source), source.theta_, source.var_, log_priors, feature_names=names
    )


def _tree(source: Any, names: Names) -> DecisionTree:
    classes = _tree_classes(source)
    return DecisionTree(
        _convert(source.tree_, classes), source.n_features_in_, classes, feature_names=names
    )


def _forest(source: Any, names: Names, hard_vote: bool) -> RandomForest:
    classes = _tree_classes(source)  # The forest's table: its trees know classes only by index.
    if classes is not None and not hard_vote:
        _require_pure_leaves(source)
    trees = Trees.concatenate(_convert(member.tree_, classes) for member in source.estimators_)
    return RandomForest(trees, source.n_features_in_, classes, feature_names=names)


def _tree_classes(source: Any) -> Floats | None:
    _require_one_output(source.n_outputs_)
    # After scikit-learn 1.9, a node can split by a set of categories in place of a threshold.
    parts = (source, *getattr(source, "estimators_", ()))
    if any(np.any(getattr(part, "is_categorical_", None)) for part in parts):
        raise ValueError(
            "estimator must split on thresholds alone, got categorical features: "
            "encode them as numbers and fit again"
        )
    return _classes(source) if hasattr(source, "classes_") else None


def _classes(source: Any) -> Floats:
    return class_table("estimator.classes_", source.classes_)


def _require_one_output(outputs: int) -> None:
    if outputs != 1:
        raise ValueError(f"estimator must have one output, got {outputs}")


def _require_pure_leaves(forest: Any) -> None:
    for index, member in enumerate(forest.estimators_):
        shares = member.tree_.value[member.tree_.children_left < 0, 0]
        if (np.count_nonzero(shares, axis=1) > 1).any():
            raise ValueError(
                f"estimator must have one class in each leaf, got several in tree {index}: "
                "scikit-learn averages their shares, and a leaf here holds one label. "
                "Pass hard_vote=True to accept other probabilities and labels"
            )


def _convert(tree: Any, classes: Floats | None) -> Trees:
    leaf = tree.children_left < 0
    outputs = tree.value[:, 0]
    value = outputs[:, 0] if classes is None else classes[outputs.argmax(axis=1)]
    return Trees(
        feature=np.where(leaf, -1, tree.feature),
        threshold=np.where(leaf, 0.0, _float64_thresholds(tree.threshold)),
        left=tree.children_left,
        right=tree.children_right,
        value=np.where(leaf, value, 0.0),
    )


def _float64_thresholds(thresholds: Floats) -> Floats:
    """For each threshold t, the largest float64 x with ``float32(x) <= t``.

    scikit-learn rounds a row to float32 before it compares. Moving the threshold to the rounding
    boundary sends every float64 the same way without that step.
    """
    with np.errstate(over="ignore"):
        nearest = thresholds.astype(np.float32)
        below = np.where(nearest > thresholds, np.nextafter(nearest, np.float32(-np.inf)), nearest)
        middle = (below.astype(np.float64) + np.nextafter(below, np.float32(np.inf))) / 2
        edge = np.where(middle.astype(np.float32) == below, middle, np.nextafter(middle, -np.inf))
    # A split of missing values from all others has an infinite threshold.
    capped: Floats = np.minimum(edge, np.finfo(np.float64).max)
    return capped
