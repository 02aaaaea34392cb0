"""Tables of numeric labels. As in Java's ordered sets, -0.0 is a label of its own, before 0.0."""

import numpy as np
import numpy.typing as npt

from . import _args
from ._args import Floats, Indices


def class_table(name: str, value: npt.ArrayLike) -> Floats:
    """A read-only table of distinct labels in ascending order."""
    table = _args.labels(name, value)
    keys = _keys(table)
    if table.size == 0 or (keys[1:] <= keys[:-1]).any():
        raise ValueError(f"{name} needs distinct labels in ascending order, got {table}")
    return _args.frozen(table)


def find(table: Floats, values: Floats) -> Indices:
    """Each value's first place in ``table``, or -1. The table may be in any order."""
    if table.size == 0:
        return np.full(values.shape, -1)
    keys, wanted = _keys(table), _keys(values)
    order = keys.argsort(kind="stable")
    places = order.take(keys[order].searchsorted(wanted), mode="clip")
    return np.where(keys[places] == wanted, places, -1)


def find_leaves(table: Floats, values: Floats) -> Indices:
    """As ``find``, but a zero of either sign will do where the table has only the other."""
    places = find(table, values)
    zeros = np.flatnonzero(table == 0)
    if zeros.size:
        places[(places < 0) & (values == 0)] = zeros[0]
    return places


def _keys(values: Floats) -> Indices:
    """Integers that are ordered as the values are, with -0.0 below 0.0."""
    bits = values.view(np.int64)
    return np.where(bits < 0, bits ^ np.iinfo(np.int64).max, bits)
