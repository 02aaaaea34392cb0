"""Decision trees as flat node arrays, and the kernels that walk them."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import numpy.typing as npt

from basalt_sim.common import scalars

from . import _args, _native
from ._args import INT32_MAX, Floats, Ints
from ._labels import find_leaves
from ._model import Immutable

FIELDS = ("feature", "threshold", "left", "right", "value")


class Trees(Immutable):
    """One or more binary trees, checked and laid out for prediction.

    The five arrays have an entry for each node. A row starts at a tree's first node, goes to
    ``left`` where ``x[feature] <= threshold`` and to ``right`` otherwise, and takes the ``value``
    of the first node whose ``feature`` is negative. Children count from the start of their own
    tree. Each node must be reached by exactly one path, so a cycle is a ``ValueError``.

    Args:
        offsets: Where each tree starts, then the number of nodes. The default is a single tree.

    Example:
        >>> stump = Trees([0, -1, -1], [0.5, 0, 0], [1, -1, -1], [2, -1, -1], [0, 10, 20])
        >>> forest_predict([[0.0], [1.0]], Trees.concatenate([stump, stump]), scale=0.5)
        array([10., 20.])
    """

    def __init__(
        self,
        feature: npt.ArrayLike,
        threshold: npt.ArrayLike,
        left: npt.ArrayLike,
        right: npt.ArrayLike,
        value: npt.ArrayLike,
        offsets: npt.ArrayLike | None = None,
    ) -> None:
        # A file knows only -1 as the mark of a leaf.
        marked: Ints = np.maximum(_args.integer_vector("feature", feature, np.int32), -1)
        self.feature = _args.frozen(marked)
        size = scalars.integer("the number of nodes", marked.size, 1)
        self.threshold = _args.frozen(_args.vector("threshold", threshold, size))
        self.left = _args.frozen(_args.integer_vector("left", left, np.int32, size))
        self.right = _args.frozen(_args.integer_vector("right", right, np.int32, size))
        self.value = _args.frozen(_args.vector("value", value, size))
        starts = _args.integer_vector(
            "offsets", [0, size] if offsets is None else offsets, np.int64
        )
        if starts.size < 2 or starts[0] or starts[-1] != size or (starts[1:] <= starts[:-1]).any():
            raise ValueError(f"offsets must rise from 0 to the {size} nodes, got {starts}")
        self.offsets = _args.frozen(starts)
        # For the kernels below, and no part of the public interface.
        self.walker = _Walker(
            self.feature, self.threshold, self.left, self.right, self.value, self.offsets
        )

    @classmethod
    def concatenate(cls, parts: Iterable["Trees"]) -> "Trees":
        """Join the trees of all ``parts``, in order."""
        parts = [scalars.instance("each part", part, Trees) for part in parts]
        scalars.integer("the number of parts", len(parts), 1)
        sizes = np.concatenate([[0], *(np.diff(part.offsets) for part in parts)])
        joined = {name: np.concatenate([getattr(part, name) for part in parts]) for name in FIELDS}
        return cls(**joined, offsets=sizes.cumsum())

    def __len__(self) -> int:
        return self.offsets.size - 1

    def __getitem__(self, index: int) -> "Trees":
        """One tree. A negative index counts from the end."""
        index = scalars.integer("index", index)
        if not -len(self) <= index < len(self):
            raise IndexError(f"index must be in [{-len(self)}, {len(self)}), got {index}")
        begin, end = self.offsets[index % len(self) :][:2]
        return Trees(*(getattr(self, name)[begin:end] for name in FIELDS))

    def __iter__(self) -> Iterator["Trees"]:
        return (self[index] for index in range(len(self)))

    def __reduce__(self) -> tuple[Any, ...]:
        return Trees, (*(getattr(self, name) for name in FIELDS), self.offsets)

    def __repr__(self) -> str:
        return f"<Trees trees={len(self)} nodes={self.feature.size}>"


class _Walker:
    """The native layout of some trees, which the kernels walk."""

    def __init__(self, *arrays: npt.NDArray[Any]) -> None:
        self.forest = _native.Forest(*arrays)
        self._latest: dict[bytes, Ints] = {}

    def label_indices(self, labels: Floats) -> Ints:
        """Each native node's place in ``labels``, or -1.

        The latest answer is kept: it takes time for every node, which a vote on a few rows should
        not pay again.
        """
        key = labels.tobytes()
        indices = self._latest.get(key)
        if indices is None:
            indices = find_leaves(labels, self.forest.values()).astype(np.int32)
            self._latest = {key: indices}
        return indices


def covering_features(trees: Trees, features: int) -> int:
    """A count of features that includes every column that the trees use."""
    features = scalars.integer("features", features, 1, INT32_MAX)
    if (last := trees.feature.max()) >= features:
        raise ValueError(f"features must cover column {last}, which a tree uses, got {features}")
    return features


def forest_predict(
    X: npt.ArrayLike,
    trees: Trees,
    *,
    scale: float = 1.0,
    base: npt.ArrayLike = 0.0,
    threads: int | None = None,
) -> Floats:
    """Add ``scale`` times each tree's leaf value to ``base``, in tree order.

    Args:
        X: Shape (rows, features).
        trees: The trees to walk.
        scale: A learning rate, or one over the number of trees.
        base: One number, or one for each row. It is not changed.
        threads: Changes the time taken, never the result.
    """
    X = _rows(X, trees)
    base = _args.floats("base", base)
    base = _args.vector("base", base if base.ndim else np.full(len(X), base), len(X))
    return trees.walker.forest.predict(
        X,
        _args.all_finite("base", base),
        scalars.finite("scale", scale),
        _args.thread_count(threads),
    )


def forest_vote(
    X: npt.ArrayLike,
    trees: Trees,
    labels: npt.ArrayLike,
    *,
    scale: float = 1.0,
    threads: int | None = None,
) -> Floats:
    """Count the trees whose leaf value equals each label, times ``scale``: shape (rows, labels).

    A leaf that matches no label casts no vote.
    """
    X = _rows(X, trees)
    labels = _args.labels("labels", labels)
    scalars.integer("the number of labels", labels.size, 1)
    scale = scalars.finite("scale", scale)
    indices = trees.walker.label_indices(labels)
    votes = trees.walker.forest.vote(X, indices, labels.size, _args.thread_count(threads))
    votes *= scale
    return votes.reshape(len(X), labels.size)


def _rows(X: npt.ArrayLike, trees: Trees) -> Floats:
    X = _args.matrix("X", X)
    needed = scalars.instance("trees", trees, Trees).walker.forest.columns()
    if X.shape[1] < needed:
        raise ValueError(f"X needs the {needed} columns that the trees use, got shape {X.shape}")
    return _args.all_finite("X", X)
