"""Linear, kernel and density models, against scikit-learn and the formulas in plain float64."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import (
    datasets,
    decomposition,
    ensemble,
    kernel_ridge,
    linear_model,
    metrics,
    mixture,
    multiclass,
    neighbors,
    svm,
)

from support.core_models import Allocations, nodes
from support.core_payloads import RBF, SEED, pack

X, Y = datasets.load_iris(return_X_y=True)
N, P = X.shape
NEW = X[::5] + np.random.default_rng(0).normal(0, 0.2, (30, P))
TWO = np.where(Y == 1, 7, -2)
KERNELS = ["linear", "rbf", "poly", "sigmoid"]


def kernel_fields(kernel):
    return pack(KERNELS.index(kernel), 0.02, 2, -0.5)


def kernel_options(kernel):
    return {"kernel": kernel, "gamma": 0.02, "degree": 2, "coef0": -0.5}


def test_linear_regressors(stored):
    peer = linear_model.Lasso(0.01).fit(X, Y)
    fitted = P, peer.intercept_, peer.coef_
    assert_allclose(stored("LASSO", 0.01, 9, 1e-4, *fitted).predict(NEW), peer.predict(NEW))
    # The intercept counts even where the flag says that none was fitted.
    model = stored("LINEAR_REGRESSION", 0.1, 9, 0.0, False, *fitted)
    assert_allclose(model.predict(NEW), peer.predict(NEW))


def test_linear_classifiers(stored):
    peer = linear_model.LogisticRegression().fit(X, TWO > 0)
    model = stored("LOGISTIC_REGRESSION", 0.1, 9, 0.0, P, peer.intercept_, peer.coef_)
    assert_allclose(model.predict_probability(NEW), peer.predict_proba(NEW)[:, 1])
    assert_allclose(model.decision_function(NEW), peer.decision_function(NEW))
    assert_array_equal(model.predict(NEW), peer.predict(NEW))

    peer = svm.LinearSVC(dual=False).fit(X, TWO)
    model = stored("LINEAR_SVM", 0.1, 9, SEED, P, peer.intercept_, peer.classes_, peer.coef_)
    assert_allclose(model.decision_function(NEW), peer.decision_function(NEW))
    assert_array_equal(model.predict(NEW), peer.predict(NEW))


def test_a_score_of_zero_gives_the_second_class(stored):
    assert stored("LOGISTIC_REGRESSION", 0.1, 9, 0.0, 1, 0.0, 1.0).predict([[0]]) == [1]
    assert stored("LINEAR_SVM", 0.1, 9, SEED, 1, 0.0, [3, 4], 1.0).predict([[0]]) == [4]
    no_support = RBF, 1.0, 1e-3, 9, SEED, 1, 2, [3, 4], 1, 5.0, 1, 0.0, 0.0, False
    assert stored("SVC", *no_support).predict([[0]]) == [4]


def svc_fields(kernel, classes, machines):
    coefficients = np.zeros((len(machines), N))
    for row, machine in zip(coefficients, machines, strict=True):
        row[machine.support_] = machine.dual_coef_[0]
    head = pack(kernel_fields(kernel), 1.0, 1e-3, 9, SEED, P, len(classes), classes, N, X)
    return head + pack(len(machines), coefficients, [machine.intercept_ for machine in machines])


@pytest.mark.parametrize("kernel", KERNELS)
def test_svc_of_two_classes(kernel, stored):
    peer = svm.SVC(C=50, **kernel_options(kernel)).fit(X, TWO)
    scores, fields = peer.decision_function(NEW), svc_fields(kernel, peer.classes_, [peer])
    model = stored("SVC", fields, True, -1.5, 0.25)
    assert_allclose(model.decision_function(NEW), scores, atol=1e-9)
    assert_array_equal(model.predict(NEW), peer.predict(NEW))
    second = 1 / (1 + np.exp(-1.5 * scores + 0.25))
    assert_allclose(model.predict_probability(NEW), np.c_[1 - second, second], atol=1e-9)
    with pytest.raises(RuntimeError, match="fitted with probabilities"):
        stored("SVC", fields, False).predict_probability(NEW)


def test_svc_of_more_classes_sets_each_against_the_rest(stored):
    peer = multiclass.OneVsRestClassifier(svm.SVC(C=50, **kernel_options("rbf"))).fit(X, 2 * Y - 1)
    scores, fields = peer.decision_function(NEW), svc_fields("rbf", peer.classes_, peer.estimators_)
    model = stored("SVC", fields, True, [-1, -2, -3], [0.5, 0, -0.5])
    assert_allclose(model.decision_values(NEW), scores, atol=1e-9)
    assert_allclose(model.decision_function(NEW), scores, atol=1e-9)
    assert_array_equal(model.predict(NEW), peer.predict(NEW))
    shares = 1 / (1 + np.exp(scores * [-1, -2, -3] + [0.5, 0, -0.5]))
    assert_allclose(model.predict_probability(NEW), shares / shares.sum(axis=1, keepdims=True))
    assert not stored("SVC", fields, True, [0] * 3, [1e4] * 3).predict_probability(NEW).any()


@pytest.mark.parametrize("kernel", KERNELS[:3])
def test_kernel_ridge(kernel, stored):
    peer = kernel_ridge.KernelRidge(alpha=9, **kernel_options(kernel)).fit(X, Y)
    model = stored("KERNEL_RIDGE", kernel_fields(kernel), 9.0, P, N, X, peer.dual_coef_)
    assert_allclose(model.predict(NEW), peer.predict(NEW), atol=1e-11)


def test_a_gamma_of_zero_is_one_over_the_features(stored):
    peer = kernel_ridge.KernelRidge(kernel="rbf", gamma=1 / P).fit(X, Y)
    model = stored("KERNEL_RIDGE", 1, 0.0, 3, 0.0, 1.0, P, N, X, peer.dual_coef_)
    assert_allclose(model.predict(NEW), peer.predict(NEW), atol=1e-12)


@pytest.mark.parametrize("offsets", [[1e9], [-1e9, 1e9]])
def test_distances_stay_accurate_far_from_the_origin(offsets, stored):
    rows = np.concatenate([X[:20] + offset for offset in offsets])
    new, coefficients = NEW + 1e9, np.cos(np.arange(len(rows)))
    expected = np.exp(-0.5 * ((new[:, None] - rows) ** 2).sum(axis=2)) @ coefficients
    model = stored("KERNEL_RIDGE", RBF, 1.0, P, len(rows), rows, coefficients)
    assert_allclose(model.predict(new), expected, atol=1e-12)


def test_kernel_pca(stored):
    peer = decomposition.KernelPCA(3, kernel="rbf", gamma=0.5, eigen_solver="dense").fit(X)
    gram = metrics.pairwise.rbf_kernel(X, gamma=0.5)
    vectors = (peer.eigenvectors_ / np.sqrt(peer.eigenvalues_)).T
    model = stored(
        "KERNEL_PCA", RBF, 3, P, N, gram.mean(), X, gram.mean(axis=1), peer.eigenvalues_, vectors
    )
    assert_allclose(model.transform(NEW), peer.transform(NEW), atol=1e-12)


def test_gaussian_mixture(stored):
    peer = mixture.GaussianMixture(3, covariance_type="diag", random_state=0).fit(X)
    fitted = peer.weights_, peer.means_, peer.covariances_
    model = stored("GAUSSIAN_MIXTURE", 3, P, True, 9, -np.inf, *fitted)
    assert_allclose(model.score_samples(NEW), peer.score_samples(NEW))
    assert_allclose(model.predict_probability(NEW), peer.predict_proba(NEW), atol=1e-12)
    assert_array_equal(model.predict(NEW), peer.predict(NEW))
    assert_allclose([model.aic(NEW), model.bic(NEW)], [peer.aic(NEW), peer.bic(NEW)])
    assert model.score_samples(NEW[:1] * 1e200) == [-np.inf]


@pytest.mark.parametrize("kernel", ["gaussian", "tophat"])
def test_kernel_density(kernel, stored):
    peer = neighbors.KernelDensity(bandwidth=0.6, kernel=kernel, leaf_size=N).fit(X)
    model = stored("KERNEL_DENSITY", 0.6, int(kernel == "tophat"), P, N, X)
    assert_allclose(model.score_samples(NEW), peer.score_samples(NEW), atol=1e-11)
    assert_array_equal(model.predict(NEW), model.score_samples(NEW))


def test_a_top_hat_includes_its_edge(stored):
    model = stored("KERNEL_DENSITY", 5.0, 1, 2, 3, [[0, 0], [6, 8], [1e3 / 7, 0.1]])
    assert_allclose(model.score_samples([[3, 4], [-9, 0]]), [np.log(2 / 3 / 25 / np.pi), -np.inf])


def test_isolation_forest(stored):
    peer = ensemble.IsolationForest(
        n_estimators=8, max_samples=64, contamination=0.2, random_state=0
    )
    trees = b""
    for tree in (member.tree_ for member in peer.fit(X).estimators_):
        rows = tree.n_node_samples
        unsplit = 2 * (np.log(np.maximum(rows - 1, 1)) + np.euler_gamma) - 2 * (rows - 1) / rows
        lengths = tree.compute_node_depths() - 1 + np.where(rows <= 2, rows - 1, unsplit)
        feature = np.maximum(tree.feature, -1)
        trees += nodes(feature, tree.threshold, tree.children_left, tree.children_right, lengths)
    model = stored("ISOLATION_FOREST", 8, 64, 0.2, SEED, P, 64, 0.5 + peer.offset_, 8, trees)
    assert_allclose(model.anomaly_score(NEW), -peer.score_samples(NEW))
    assert_allclose(model.decision_function(NEW), peer.decision_function(NEW), atol=1e-14)
    assert_array_equal(model.predict(NEW), peer.predict(NEW))


MANY = np.random.default_rng(1).normal(size=(2000, 2))


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        ("SVC", (RBF, 1.0, 0.1, 9, SEED, 2, 2, [0, 1], 2000, MANY, 1, MANY[:, 0], 0.0, False)),
        ("KERNEL_RIDGE", (kernel_fields("poly"), 1.0, 2, 2000, MANY, MANY[:, 0])),
        ("KERNEL_PCA", (RBF, 1, 2, 2000, 0.0, MANY, MANY[:, 0], 1.0, MANY[:, 1])),
        ("KERNEL_DENSITY", (0.5, 0, 2, 2000, MANY)),
        ("KERNEL_DENSITY", (0.5, 1, 2, 2000, MANY)),
    ],
)
def test_kernel_models_never_hold_the_whole_kernel_matrix(kind, fields, stored):
    model, rows = stored(kind, *fields), np.tile(MANY[:100], (50, 1))
    with Allocations() as allocations:
        result = model.predict(rows)
    assert allocations.peak < 16 << 20  # The matrix would take 80 MB.
    assert_allclose(result, np.tile(model.predict(MANY[:100]), 50), rtol=1e-9)
