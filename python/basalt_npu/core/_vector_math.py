"""Sums, distances and in-place updates of float64 vectors."""

import math

import numpy as np
import numpy.typing as npt

from basalt_sim.common import scalars

from . import _args, _native
from ._args import Floats


class VectorMath:
    """Static vector primitives over NumPy. NaN and infinity propagate.

    An array of several axes, a ``Matrix`` or a ``Tensor`` counts as its elements in row-major
    order. The functions of two ranges take ``length`` entries of each array from its offset; with
    no ``length``, both ranges run to the end and must be equally long.

    Example:
        >>> values = np.array([3.0, 4.0])
        >>> VectorMath.clip_norm(values, 2.5), values.tolist()
        (5.0, [1.5, 2.0])
    """

    def __init__(self) -> None:
        raise TypeError("VectorMath has only static methods, such as VectorMath.dot")

    @staticmethod
    def species_length() -> int:
        """The float64 lanes in a vector of the instruction set that the kernels use here."""
        return _native.lanes()

    @staticmethod
    def dot(
        a: npt.ArrayLike,
        b: npt.ArrayLike,
        *,
        a_offset: int = 0,
        b_offset: int = 0,
        length: int | None = None,
    ) -> float:
        """The sum of the products of two ranges."""
        return float(np.dot(*_ranges(a, a_offset, b, b_offset, length)))

    @staticmethod
    def squared_euclidean(
        a: npt.ArrayLike,
        b: npt.ArrayLike,
        *,
        a_offset: int = 0,
        b_offset: int = 0,
        length: int | None = None,
    ) -> float:
        """The sum of the squared differences of two ranges."""
        return VectorMath.sum_squares(np.subtract(*_ranges(a, a_offset, b, b_offset, length)))

    @staticmethod
    def manhattan(
        a: npt.ArrayLike,
        b: npt.ArrayLike,
        *,
        a_offset: int = 0,
        b_offset: int = 0,
        length: int | None = None,
    ) -> float:
        """The sum of the absolute differences of two ranges."""
        difference = np.subtract(*_ranges(a, a_offset, b, b_offset, length))
        return float(np.abs(difference, out=difference).sum())

    @staticmethod
    def axpy(alpha: float, source: npt.ArrayLike, target: npt.ArrayLike) -> None:
        """``target += alpha * source``. The two may be the same array."""
        alpha = scalars.number("alpha", alpha)
        source, target = _flat("source", source), _args.writable("target", target)
        if source.size != target.size:
            raise ValueError(
                f"source needs as many entries as target ({target.size}), got {source.size}"
            )
        target += (source if alpha == 1 else alpha * source).reshape(target.shape)

    @staticmethod
    def add_into(source: npt.ArrayLike, target: npt.ArrayLike) -> None:
        """``target += source``."""
        VectorMath.axpy(1.0, source, target)

    @staticmethod
    def scale_in_place(values: npt.ArrayLike, factor: float) -> None:
        """``values *= factor``."""
        values = _args.writable("values", values)
        values *= scalars.number("factor", factor)

    @staticmethod
    def sum(values: npt.ArrayLike) -> float:
        """The sum of all values."""
        return float(_flat("values", values).sum())

    @staticmethod
    def sum_squares(values: npt.ArrayLike) -> float:
        """The sum of the squares of all values."""
        values = _flat("values", values)
        return float(np.dot(values, values))

    @staticmethod
    def norm(values: npt.ArrayLike) -> float:
        """The root of ``sum_squares``, also where that overflows or underflows."""
        with np.errstate(over="ignore"):
            norm = math.sqrt(VectorMath.sum_squares(values))
        if not 1e-140 < norm < math.inf and 0 < (unit := VectorMath.max_abs(values)) < math.inf:
            return unit * math.sqrt(VectorMath.sum_squares(_flat("values", values) / unit))
        return norm

    @staticmethod
    def max_abs(values: npt.ArrayLike) -> float:
        """The largest magnitude, or 0 for no values."""
        return float(np.abs(_flat("values", values)).max(initial=0.0))

    @staticmethod
    def clip_norm(values: npt.ArrayLike, limit: float) -> float:
        """Scale ``values`` in place to a norm of at most ``limit``; return the norm they had."""
        values = _args.writable("values", values)
        if not scalars.number("limit", limit) >= 0:
            raise ValueError(f"limit must be at least 0, got {limit}")
        norm = VectorMath.norm(values)
        if norm > limit:
            values *= float(limit) / norm
        return norm


def _flat(name: str, values: npt.ArrayLike) -> Floats:
    return _args.floats(name, values).reshape(-1)


def _ranges(
    a: npt.ArrayLike, a_offset: int, b: npt.ArrayLike, b_offset: int, length: int | None
) -> tuple[Floats, Floats]:
    a, b = _flat("a", a), _flat("b", b)
    a = a[_args.window("a", a.size, a_offset, length)]
    b = b[_args.window("b", b.size, b_offset, length)]
    if a.size != b.size:
        raise ValueError(f"b needs as many entries as a ({a.size}), got {b.size}")
    return a, b
