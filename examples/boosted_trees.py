"""Train boosted trees on the binning and histogram kernels, and store them as a .bsl file.

Run as ``python examples/boosted_trees.py [FILE]``.
"""

import argparse
from dataclasses import dataclass
from typing import Literal

import numpy as np
import numpy.typing as npt

from basalt_npu.core import HistogramGradientBoosting, Trees, kernels, load_model, save_model

Floats = npt.NDArray[np.float64]
Rows = npt.NDArray[np.int64]

MAX_BINS = 64
MIN_LEAF_ROWS = 10
L2 = 1.0


@dataclass
class Node:
    value: float
    feature: int = -1
    threshold: float = 0.0
    left: int = -1
    right: int = -1


def best_split(histogram: kernels.Histogram) -> tuple[int, int] | None:
    """The feature and last left bin with the highest gain, if any split gains."""
    g, h, n = (field.cumsum(axis=1) for field in histogram)
    g_all, h_all, n_all = g[:, -1:], h[:, -1:], n[:, -1:]
    gain = g**2 / (h + L2) + (g_all - g) ** 2 / (h_all - h + L2) - g_all**2 / (h_all + L2)
    gain[(n < MIN_LEAF_ROWS) | (n_all - n < MIN_LEAF_ROWS)] = 0
    return divmod(int(gain.argmax()), MAX_BINS) if gain.max() > 0 else None


def grow_tree(
    session: kernels.HistogramSessionHandle, binning: kernels.Binning, max_depth: int
) -> Trees:
    nodes: list[Node] = []

    def grow(rows: Rows, depth: int) -> int:
        # A node that cannot split needs only its totals, which any one feature gives.
        histogram = session.accumulate(rows, None if depth < max_depth else [0])
        node = Node(-histogram.gradients[0].sum() / (histogram.hessians[0].sum() + L2))
        number = len(nodes)
        nodes.append(node)
        if depth < max_depth and (split := best_split(histogram)):
            node.feature, last_bin = split
            node.threshold = binning.thresholds[node.feature][last_bin]
            goes_left = binning.bins[rows, node.feature] <= last_bin
            node.left = grow(rows[goes_left], depth + 1)
            node.right = grow(rows[~goes_left], depth + 1)
        return number

    grow(np.arange(len(binning.bins)), 0)
    return Trees(**{name: [vars(node)[name] for node in nodes] for name in vars(nodes[0])})


def train(
    X: Floats,
    y: Floats,
    objective: Literal["squared_error", "logistic"] = "squared_error",
    rounds: int = 100,
    learning_rate: float = 0.1,
    max_depth: int = 4,
) -> HistogramGradientBoosting:
    """Newton boosting. For the logistic objective, ``y`` holds both 0 and 1, and nothing else."""
    mean = float(y.mean())
    base_score = float(np.log(mean / (1 - mean))) if objective == "logistic" else mean
    raw: Floats = np.full(len(y), base_score)
    binning = kernels.bin_features(X, MAX_BINS)
    zeros = np.zeros(len(y))
    trees = []
    with kernels.HistogramSessionHandle(binning.bins, zeros, zeros, MAX_BINS) as session:
        for _ in range(rounds):
            if objective == "logistic":
                probability = 1 / (1 + np.exp(-raw))
                session.update(probability - y, probability * (1 - probability))
            else:
                session.update(raw - y, np.ones(len(y)))
            trees.append(grow_tree(session, binning, max_depth))
            raw = kernels.forest_predict(X, trees[-1], scale=learning_rate, base=raw)
    return HistogramGradientBoosting(
        Trees.concatenate(trees),
        X.shape[1],
        learning_rate=learning_rate,
        base_score=base_score,
        objective=objective,
    )


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", default="boosted-trees.bsl", help="where to save")
    path = parser.parse_args(argv).file

    # Friedman's first regression problem: five of the ten features matter.
    rng = np.random.default_rng(0)
    X = rng.uniform(size=(6000, 10))
    y = 10 * np.sin(np.pi * X[:, 0] * X[:, 1]) + 20 * (X[:, 2] - 0.5) ** 2
    y += 10 * X[:, 3] + 5 * X[:, 4] + rng.normal(size=len(X))

    save_model(path, train(X[:5000], y[:5000]))
    model = load_model(path, HistogramGradientBoosting)
    errors = model.predict(X[5000:]) - y[5000:]
    print(f"{path}: {model}")
    print(f"R² on held-out rows: {1 - np.mean(errors**2) / y[5000:].var():.3f}")


if __name__ == "__main__":
    main()
