"""Checks of single arguments. Each returns the plain value, or raises an error that names it."""

import math
import numbers
import operator
import reprlib
from typing import Any, TypeVar

_T = TypeVar("_T")


def instance(name: str, value: object, kind: type[_T]) -> _T:
    """An instance of ``kind``."""
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be of type {kind.__name__}, got {type(value).__name__}")
    return value


def integer(
    name: str,
    value: Any,
    low: float = -math.inf,
    high: float = math.inf,
    *,
    allow_bool: bool = False,
) -> int:
    """An integer from ``low`` to ``high``, both included."""
    try:
        result = operator.index(value)
    except TypeError:
        result = None
    if result is None or (isinstance(value, bool) and not allow_bool):
        raise TypeError(f"{name} must be an integer, got {reprlib.repr(value)}")
    if not low <= result <= high:
        expected = f"at least {low}" if high == math.inf else f"from {low} to {high}"
        raise ValueError(f"{name} must be {expected}, got {result}")
    return result


def number(name: str, value: Any, *, allow_bool: bool = False) -> float:
    """A real number, which may be infinite or NaN."""
    if type(value) is float:  # The usual case, which the test for numbers.Real would slow down.
        return value
    if not isinstance(value, numbers.Real) or (isinstance(value, bool) and not allow_bool):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    return float(value)
