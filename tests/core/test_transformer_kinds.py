"""Preprocessing against scikit-learn, and the cases where the format's rules are its own."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import datasets, decomposition, feature_selection, impute, preprocessing

X, Y = datasets.load_iris(return_X_y=True)
N, P = X.shape
NEW = X[::5] + np.random.default_rng(0).normal(0, 0.8, (30, P))
FLAG_PAIRS = list(itertools.product([False, True], repeat=2))


def assert_same_transform(model, peer, rows=NEW, *, inverse=True):
    before, expected = rows.copy(), peer.transform(rows)
    assert_allclose(model.transform(rows), expected, atol=1e-13)
    assert_allclose(model.predict(rows), expected.ravel(), atol=1e-13)
    assert model.output_features == expected.shape[1]
    assert not np.shares_memory(model.transform(rows), rows)
    assert_array_equal(rows, before)
    assert hasattr(model, "inverse_transform") == inverse
    if inverse:
        assert_allclose(model.inverse_transform(expected), peer.inverse_transform(expected))


@pytest.mark.parametrize(("with_mean", "with_std"), FLAG_PAIRS)
def test_standard_scaler(with_mean, with_std, stored):
    peer = preprocessing.StandardScaler(with_mean=with_mean, with_std=with_std).fit(X)
    model = stored("STANDARD_SCALER", with_mean, with_std, P, N, X.mean(0), X.std(0), X.var(0))
    assert_same_transform(model, peer)


@pytest.mark.parametrize("clip", [False, True])
def test_min_max_scaler(clip, stored):
    peer = preprocessing.MinMaxScaler((-1, 2), clip=clip).fit(X)
    fitted = peer.data_min_, peer.data_max_, peer.data_range_, peer.scale_, peer.min_
    model = stored("MIN_MAX_SCALER", -1.0, 2.0, clip, P, *fitted)
    assert_same_transform(model, peer)
    assert_allclose(model.inverse_transform(NEW), peer.inverse_transform(NEW))


@pytest.mark.parametrize("whiten", [False, True])
def test_pca(whiten, stored):
    peer = decomposition.PCA(2, whiten=whiten).fit(X)
    fitted = X.var(0, ddof=1).sum(), peer.mean_, peer.explained_variance_, peer.components_
    model = stored("PCA", 2, P, whiten, *fitted)
    assert_same_transform(model, peer)
    assert_allclose(model.explained_variance_ratio, peer.explained_variance_ratio_)


def test_pca_of_constant_data(stored):
    model = stored("PCA", 1, 1, True, 0.0, 5.0, 0.0, 1.0)
    assert_allclose(model.transform([[7]]), [[2e6]])
    assert model.explained_variance_ratio == [0]


def test_imputer(stored):
    gaps = np.where(NEW > 5, np.nan, NEW)
    peer = impute.SimpleImputer(strategy="median").fit(X)
    model = stored("SIMPLE_IMPUTER", 1, 0.0, P, peer.statistics_)
    assert_same_transform(model, peer, gaps, inverse=False)
    assert_array_equal(model.transform(np.ma.masked_greater(NEW, 5)), peer.transform(gaps))
    frame = pytest.importorskip("pandas").DataFrame(gaps).astype("Float64")
    assert_array_equal(model.transform(frame), peer.transform(gaps))


def test_selection(stored):
    peer = feature_selection.SelectKBest(k=3).fit(X, Y)
    columns = peer.get_support(indices=True).tolist()
    model = stored("SELECT_K_BEST", 3, 0, P, peer.scores_, *columns)
    assert_same_transform(model, peer, inverse=False)
    model = stored("SELECT_K_BEST", 2, 0, 3, [np.inf, np.nan, 1], 2, 0)
    assert model.transform([[4, 5, 6]]).tolist() == [[6, 4]]


@pytest.mark.parametrize(("interaction_only", "bias"), FLAG_PAIRS)
@pytest.mark.parametrize(("degree", "features"), [(1, 4), (3, 4), (6, 3), (30, 1), (25, 2)])
def test_polynomial(degree, features, interaction_only, bias, stored):
    rows = NEW[:, :features]
    peer = preprocessing.PolynomialFeatures(
        degree, interaction_only=interaction_only, include_bias=bias
    )
    model = stored("POLYNOMIAL_FEATURES", degree, interaction_only, bias, features)
    assert_same_transform(model, peer.fit(rows), rows, inverse=False)


@pytest.mark.parametrize("encode", ["ordinal", "onehot-dense"])
def test_bins(encode, stored):
    peer = preprocessing.KBinsDiscretizer(5, encode=encode, strategy="uniform", subsample=None)
    edges = np.stack(peer.fit(X).bin_edges_)
    model = stored("KBINS_DISCRETIZER", 5, 0, int(encode != "ordinal"), P, edges)
    assert_same_transform(model, peer, np.r_[NEW, edges.T])


def test_bins_with_equal_or_falling_edges(stored):
    below = np.nextafter(1, 0)
    model = stored("KBINS_DISCRETIZER", 4, 1, 0, 2, [2] * 5, [0, 1, below, 3, 5])
    assert model.transform([[2, below], [1.9, 1]]).tolist() == [[3, 0], [0, 2]]
    indices = [[0, index] for index in (-7, np.nextafter(0.5, 0), 2.5, 1e300)]
    assert model.inverse_transform(indices)[:, 1].tolist() == [0.5, 0.5, 4, 4]


def test_one_hot(stored):
    rows = np.c_[Y, np.round(X[:, 0])]
    peer = preprocessing.OneHotEncoder(sparse_output=False).fit(rows)
    first, second = peer.categories_
    model = stored("ONE_HOT_ENCODER", 0, 2, 8, True, 3, first, True, 5, second, 0, 3, 8)
    assert_same_transform(model, peer, rows)
    with pytest.raises(ValueError, match=r"column 0 of X must hold one of .* got -0.0 in row 1"):
        model.transform([[0.0, 5], [-0.0, 5]])


def test_one_hot_copies_other_columns_and_can_ignore_unknown_values(stored):
    model = stored("ONE_HOT_ENCODER", 1, 2, 4, False, 0, True, 3, [-0.0, 0.0, 2], 0, 1, 4)
    encoded = model.transform([[0.5, -0.0], [7, 0.0], [-1, 9]])
    assert encoded.tolist() == [[0.5, 1, 0, 0], [7, 0, 1, 0], [-1, 0, 0, 0]]
    assert (
        str(model.inverse_transform(encoded).tolist()) == "[[0.5, -0.0], [7.0, 0.0], [-1.0, nan]]"
    )


def test_numeric_labels(stored):
    labels = np.round(X[:, 0]) - 6.5
    peer = preprocessing.LabelEncoder().fit(labels)
    model = stored("LABEL_ENCODER", 5, peer.classes_, -1)
    assert_array_equal(model.transform(labels), peer.transform(labels))
    assert_array_equal(model.inverse_transform(model.transform(labels[:, None])), labels[:, None])
    assert model.inverse_transform([1 + 1e-10]) == [-1.5]
    for index in (-1, 5, 0.5):
        with pytest.raises(ValueError, match=rf"whole numbers from 0 to 4, got {index}.* row 1"):
            model.inverse_transform([0, index])
    with pytest.raises(ValueError, match=r"known labels, got 9\.0 in row 1"):
        model.transform([0.5, 9])
    with pytest.raises(RuntimeError, match="fitted on strings"):
        model.inverse_transform_strings([0])
    assert stored("LABEL_ENCODER", 2, [-0.0, 0.0], 0).transform([0.0, -0.0]).tolist() == [1, 0]


def test_string_labels_keep_their_stored_order(stored):
    strings = ["cat", "\U0001f600", "\ufb01"]  # By UTF-16 code unit, which is not Python's order.
    model = stored("LABEL_ENCODER", 3, [0, 1, 2], 3, *strings)
    assert model.transform(strings[::-1]).tolist() == [2, 1, 0]
    assert model.transform([[2], [0]]).tolist() == [[2], [0]]
    assert model.inverse_transform_strings([0, 1, 2]).tolist() == strings
    with pytest.raises(ValueError, match="known labels, got 'dog' in row 1"):
        model.transform(["cat", "dog"])
