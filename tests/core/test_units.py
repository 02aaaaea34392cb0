"""A fit with its defaults does not depend on the data's units, or says why it cannot be made."""

from fractions import Fraction

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import datasets, linear_model

from basalt_npu.core import KMeans, kernels


@pytest.mark.parametrize("unit", [2.0**-400, 2.0**-27, 2.0**400])
def test_kmeans_takes_the_same_rounds_in_any_unit(unit):
    X = datasets.load_digits().data
    plain, scaled = kernels.kmeans_fit(X, 10), kernels.kmeans_fit(X * unit, 10)
    assert scaled.iterations == plain.iterations > 5
    assert_array_equal(scaled.centers, plain.centers * unit)


def test_kmeans_refuses_distances_that_underflow():
    X = datasets.load_iris().data * 1e-170
    for call in (lambda: kernels.kmeans_fit(X, 3), lambda: KMeans(X[::50]).predict(X)):
        with pytest.raises(ValueError, match="underflow float64; scale the data up"):
            call()
    assert kernels.kmeans_fit(np.zeros((3, 2)), 2).inertia == 0


def intervals(rows, unit=1.0):
    """Starts and durations, as whole milliseconds since 1970 times ``unit``."""
    rng = np.random.default_rng(0)
    return unit * (1.7e12 + rng.integers(3e10, size=rows)), unit * rng.integers(1000, size=rows)


@pytest.mark.parametrize("alpha", [0, 1, 1e6])
def test_ridge_on_timestamps_is_the_exact_solution(alpha):
    start, took = intervals(200)
    X, y = np.c_[start, start + took], took + np.random.default_rng(1).normal(0, 30, 200)
    exact = np.vectorize(Fraction)(np.c_[X, y])
    exact -= exact.sum(axis=0) / 200
    (a, b, u), (_, d, v), _ = exact.T @ exact + np.eye(3, dtype=object) * int(alpha)
    expected = [float(top / (a * d - b * b)) for top in (d * u - b * v, a * v - b * u)]
    assert_allclose(kernels.ridge_fit(X, y, alpha).weights, expected, rtol=1e-7)


@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize(("rows", "unit"), [(500, 1e-3), (500, 1e6), (200_000, 1)])
def test_ridge_finds_a_duration_between_two_timestamps(rows, unit, fit_intercept):
    start, took = intervals(rows, unit)
    X = np.c_[start, start + took]
    model = kernels.ridge_fit(X, took, fit_intercept=fit_intercept)
    assert np.var(model.predict(X) - took) < 0.01 * np.var(took)


@pytest.mark.parametrize(("rows", "unit"), [(300, 1), (300, 1e-3), (200_000, 1)])
def test_ridge_drops_a_small_column_that_two_large_ones_span(rows, unit):
    (start, took), rng = intervals(rows, unit), np.random.default_rng(1)
    other = rng.normal(size=rows)
    y = took / unit + 100 * other + rng.normal(0, 30, rows)
    peer = linear_model.LinearRegression().fit(small := np.c_[start / 1e9, took, other], y)
    model = kernels.ridge_fit(X := np.c_[start, start + took, took, other], y, 0)
    assert model.weights[2] == 0
    assert_allclose(model.predict(X), peer.predict(small), atol=0.01)


@pytest.mark.parametrize("rows", [50, 100_000])
def test_ridge_drops_the_last_column_of_a_category(rows):
    categories = np.arange(rows) ** 2 % 7 % 3
    X, y = np.eye(3)[categories], np.random.default_rng(0).normal(categories)
    model = kernels.ridge_fit(X, y, 0)
    assert model.weights[2] == 0
    assert_allclose(model.predict(np.eye(3)), y @ X / X.sum(axis=0), atol=1e-12)


def test_ridge_fits_powers_and_more_columns_than_rows():
    t = np.linspace(1, 2, 300)
    powers = t[:, None] ** np.arange(1, 10)
    y = np.polynomial.Chebyshev.basis(9, domain=[1, 2])(t)
    assert_allclose(kernels.ridge_fit(powers, y, 0).predict(powers), y, atol=1e-4)
    wide = np.random.default_rng(0).normal(size=(5, 200))
    model = kernels.ridge_fit(wide, y[:5], 0)
    assert np.flatnonzero(model.weights).tolist() == [0, 1, 2, 3]
    assert_allclose(model.predict(wide), y[:5], atol=1e-12)


@pytest.mark.parametrize("y_unit", [1e-200, 1, 1e200])
@pytest.mark.parametrize("units", [[1e-8, 1e-8], [1, 1e-3]])
def test_ridge_says_when_its_default_penalty_silences_a_column(units, y_unit):
    Z = np.random.default_rng(0).normal(size=(400, 2))
    X, y = Z * units, Z.sum(axis=1) * y_unit
    with pytest.raises(ValueError, match=r"default alpha of 1 would silence them, among \[.*1\]"):
        kernels.ridge_fit(X, y)
    assert abs(kernels.ridge_fit(X, y, 1).weights[1]) * units[1] < 1e-3 * y_unit
    assert_allclose(kernels.ridge_fit(X, y, 0).weights * units, y_unit)


@pytest.mark.parametrize("name", ["diabetes", "breast_cancer", "digits", "wine"])
def test_ridges_default_penalty_suits_ordinary_data(name):
    X, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    X = np.c_[X, np.random.default_rng(0).normal(0, 1e-6, (len(X), 20))]
    expected = linear_model.Ridge(solver="svd").fit(X, y).predict(X)
    assert_allclose(kernels.ridge_fit(X, y).predict(X), expected, atol=1e-8)


@pytest.mark.parametrize("load", [datasets.load_wine, datasets.load_digits])
def test_naive_bayes_does_not_depend_on_any_columns_unit(load):
    X, y = load(return_X_y=True)
    scaled = X * np.logspace(-100, 100, X.shape[1])
    plain = kernels.gaussian_nb_fit(X, y).predict_probability(X)
    assert_allclose(
        kernels.gaussian_nb_fit(scaled, y).predict_probability(scaled), plain, atol=1e-9
    )
    assert np.mean(plain.argmax(axis=1) == y) > 0.8


@pytest.mark.parametrize("level", [0, 0.1, 1e12 / 7])
def test_naive_bayes_ignores_a_column_that_was_constant(level):
    X, y = datasets.load_wine(return_X_y=True)
    model = kernels.gaussian_nb_fit(np.c_[X, np.full(len(X), level)], y)
    expected = kernels.gaussian_nb_fit(X, y).predict_probability(X)
    assert_allclose(model.predict_probability(np.c_[X, 1e15 * y]), expected, atol=1e-10)


def test_naive_bayes_refuses_a_variance_that_underflows():
    with pytest.raises(ValueError, match="column 1 of X underflows"):
        kernels.gaussian_nb_fit([[0, 1e-170], [1, 2e-170]], [0, 1])
