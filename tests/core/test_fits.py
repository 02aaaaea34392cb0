"""k-means, ridge and naive Bayes, against scikit-learn on its bundled data."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import cluster, datasets, linear_model, naive_bayes

from basalt_npu.core import GaussianNaiveBayes, _native, kernels

REAL = [datasets.load_iris, datasets.load_wine, datasets.load_breast_cancer, datasets.load_digits]
X2 = np.arange(8.0).reshape(4, 2)


@pytest.mark.parametrize("shape", [(1, 1, 1), (5, 3, 2), (7, 1, 9), (66, 13, 4), (131, 33, 21)])
def test_assignment_is_the_plain_sum_of_squares(shape):
    rows, columns, clusters = shape
    rng = np.random.default_rng(0)
    # Far from the origin, where expanding the square would lose every digit.
    X, centers = 1e9 + rng.normal(size=(rows, columns)), 1e9 + rng.normal(size=(clusters, columns))
    distances = ((X[:, None] - centers) ** 2).cumsum(axis=2)[..., -1]
    found = kernels.kmeans_assign(X, centers)
    assert_array_equal(found.assignments, distances.argmin(axis=1))
    assert_array_equal(found.distances, distances.min(axis=1))


def test_assignment_ties_go_to_the_lowest_centre():
    for first in range(11):
        centers = [[5.0]] * first + [[1.0], [-1.0]] * 6
        assert kernels.kmeans_assign([[0.0]], centers).assignments == [first]


@pytest.mark.parametrize("load", REAL)
def test_lloyd_follows_sklearn_from_the_same_start(load):
    X = load().data
    # Off the data's grid, so that no row starts halfway between two centres.
    start = X[:: len(X) // 5][:5] + np.random.default_rng(0).normal(0, 1e-3, (5, X.shape[1]))
    for rounds in (2, 300):
        peer = cluster.KMeans(5, init=start, n_init=1, max_iter=rounds, tol=0).fit(X)
        model = kernels.kmeans_fit(X, 5, init=start, max_iterations=rounds, tolerance=0)
        assert_allclose(model.centers, peer.cluster_centers_, rtol=1e-10, atol=1e-12)
        assert_array_equal(model.predict(X), peer.labels_)
        assert model.iterations == peer.n_iter_
        assert_allclose([model.inertia, model.transform(X).sum()], peer.inertia_, rtol=1e-10)


@pytest.mark.parametrize(
    ("seed", "first", "draw"),
    [(42, 435, 0.6876666536445664), (42 ^ 0x9E3779B97F4A7C15, 279, 0.7694437664417122)],
)
def test_seeding_follows_the_published_draws(seed, first, draw):
    X = np.random.default_rng(0).normal(size=(1000, 3))
    running = ((X - X[first]) ** 2).sum(axis=1).cumsum()
    rows = [first, np.argmax(running >= draw * running[-1])]
    assert _native.kmeans_seed(X, 2, seed, 1).tolist() == rows
    # A seed counts modulo 2^64, so this is also how a negative Java seed arrives.
    seeded = kernels.kmeans_fit(X, 2, seed=seed - 2**64, max_iterations=1)
    started = kernels.kmeans_fit(X, 2, init=X[rows], max_iterations=1)
    assert_array_equal(seeded.centers, started.centers)


@pytest.mark.parametrize(
    ("scale", "offset"), [(1, 0), (0.1, 0), (1, 1e7), (1, 1e9), (1e-160, 0), (1e148, 1e154)]
)
@pytest.mark.parametrize(("columns", "clusters"), [(1, 2), (2, 9), (3, 30), (12, 5)])
def test_shortcuts_give_the_bits_of_a_full_search(columns, clusters, scale, offset):
    # A grid is full of ties. The offsets and scales make estimates cancel, underflow and overflow.
    X = offset + scale * np.random.default_rng(0).integers(12, size=(200, columns))
    centers = np.unique(X, axis=0)[::2][:clusters]
    model = kernels.kmeans_fit(X, clusters, init=centers, tolerance=0)
    for _ in range(model.iterations):
        labels = ((X[:, None] - centers) ** 2).cumsum(axis=2)[..., -1].argmin(axis=1)
        members = [X[labels == c] for c in range(clusters)]
        centers = np.array([rows.cumsum(axis=0)[-1] / len(rows) for rows in members])
    assert_array_equal(model.centers, centers)


def test_restarts_keep_the_best_of_their_derived_seeds():
    X = datasets.load_wine().data
    singles = [kernels.kmeans_fit(X, 7, seed=4 ^ r * 0x9E3779B97F4A7C15) for r in range(6)]
    best = min(singles, key=lambda model: model.inertia)
    assert best is not singles[0]
    assert_array_equal(kernels.kmeans_fit(X, 7, seed=4, restarts=6).centers, best.centers)


def test_tolerance_is_an_absolute_distance():
    X, start = [[0.0], [4.0]], [[0.0]]
    assert kernels.kmeans_fit(X, 1, init=start, tolerance=2).iterations == 1
    assert kernels.kmeans_fit(X, 1, init=start, tolerance=1.99).iterations == 2


def test_empty_clusters_take_the_farthest_rows():
    X = [[0.0], [1.0], [5.0], [9.0]]
    model = kernels.kmeans_fit(X, 3, init=[[0], [100], [200]], max_iterations=1)
    assert model.centers.tolist() == [[0.5], [9], [5]]
    # The farthest row is alone in its cluster, so the empty one stays where it is.
    model = kernels.kmeans_fit(X, 3, init=[[3], [14], [200]], max_iterations=1)
    assert model.centers.tolist() == [[2], [9], [200]]


def test_more_clusters_than_distinct_rows():
    model = kernels.kmeans_fit([[1.0], [2.0]] * 3, 5)
    assert (model.inertia, model.iterations, set(model.centers.flat)) == (0, 1, {1, 2})


@pytest.mark.parametrize("tolerance", [1e-6, 0])
@pytest.mark.parametrize("unit", [1, 1e-9, -1e15 / 3])
@pytest.mark.parametrize(("columns", "clusters"), [(1, 8), (2, 30)])
def test_spare_clusters_settle_though_means_are_rounded(columns, clusters, unit, tolerance):
    for seed in range(5):
        X = unit * np.random.default_rng(seed).choice([0.1, 0.2, 0.3, 0.7, 1.1], (1000, columns))
        model = kernels.kmeans_fit(X, clusters, seed=2 * seed, tolerance=tolerance)
        assert model.iterations <= 8
        assert_allclose(model.centers[model.predict(X)], X, rtol=1e-13)


@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("load", [datasets.load_diabetes, datasets.load_wine, datasets.load_digits])
def test_ridge_matches_sklearn(load, fit_intercept):
    X, y = load(return_X_y=True)
    peer = linear_model.Ridge(0.3, fit_intercept=fit_intercept, solver="svd").fit(X, y)
    model = kernels.ridge_fit(X, y, 0.3, fit_intercept=fit_intercept)
    assert_allclose(model.weights, peer.coef_, rtol=1e-8, atol=1e-10)
    assert_allclose(model.intercept, peer.intercept_, rtol=1e-9)
    assert_allclose(model.predict(X), peer.predict(X), atol=1e-8)
    assert (model.alpha, model.fit_intercept) == (0.3, fit_intercept)


@pytest.mark.parametrize("shape", [(1, 1), (3, 7), (65, 8), (50, 127), (700, 128), (300, 270)])
def test_ridge_at_ragged_sizes_and_far_from_the_origin(shape):
    rng = np.random.default_rng(0)
    X, y = 1e6 + rng.normal(size=shape), rng.normal(size=shape[0])
    centred = X - X.mean(axis=0)
    expected = np.linalg.solve(centred.T @ centred + np.eye(shape[1]), centred.T @ (y - y.mean()))
    assert_allclose(kernels.ridge_fit(X, y).weights, expected, atol=1e-10)


@pytest.mark.parametrize("scale", [1, 1e8])
def test_ridge_without_a_penalty_survives_collinear_columns(scale):
    X, y = datasets.load_diabetes(return_X_y=True)
    expected = linear_model.LinearRegression().fit(X, y).predict(X)
    redundant = scale * np.c_[X[:, :3], X[:, 0], X[:, 1] - X[:, 2] / 3, np.ones(len(X)), X[:, 3:]]
    assert_allclose(kernels.ridge_fit(redundant, y, 0).predict(redundant), expected, rtol=1e-9)


@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize(
    ("unit", "y_unit"),
    [(1e-8, 1), (1e8, 1), (1e-160, 1), (1e-200, 1e-200), (1e200, 1), (1e306, 1e306), (1e90, 1e250)],
)
def test_ridge_without_a_penalty_does_not_depend_on_units(unit, y_unit, fit_intercept):
    rng = np.random.default_rng(0)
    X = rng.normal(1, size=(300, 3))
    y = X @ [1, 2, 3] + rng.normal(size=300)
    peer = linear_model.LinearRegression(fit_intercept=fit_intercept).fit(X, y)
    units = np.array([y_unit, unit, y_unit])
    model = kernels.ridge_fit(X * units, y * y_unit, 0, fit_intercept=fit_intercept)
    assert_allclose(model.weights * (units / y_unit), peer.coef_, rtol=1e-12)
    assert_allclose(model.intercept / y_unit, peer.intercept_, atol=1e-12)


@pytest.mark.parametrize("unit", [1e-8, 1e-150, 1e150])
def test_a_ridge_penalty_scales_with_the_square_of_the_unit(unit):
    X, y = datasets.load_diabetes(return_X_y=True)
    expected = linear_model.Ridge(0.3).fit(X, y).coef_
    assert_allclose(kernels.ridge_fit(X * unit, y, 0.3 * unit**2).weights * unit, expected)


def test_ridge_penalises_a_column_too_small_to_square():
    model = kernels.ridge_fit([[-1e-200], [1e-200]], [-1, 1], alpha=4)
    assert_allclose(model.weights, [0.5e-200])


@pytest.mark.parametrize("level", [0, 0.1, 1e-30 / 3, 1e12 / 7, 1e250 / 7])
def test_a_column_that_is_constant_but_for_rounding_gets_no_weight(level):
    X, y = datasets.load_diabetes(return_X_y=True)
    expected = linear_model.LinearRegression().fit(X, y).coef_
    noisy = level * (1 + X[:, 0]) / (1 + X[:, 0] + X[:, 1] - X[:, 1])
    model = kernels.ridge_fit(np.c_[np.full(len(X), level), noisy, X], y, 0)
    assert_allclose(model.weights, [0, 0, *expected], rtol=1e-10)


def test_ridge_resolves_a_small_spread_far_from_the_origin():
    steps = np.arange(1000.0) % 101
    model = kernels.ridge_fit((2.0**50 / 3 + steps)[:, None], 2 * steps, 0)
    assert_allclose(model.weights, [2], rtol=1e-5)


@pytest.mark.parametrize("load", REAL)
def test_naive_bayes_matches_sklearn(load):
    X, y = load(return_X_y=True)
    largest = max(X[y == label].var(axis=0).max() for label in np.unique(y))
    peer = naive_bayes.GaussianNB(var_smoothing=1e-9 * largest / X.var(axis=0).max()).fit(X, y)
    model = kernels.gaussian_nb_fit(X, y, variance_smoothing=1e-9)
    assert_allclose(model.means, peer.theta_, rtol=1e-12)
    assert_allclose(model.variances, peer.var_, rtol=1e-11)
    assert_array_equal(model.counts, peer.class_count_)
    assert_array_equal(model.predict(X), peer.predict(X))
    joint = model.predict_log_probability(X, normalize=False)
    assert_allclose(joint, peer.predict_joint_log_proba(X), rtol=1e-9)
    assert_allclose(model.predict_log_probability(X), peer.predict_log_proba(X), 1e-9, 1e-10)
    assert_allclose(model.predict_probability(X), peer.predict_proba(X), atol=1e-10)


@pytest.mark.parametrize("labels", [(-1, 2), (0.25, 0.5), (-1e300, 1e300), (3, 2**53), (0, 1e-20)])
def test_any_numbers_serve_as_labels(labels):
    low, high = labels
    model = kernels.gaussian_nb_fit(
        [[1e9 + 1], [0], [1e9 - 1], [2]], [high, low, high, low], variance_smoothing=1e-9
    )
    assert model.classes.tolist() == [low, high]
    assert model.means.tolist() == [[1], [1e9]]
    assert model.variances.tolist() == [[1 + 1e-9]] * 2


def test_constant_data_takes_the_smoothing_as_its_variance():
    model = kernels.gaussian_nb_fit([[3], [4]], [False, True], variance_smoothing=0.25)
    assert model.variances.tolist() == [[0.25], [0.25]]


def test_a_row_beyond_every_class_gets_the_priors():
    model = GaussianNaiveBayes([0, 1], [[0], [1]], [[1], [1]], np.log([0.25, 0.75]))
    assert_allclose(model.predict_probability([[1e200]]), [[0.25, 0.75]])
    assert model.predict([[1e200]]) == [1]


FITS = [
    lambda X: kernels.kmeans_fit(X, 2),
    lambda X: kernels.kmeans_assign(X, [[0, 0]]),
    lambda X: kernels.ridge_fit(X, [1, 2, 3, 4]),
    lambda X: kernels.ridge_fit(X, [1, 2, 3, 4], fit_intercept=False),
    lambda X: kernels.gaussian_nb_fit(X, [0, 0, 1, 1]),
]


@pytest.mark.parametrize("fit", FITS)
def test_non_finite_data_is_reported(fit):
    for bad in (np.nan, np.inf, -np.inf):
        with pytest.raises(ValueError, match=rf"X must be finite, got {bad} at \[2, 1\]"):
            fit(np.where(X2 == 5, bad, X2))


@pytest.mark.parametrize(
    "fit", [*FITS[:2], FITS[-1], lambda X: kernels.ridge_fit(1 / (X + 1e200), X[:, 0], 0)]
)
def test_overflow_is_reported(fit):
    with pytest.raises(ValueError, match="overflows float64"):
        fit(X2 * 1e200)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: kernels.kmeans_fit(X2, 5), "clusters must be from 1 to 4, got 5"),
        (lambda: kernels.kmeans_fit(X2, 0), "clusters"),
        (lambda: kernels.kmeans_fit(X2, 2, restarts=0), "restarts"),
        (lambda: kernels.kmeans_fit(X2, 2, max_iterations=0), "max_iterations"),
        (lambda: kernels.kmeans_fit(X2, 2, tolerance=-1), "tolerance"),
        (lambda: kernels.kmeans_fit(X2, 2, init=X2), r"init needs shape .*\(2, 2\)"),
        (lambda: kernels.kmeans_fit(X2, 4, init=X2, restarts=2), "restarts must be 1"),
        (lambda: kernels.kmeans_fit(X2[0], 1), r"X needs two axes.*\(2,\)"),
        (lambda: kernels.kmeans_fit(np.ma.masked_equal(X2, 5), 1), "masked"),
        (lambda: kernels.kmeans_assign(X2[:0], X2), "neither empty"),
        (lambda: kernels.kmeans_assign(X2, X2.T), "centers needs 2 columns"),
        (lambda: kernels.kmeans_assign(X2, [[0, 0], [0, np.nan]]), "centers must be finite"),
        (lambda: kernels.ridge_fit(X2, [1, 2, 3]), r"y needs shape \(4,\)"),
        (lambda: kernels.ridge_fit(X2, [1, 2, 3, np.inf]), "y must be finite"),
        (lambda: kernels.ridge_fit(X2, X2[:, 0], -1), "alpha must be at least 0"),
        (lambda: kernels.ridge_fit(X2, X2[:, 0], np.nan), "alpha must be finite"),
        (lambda: kernels.gaussian_nb_fit(X2, [0, 1, 0, np.nan]), "y must be finite"),
        (lambda: kernels.gaussian_nb_fit(X2, [0, 1, 0, 2**53 + 1]), "each label in y"),
        (lambda: kernels.gaussian_nb_fit(X2, X2[:, 0], variance_smoothing=0), "above 0"),
        (lambda: GaussianNaiveBayes([0, 1], X2, X2 + 1, [0, 0]), r"means needs shape \(2, 2\)"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
