"""Compares results with expected ones, and points at the first element that is wrong."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

import numpy as np

from basalt_sim.contract import Array


class Verdict(NamedTuple):
    """The result of one comparison. For a failure, ``detail`` says what went wrong."""

    word: Literal["exact", "close", "MISMATCH", "ERROR", "MISSING"]
    detail: str = ""

    @property
    def passed(self) -> bool:
        return self.word in ("exact", "close")


@np.errstate(invalid="ignore")
def judge(
    got: Mapping[str, Array], want: Mapping[str, Array], bounds: Mapping[str, Array] | None = None
) -> Verdict:
    """Compare arrays by name, bit for bit, with any NaN equal to any other.

    With ``bounds``, each finite element may also differ by as much as its bound.
    """
    verdict = Verdict("exact")
    for name, b in want.items():
        a = got[name]
        if (a.dtype, a.shape) != (b.dtype, b.shape):
            return Verdict("MISMATCH", f"{name} is {a.dtype} {a.shape}, not {b.dtype} {b.shape}")
        wrong = (_bits(a) != _bits(b)) & ~(np.isnan(a) & np.isnan(b))
        if bounds is not None and wrong.any():
            verdict = Verdict("close")
            error = abs(a.astype(np.float64) - b.astype(np.float64))
            wrong &= ~(np.isfinite(b) & (error <= bounds[name]))
        if wrong.any():
            at = tuple(np.argwhere(wrong)[0].tolist())
            return Verdict(
                "MISMATCH",
                f"{name}: {wrong.sum()} of {a.size} differ; first at {list(at)}: got "
                f"{a[at]!s} ({_bits(a)[at]:#x}), want {b[at]!s} ({_bits(b)[at]:#x})",
            )
    return verdict


def _bits(values: Array) -> Array:
    return values.view(f"u{values.itemsize}")
