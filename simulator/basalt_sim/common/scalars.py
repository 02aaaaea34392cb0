"""Checks of single arguments. Each returns the plain value, or raises an error that names it."""

import math
import numbers
import operator
import reprlib
from typing import Any, TypeVar

_T = TypeVar("_T")

FLOAT32_MAX = (2 - 2.0**-23) * 2.0**127
# The largest float64 that becomes 0 when it is rounded to float32.
FLOAT32_UNDERFLOW = 2.0**-150
# The largest float64 that is still below 1 once it is rounded to float32.
_BELOW_ONE = math.nextafter(1 - 2.0**-25, 0)


def instance(name: str, value: _T, kind: type) -> _T:
    """An instance of ``kind``. torch has classes of our names, so its own are spelt out."""
    if isinstance(value, kind):
        return value
    came, module = type(value).__name__, type(value).__module__
    if came == kind.__name__ or module.partition(".")[0] == "torch":
        came = f"{module}.{came}"
    raise TypeError(f"{name} must be of type {kind.__name__}, got {came}")


def choice(name: str, value: _T, options: tuple[_T, ...]) -> _T:
    """One of ``options``."""
    if value not in options:
        raise ValueError(f"{name} must be one of {options}, got {value!r}")
    return value


def integer(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> int:
    """An integer from ``low`` to ``high``, both included."""
    try:
        result = operator.index(value)
    except TypeError:
        result = None
    if result is None or isinstance(value, bool):
        raise TypeError(f"{name} must be an integer, got {reprlib.repr(value)}")
    if not low <= result <= high:
        expected = f"at least {low}" if high == math.inf else f"from {low} to {high}"
        raise ValueError(f"{name} must be {expected}, got {result}")
    return result


def count(name: str, value: Any) -> int:
    """An integer of at least 1."""
    return integer(name, value, 1)


def position(name: str, value: Any, size: int) -> int:
    """An index in ``[0, size)``. Any other integer is an ``IndexError``."""
    result = integer(name, value)
    if not 0 <= result < size:
        raise IndexError(f"{name} must be in [0, {size}), got {result}")
    return result


def seed(value: Any) -> int:
    """Any integer, wrapped to 64 bits as Java's ``long`` is."""
    return integer("seed", value) % 2**64


def number(name: str, value: Any) -> float:
    """A real number, which may be infinite or NaN."""
    if type(value) is float:  # The usual case, which the test for numbers.Real would slow down.
        return value
    if not isinstance(value, numbers.Real) or isinstance(value, bool):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    return float(value)


def finite(
    name: str, value: Any, *, at_least: float = -math.inf, above: float = -math.inf
) -> float:
    """A finite number within the given bounds."""
    result = number(name, value)
    if not math.isfinite(result):
        raise ValueError(f"{name} must be finite, got {result}")
    if result < at_least:
        raise ValueError(f"{name} must be at least {at_least}, got {result}")
    if result <= above:
        raise ValueError(f"{name} must be above {above}, got {result}")
    return result


def float32(name: str, value: Any) -> float:
    """A number that is finite in float32. The checks below are for float32 arithmetic too."""
    result = number(name, value)
    if not abs(result) <= FLOAT32_MAX:
        raise ValueError(f"{name} must be finite in float32, got {result}")
    return result


def non_negative(name: str, value: Any) -> float:
    """A float32 number of at least 0."""
    result = float32(name, value)
    if result < 0:
        raise ValueError(f"{name} must be non-negative, got {result}")
    return result


def positive(name: str, value: Any) -> float:
    """A float32 number that is still above 0 once it is rounded."""
    result = float32(name, value)
    if result <= 0:
        raise ValueError(f"{name} must be positive, got {result}")
    if result <= FLOAT32_UNDERFLOW:
        raise ValueError(f"{name} must be positive in float32, got {result}, which rounds to 0")
    return result


def zero_or_positive(name: str, value: Any) -> float:
    """Exactly 0, or a float32 number that does not round to 0."""
    return positive(name, value) if non_negative(name, value) else 0.0


def fraction(name: str, value: Any, *, allow_one: bool = False) -> float:
    """A number from 0 that is still below 1 once it is rounded to float32."""
    result = number(name, value)
    if not 0 <= result <= (1 if allow_one else _BELOW_ONE):
        raise ValueError(f"{name} must be in [0, 1{']' if allow_one else ')'}, got {result}")
    return result
