"""The node arrays of trees within a payload."""

import itertools
from collections.abc import Callable

import numpy as np

from ._errors import ModelFormatException
from ._stream import ModelReader, ModelWriter, read_count
from ._trees import FIELDS, Trees

MAX_NODES = 10_000_000
MAX_TREES = 100_000

_DTYPES = dict(zip(FIELDS, map(np.dtype, (">i4", ">f8", ">i4", ">i4", ">f8")), strict=True))


def write_trees(writer: ModelWriter, trees: Trees, head: bytes = b"") -> None:
    """Write each tree after a copy of ``head``."""
    largest = np.diff(trees.offsets).max()
    if len(trees) > MAX_TREES or largest > MAX_NODES:
        raise ModelFormatException(
            f"a file holds at most {MAX_TREES} trees of {MAX_NODES} nodes, "
            f"got {len(trees)} of up to {largest}"
        )
    arrays = [getattr(trees, name).astype(dtype) for name, dtype in _DTYPES.items()]
    for start, stop in itertools.pairwise(trees.offsets.tolist()):
        writer.put_bytes(head).put_int(stop - start)
        for array in arrays:
            writer.put_bytes(array[start:stop].data)


def read_trees(
    reader: ModelReader, count: int, read_head: Callable[[], None] = lambda: None
) -> Trees:
    """Read ``count`` trees, calling ``read_head`` before each."""
    # Bytes are gathered for all trees and decoded once. With objects for each tree, a file of many
    # tiny trees would take many times its size in memory.
    columns = {name: bytearray() for name in FIELDS}
    offsets = [0]
    for _ in range(count):
        read_head()
        nodes = read_count(reader, "a tree's node count", 1, MAX_NODES)
        for name, dtype in _DTYPES.items():
            columns[name] += reader.get_bytes(nodes * dtype.itemsize)
        offsets.append(offsets[-1] + nodes)
    arrays = {name: np.frombuffer(columns[name], dtype) for name, dtype in _DTYPES.items()}
    if (lowest := arrays["feature"].min()) < -1:
        raise ModelFormatException(f"a node's feature must be at least -1, got {lowest}")
    return Trees(**arrays, offsets=offsets)
