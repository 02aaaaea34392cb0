import pickle

import numpy as np
import pytest
from sklearn import cluster, ensemble, linear_model, naive_bayes, tree

from basalt_npu._common.frames import from_pandas
from basalt_npu.core import Matrix, Ridge, from_sklearn, kernels, load_model, save_model

pd = pytest.importorskip("pandas")

VALUES = [[1, 0.5], [0, 2.5], [1, 4.0], [0, 3.0]]
FIRST_COLUMNS = [
    "bool",
    "boolean",
    "Int64",
    "UInt8",
    "Float32",
    "category",
    "object",
    "Sparse[int]",
]


def frame(dtype):
    return (
        pd.DataFrame(VALUES, columns=["flag", "size"]).astype({"flag": int}).astype({"flag": dtype})
    )


@pytest.mark.parametrize("dtype", FIRST_COLUMNS)
def test_a_frame_of_mixed_columns_gives_the_result_of_its_numbers(dtype):
    X, y = frame(dtype), pd.Series([1, 2, 4, 3], dtype="Int64")
    expected = kernels.ridge_fit(VALUES, [1, 2, 4, 3])
    assert np.array_equal(kernels.ridge_fit(X, y).predict(X), expected.predict(VALUES))
    assert Matrix.from_rows(X).numpy().tolist() == VALUES


@pytest.mark.parametrize("dtype", ["boolean", "Int64", "Float32", "category", "object"])
def test_a_missing_value_is_named_or_becomes_nan(dtype):
    X = frame(dtype).set_axis(list("abcd"))
    X.loc["c", "flag"] = pd.NA
    with pytest.raises(ValueError, match=r"X must have no missing values, .* row c, column flag"):
        kernels.kmeans_fit(X, 2)
    expected = np.array(VALUES)
    expected[2, 0] = np.nan
    np.testing.assert_array_equal(from_pandas("X", X, allow_missing=True), expected, strict=True)


@pytest.mark.parametrize("column", [["1", "2", "3", "4"], pd.date_range("2020", periods=4)])
def test_a_column_that_holds_no_numbers_is_named(column):
    with pytest.raises(TypeError, match=r"X must hold real numbers, got .* in column when"):
        kernels.kmeans_fit(frame("bool").assign(when=column), 2)


@pytest.mark.parametrize("kind", [pd.Series, pd.Index, pd.array])
def test_nullable_integers_stay_exact(kind):
    assert from_pandas("y", kind([2**60 + 1, 3], dtype="Int64")).tolist() == [2**60 + 1, 3]


def converted(kind, **options):
    return lambda X, y: from_sklearn(kind(**options).fit(X, y))


FITS = {
    "ridge": kernels.ridge_fit,
    "naive Bayes": kernels.gaussian_nb_fit,
    "k-means": lambda X, y: kernels.kmeans_fit(X, 2),
    "their ridge": converted(linear_model.Ridge),
    "their naive Bayes": converted(naive_bayes.GaussianNB),
    "their k-means": converted(cluster.KMeans, n_clusters=2),
    "their tree": converted(tree.DecisionTreeClassifier),
    "their forest": converted(ensemble.RandomForestClassifier, n_estimators=2),
    "their regression forest": converted(ensemble.ExtraTreesRegressor, n_estimators=2),
}


@pytest.mark.parametrize("fit", FITS.values(), ids=FITS)
def test_a_model_keeps_its_columns_names_and_checks_them(fit, path):
    X = frame("int")
    model = pickle.loads(pickle.dumps(fit(X, [0, 1, 1, 0])))
    assert model.feature_names == ("flag", "size")
    for unnamed in (VALUES, pd.DataFrame(VALUES)):
        assert np.array_equal(model.predict(unnamed), model.predict(X))
    methods = [name for name in dir(model) if name.startswith(("predict", "transform"))]
    if getattr(model, "classes", ...) is None:
        methods = ["predict"]
    for method in methods:
        with pytest.raises(ValueError, match="got 'size' in place of 'flag'"):
            getattr(model, method)(X[["size", "flag"]])
        with pytest.raises(ValueError, match="got 'mass' in place of 'size'"):
            getattr(model, method)(X.rename(columns={"size": "mass"}))
    save_model(path, model)
    assert load_model(path).feature_names is None


def test_numbered_columns_are_checked_for_their_order():
    X = pd.DataFrame(VALUES)
    model = kernels.ridge_fit(X, [1, 2, 4, 3])
    assert np.array_equal(model.predict(frame("int")), model.predict(X))
    with pytest.raises(ValueError, match="got 1 in place of 0"):
        model.predict(X[[1, 0]])


def test_centres_in_a_frame_must_have_the_columns_of_the_rows():
    X = frame("int")
    swapped = X[["size", "flag"]][:2]
    with pytest.raises(ValueError, match="X must have the columns"):
        kernels.kmeans_assign(X, swapped)
    with pytest.raises(ValueError, match="init must have the columns"):
        kernels.kmeans_fit(X, 2, init=swapped)
    with pytest.raises(ValueError, match="one name for each of the 2 features, got 1"):
        Ridge([1, 2], feature_names=["flag"])
