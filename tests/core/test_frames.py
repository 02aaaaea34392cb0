import numpy as np
import pytest

from basalt_npu._common.frames import from_pandas
from basalt_npu.core import Matrix, kernels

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
