"""Converting scikit-learn's other models. Its trees are tested with the tree kernels."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import cluster, datasets, linear_model, naive_bayes

from basalt_npu.core import from_sklearn, load_model, save_model

X, Y = datasets.load_iris(return_X_y=True)


@pytest.fixture
def converted(path):
    def through_a_file(estimator):
        save_model(path, from_sklearn(estimator))
        return load_model(path)

    return through_a_file


@pytest.mark.parametrize("y", [Y, Y[:, None]], ids=["vector", "column"])
@pytest.mark.parametrize(("alpha", "fit_intercept"), [(2, True), (np.array([2.0]), False)])
def test_ridge(alpha, fit_intercept, y, converted):
    peer = linear_model.Ridge(alpha, fit_intercept=fit_intercept).fit(X, y)
    model = converted(peer)
    assert_allclose(model.predict(X), peer.predict(X).ravel(), atol=1e-13)
    assert (model.alpha, model.fit_intercept) == (2, fit_intercept)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_kmeans(dtype, converted):
    peer = cluster.KMeans(4, n_init=1, random_state=0).fit(X.astype(dtype))
    model = converted(peer)
    assert_array_equal(model.predict(X), peer.labels_)
    assert (model.inertia, model.iterations) == (peer.inertia_, peer.n_iter_)


@pytest.mark.filterwarnings("ignore:divide by zero:RuntimeWarning:sklearn")
@pytest.mark.parametrize("priors", [None, [0.5, 0, 0.5]])
def test_naive_bayes(priors, converted):
    peer = naive_bayes.GaussianNB(priors=priors, var_smoothing=0.01).fit(X, 3 * Y - 1)
    model = converted(peer)
    assert_array_equal(model.predict(X), peer.predict(X))
    assert_allclose(model.predict_probability(X), peer.predict_proba(X), atol=1e-13)


def test_what_a_file_cannot_hold_is_refused():
    for estimator in (linear_model.Ridge(), cluster.KMeans(), naive_bayes.GaussianNB()):
        with pytest.raises(ValueError, match=f"an unfitted {type(estimator).__name__}"):
            from_sklearn(estimator)
    with pytest.raises(ValueError, match="one output, got 4"):
        from_sklearn(linear_model.Ridge().fit(X, X))
    with pytest.raises(TypeError, match="got RidgeClassifier"):
        from_sklearn(linear_model.RidgeClassifier().fit(X, Y))
    with pytest.raises(TypeError, match="classes_ must be an array of real numbers"):
        from_sklearn(naive_bayes.GaussianNB().fit(X, Y.astype(str)))
