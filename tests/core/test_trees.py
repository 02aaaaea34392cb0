import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import datasets, ensemble, tree

from basalt_npu.core import (
    DecisionTree,
    HistogramGradientBoosting,
    RandomForest,
    Trees,
    from_sklearn,
    kernels,
    load_model,
    save_model,
)
from support.core_models import CASES, ROWS, A, B, doubles, ints, joined, nodes, stump

EXAMPLE = Path(__file__).parents[2] / "examples" / "boosted_trees.py"


def with_edge_rows(X, peer):
    """Add rows on and beside the thresholds, where rounding to float32 decides the way."""
    rows = [X]
    for node in np.flatnonzero(peer.tree_.feature >= 0)[:12]:
        threshold = peer.tree_.threshold[node]
        near = np.float32(threshold)
        sides = np.float64(np.nextafter(near, np.float32([-np.inf, np.inf])))
        points = np.r_[threshold, (sides + near) / 2]
        for value in np.r_[points, np.nextafter(points, np.inf), np.nextafter(points, -np.inf)]:
            rows.append(X[::10].copy())
            rows[-1][:, peer.tree_.feature[node]] = value
    return np.concatenate(rows)


@pytest.mark.parametrize(
    ("peer", "load"),
    [
        (tree.DecisionTreeClassifier(random_state=0), datasets.load_breast_cancer),
        (tree.DecisionTreeClassifier(max_leaf_nodes=20, random_state=0), datasets.load_digits),
        (tree.DecisionTreeClassifier(ccp_alpha=1, random_state=0), datasets.load_iris),
        (tree.DecisionTreeRegressor(random_state=0), datasets.load_diabetes),
        (tree.ExtraTreeRegressor(random_state=0), datasets.load_diabetes),
    ],
)
def test_a_converted_tree_predicts_exactly_as_in_sklearn(peer, load, tmp_path):
    X, y = load(return_X_y=True)
    peer.fit(X, 3 * y - 5)
    save_model(tmp_path / "tree.bsl", from_sklearn(peer))
    X = with_edge_rows(X, peer)
    assert_array_equal(load_model(tmp_path / "tree.bsl").predict(X), peer.predict(X))


def test_a_tree_that_split_on_missing_values_converts():
    peer = tree.DecisionTreeRegressor().fit([[0], [1], [np.nan], [np.nan]], [0, 0, 5, 5])
    X = [[-1e38], [0.5], [3e38]]
    assert_array_equal(from_sklearn(peer).predict(X), peer.predict(X))


@pytest.mark.parametrize("kind", [ensemble.RandomForestRegressor, ensemble.ExtraTreesRegressor])
def test_a_regression_forest_matches_sklearn(kind):
    X, y = datasets.load_diabetes(return_X_y=True)
    peer = kind(9, random_state=0).fit(X[:300], y[:300])
    model = from_sklearn(peer)
    assert_allclose(model.predict(X), peer.predict(X), rtol=1e-14)
    for ours, theirs in zip(model.trees, peer.estimators_, strict=True):
        assert_array_equal(kernels.forest_predict(X, ours), theirs.predict(X))
    with pytest.raises(RuntimeError, match="needs a classifier"):
        model.predict_probability(X)


@pytest.mark.parametrize("kind", [ensemble.RandomForestClassifier, ensemble.ExtraTreesClassifier])
@pytest.mark.parametrize("depth", [4, None])
def test_a_forest_counts_the_votes_of_sklearns_trees(kind, depth):
    X, y = datasets.load_digits(return_X_y=True)
    peer = kind(8, max_depth=depth, random_state=0).fit(X[:500], 7 - 2 * y[:500])
    shares = np.mean([np.eye(10)[member.predict(X).astype(int)] for member in peer.estimators_], 0)
    model = from_sklearn(peer, hard_vote=True)
    assert_array_equal(model.predict_probability(X), shares)
    assert_array_equal(model.predict(X), peer.classes_[shares.argmax(axis=1)])
    if depth is None:  # Pure leaves, with which the two ways to vote agree.
        assert_array_equal(from_sklearn(peer).predict(X), peer.predict(X))
        assert_array_equal(from_sklearn(peer).predict_probability(X), peer.predict_proba(X))
    else:
        with pytest.raises(ValueError, match=r"one class in each leaf, .* hard_vote=True"):
            from_sklearn(peer)


@pytest.mark.parametrize("kind", [tree.DecisionTreeClassifier, ensemble.RandomForestRegressor])
def test_categorical_splits_are_refused(kind):
    peer = kind().fit([[0, 1], [1, 2]], [0, 1])
    peer.is_categorical_ = None
    assert from_sklearn(peer).features == 2
    getattr(peer, "estimators_", [peer])[-1].is_categorical_ = np.array([False, True])
    with pytest.raises(ValueError, match="got categorical features"):
        from_sklearn(peer)


def test_boosted_trees_predict_as_sklearns_do():
    X, y = datasets.load_breast_cancer(return_X_y=True)
    peer = ensemble.GradientBoostingClassifier(n_estimators=8, random_state=0).fit(X, y)
    model = HistogramGradientBoosting(
        Trees.concatenate(from_sklearn(member).tree for member in peer.estimators_[:, 0]),
        X.shape[1],
        base_score=np.log(y.mean() / (1 - y.mean())),
        objective="logistic",
    )
    assert_allclose(model.predict_raw(X), peer.decision_function(X), atol=1e-14)
    assert_allclose(model.predict_probability(X), peer.predict_proba(X)[:, 1], rtol=1e-13)
    assert_array_equal(model.predict(X), peer.predict(X))
    with pytest.raises(RuntimeError, match="logistic"):
        CASES["boosted_regressor"][0].predict_probability(ROWS)


def test_conversion_refuses_what_a_file_cannot_hold(monkeypatch):
    with pytest.raises(TypeError, match="got IsolationForest"):
        from_sklearn(ensemble.IsolationForest())
    with pytest.raises(ValueError, match="unfitted"):
        from_sklearn(ensemble.RandomForestRegressor())
    with pytest.raises(ValueError, match="one output, got 2"):
        from_sklearn(tree.DecisionTreeRegressor().fit(ROWS, ROWS))
    with pytest.raises(TypeError, match="classes_ must be an array of real numbers"):
        from_sklearn(tree.DecisionTreeClassifier().fit(ROWS, ["1", "2", "1"]))
    monkeypatch.setitem(sys.modules, "sklearn", None)
    with pytest.raises(ImportError, match=r"basalt-npu\[sklearn\]"):
        from_sklearn(None)


def test_prediction_adds_to_a_base_that_it_leaves_alone():
    base = np.array([10.0, 20, 30])
    assert kernels.forest_predict(ROWS, joined(A, B), scale=2, base=base).tolist() == [6, 48, 42]
    assert base.tolist() == [10, 20, 30]


def test_votes_follow_the_labels_given_and_skip_the_rest():
    trees = joined(A, B)
    assert kernels.forest_vote(ROWS, trees, [7, 3, -1]).tolist() == [
        [0, 0, 2],
        [2, 0, 0],
        [1, 0, 1],
    ]
    assert kernels.forest_vote(ROWS, trees, [-1], scale=0.5).tolist() == [[1], [0], [0.5]]


def test_a_very_deep_tree():
    depth = 50_000
    node = np.arange(2 * depth + 1)
    inner = (node % 2 == 0) & (node < 2 * depth)
    chain = Trees(np.where(inner, 0, -7), node, node + 1, node + 2, node)
    assert chain.feature.min() == -1
    assert kernels.forest_predict([[0], [9], [1e9]], chain[-1]).tolist() == [1, 11, 2 * depth]


@settings(max_examples=200)
@given(st.data())
def test_any_wiring_is_refused_or_walks_as_written(data):
    size = data.draw(st.sampled_from([1, 3, 5, 7]))
    number = [0, *data.draw(st.permutations(range(1, size)))]
    feature, left, right = np.full((3, size), -1)
    for i in range(size // 2):
        at = number[i]
        feature[at], left[at], right[at] = i, number[2 * i + 1], number[2 * i + 2]
    sound = data.draw(st.booleans())
    if not sound:
        array = data.draw(st.sampled_from([feature, left, right]))
        array[data.draw(st.integers(0, size - 1))] = data.draw(st.integers(-1, size))
    try:
        trees = Trees(feature, np.zeros(size), left, right, np.arange(size))
    except ValueError:
        assert not sound
        return
    X = np.random.default_rng(0).integers(2, size=(11, 8))
    for row, leaf in zip(X, kernels.forest_predict(X, trees), strict=True):
        node = 0
        for _ in range(size):
            if feature[node] >= 0:
                node = left[node] if row[feature[node]] <= 0 else right[node]
        assert (leaf, feature[node]) == (node, -1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Trees([0, 0, -1], A[1], [1, 0, -1], [2, 2, -1], A[4]), "node 0 of tree 0 is reac"),
        (lambda: Trees(*A[:3], [1, -1, -1], A[4]), "shared child"),
        (lambda: Trees([-1, 0, 0], *A[1:]), "node 1 of tree 0 cannot be reached"),
        (lambda: Trees(*A[:4], [1, 2]), r"value needs shape \(3,\)"),
        (lambda: Trees(*A[:2], [2**32 + 1, 0, 0], *A[3:]), "each entry of left"),
        (lambda: Trees(*A, offsets=[0, 0, 3]), "offsets must rise"),
        (lambda: Trees(*A, offsets=[0, 4]), "offsets must rise"),
        (lambda: Trees(*A, offsets=[0, 2, 3]), r"children in \[0, 2\)"),
        (lambda: Trees([], [], [], [], []), "number of nodes"),
        (lambda: Trees.concatenate([]), "number of parts"),
        (lambda: kernels.forest_predict([[1]], Trees(*B)), "X needs the 2 columns"),
        (lambda: kernels.forest_predict(ROWS, Trees(*B), base=[1]), r"base needs shape \(3,\)"),
        (lambda: kernels.forest_vote(ROWS, Trees(*B), []), "number of labels"),
        (lambda: DecisionTree(joined(A, B), 2), "one tree, got 2"),
        (lambda: RandomForest(joined(A, B), 2, [7]), "one of the classes, got -1"),
        (lambda: HistogramGradientBoosting(Trees(*A), 1, objective="hinge"), "objective"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(str(EXAMPLE))


def test_the_example_stores_a_good_model(example, tmp_path, capsys):
    example["main"]([str(tmp_path / "boosted.bsl")])
    assert len(load_model(tmp_path / "boosted.bsl", HistogramGradientBoosting).trees) == 100
    assert float(capsys.readouterr().out.split()[-1]) > 0.9


@pytest.mark.parametrize("objective", ["squared_error", "logistic"])
def test_the_example_grows_the_trees_that_sklearn_grows(example, objective):
    X, y = datasets.load_breast_cancer(return_X_y=True)
    ours = example["train"](X, y, objective, rounds=5, max_depth=2)
    settings = {"max_iter": 5, "max_depth": 2, "min_samples_leaf": 10, "l2_regularization": 1}
    # Given the bins as its data, scikit-learn has the same splits to choose from.
    bins = kernels.bin_features(X).bins
    if objective == "logistic":
        raw = ensemble.HistGradientBoostingClassifier(**settings).fit(bins, y).decision_function
    else:
        raw = ensemble.HistGradientBoostingRegressor(**settings).fit(bins, y).predict
    assert_allclose(ours.predict_raw(X), raw(bins), atol=1e-6)  # Its gradients are float32.


def test_both_zeros_can_be_labels(stored):
    head = ints(2, 0, 2) + doubles(-0.0, 0.0)
    tree_payload = head + nodes(*stump(0, 0.5, -0.0, 0.0))
    forest = stored("RANDOM_FOREST", 0, 2, 2, [-0.0, 0.0], 1, tree_payload)
    bayes = stored("GAUSSIAN_NAIVE_BAYES", 2, 2, [-0.0, 0.0], [0.5, 3, 1, 3], [1] * 4, [-1, -1])
    for model in (stored("DECISION_TREE", tree_payload), forest, bayes):
        assert np.signbit(model.predict(ROWS)).tolist() == [True, False, False]
    assert forest.predict_probability(ROWS).tolist() == [[1, 0], [0, 1], [0, 1]]


def test_a_leaf_of_either_zero_votes_for_a_tables_only_zero():
    forest = RandomForest(Trees(*stump(0, 0.5, -0.0, 1)), 2, [0.0, 1])
    assert forest.predict_probability(ROWS).tolist() == [[1, 0], [0, 1], [0, 1]]
