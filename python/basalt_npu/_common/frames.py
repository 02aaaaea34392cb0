"""Reading the numbers and the column names of data frames, without depending on pandas."""

import reprlib
import sys
from collections.abc import Collection, Hashable
from typing import Any

import numpy as np


def from_pandas(name: str, value: Any, *, allow_missing: bool = False) -> Any:
    """Convert a pandas frame, series, index or array to NumPy. Anything else is returned as it is.

    ``np.asarray`` gives an array of objects where a frame mixes booleans with numbers or has
    nullable columns. This gives the columns' common dtype.

    Args:
        name: The argument's name, for errors.
        value: What the caller gave.
        allow_missing: Whether a missing value becomes NaN, and not a ``ValueError``. Where all
            columns hold plain NumPy numbers, NaN is always left to the caller's own checks.
    """
    pandas = sys.modules.get("pandas")  # Whoever has a frame has imported it.
    if pandas is None or not isinstance(
        value, (pandas.DataFrame, pandas.Series, pandas.Index, pandas.api.extensions.ExtensionArray)
    ):
        return value
    frame = pandas.DataFrame(value)
    if all(isinstance(dtype, np.dtype) and dtype.kind in "iuf" for dtype in frame.dtypes):
        return np.asarray(value)

    missing = frame.isna().to_numpy()
    if missing.any() and not allow_missing:
        row, column = np.unravel_index(missing.argmax(), missing.shape)
        raise ValueError(
            f"{name} must have no missing values, "
            f"got one in row {frame.index[row]}, column {frame.columns[column]}"
        )

    types = []
    for label, series in frame.items():
        # The values of a categorical or object column may well be numbers.
        dtype = np.asarray(series.dropna().infer_objects()).dtype
        if dtype.kind not in "biuf":
            raise TypeError(f"{name} must hold real numbers, got {series.dtype} in column {label}")
        types.append(dtype)
    if missing.any():
        return frame.astype("Float64").to_numpy(np.float64, na_value=np.nan).reshape(value.shape)
    return frame.to_numpy(np.result_type(*types)).reshape(value.shape)


def column_names(value: object) -> tuple[Hashable, ...] | None:
    """The labels of a frame's columns, as pandas and polars give them. An array has None."""
    columns = getattr(value, "columns", None)
    return tuple(columns) if isinstance(columns, Collection) else None


def require_columns(name: str, value: object, expected: tuple[Hashable, ...] | None) -> None:
    """Refuse a frame whose columns are not ``expected``, in that order.

    The numbers that pandas gives to unnamed columns count only against the same in another order.
    """
    names = column_names(value)
    # A wrong count of columns is left to the check of the shape.
    if names is None or expected is None or names == expected or len(names) != len(expected):
        return
    if tuple(range(len(names))) in (names, expected) and set(names) != set(expected):
        return
    at = next(j for j, pair in enumerate(zip(names, expected, strict=True)) if pair[0] != pair[1])
    raise ValueError(
        f"{name} must have the columns {reprlib.repr(list(expected))} in that order, "
        f"got {names[at]!r} in place of {expected[at]!r}: select them by name"
    )
