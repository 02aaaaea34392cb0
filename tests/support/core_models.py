"""One small model of each stored kind, beside its payload as the format's description gives it."""

import struct
import tracemalloc

from hypothesis import strategies as st

from basalt_npu.core import (
    DecisionTree,
    GaussianNaiveBayes,
    HistogramGradientBoosting,
    KMeans,
    RandomForest,
    Ridge,
    Trees,
)

HUGE = 2**31 - 1
# Python's own objects for one load: the open file, an exception and its traceback, a pattern.
FIXED_COST = 64 << 10


class Allocations:
    def __enter__(self):
        tracemalloc.start()
        return self

    def __exit__(self, *exc_info):
        self.peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()


@st.composite
def forged(draw, payload):
    """The payload with a telling i32, or the start of a NaN, written over one or two places."""
    values = st.sampled_from([-(2**31), -2, -1, 0, 1, 2, 3, 100_000, 2**28, 0x7FF80000, HUGE])
    for _ in range(draw(st.integers(1, 2))):
        # Flags shift the fields, so places count from either end, or fall anywhere.
        words = range(0, len(payload) - 3, 4)
        places = words, [len(payload) - 4 - at for at in words], range(len(payload) - 3)
        at = draw(st.one_of(*map(st.sampled_from, places)))
        payload = payload[:at] + ints(draw(values)) + payload[at + 4 :]
    return payload


def ints(*values):
    return struct.pack(f">{len(values)}i", *values)


def doubles(*values):
    return struct.pack(f">{len(values)}d", *values)


def crc32c(data):
    """Bit by bit, to share nothing with the library under test."""
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    return crc ^ 0xFFFFFFFF


def container(code, payload):
    return b"BSLT" + ints(2, code, len(payload)) + struct.pack(">q", crc32c(payload)) + payload


def nodes(feature, threshold, left, right, value):
    head = ints(len(feature), *feature)
    return head + doubles(*threshold) + ints(*left, *right) + doubles(*value)


def stump(feature, threshold, low, high):
    return [feature, -1, -1], [threshold, 0, 0], [1, -1, -1], [2, -1, -1], [0, low, high]


def joined(*trees):
    return Trees.concatenate(Trees(*tree) for tree in trees)


A, B = stump(0, 0.5, -1, 7), stump(1, 2.5, 7, -1)
CLASSIFIER_HEAD = ints(2, 0, 2) + doubles(-1, 7)
ROWS = [[0.5, 3.0], [1.0, 1.0], [1.0, 3.0]]

# name: (model, kind code, payload, predictions for ROWS)
CASES = {
    "kmeans": (
        KMeans([[1, 3], [1, 0], [9, 9]], inertia=1.25, iterations=4),
        4,
        ints(3, 2) + doubles(1.25) + ints(4) + doubles(1, 3, 1, 0, 9, 9),
        [0, 1, 0],
    ),
    "ridge": (
        Ridge([2, -1], 0.5, alpha=3, fit_intercept=True),
        29,
        doubles(3) + b"\x01" + ints(2) + doubles(0.5, 2, -1),
        [-1.5, 1.5, -0.5],
    ),
    "naive_bayes": (
        GaussianNaiveBayes([-1, 7], [[1, 3], [1, 0]], [[1, 2], [0.5, 4]], [-0.5, -1]),
        6,
        ints(2, 2) + doubles(-1, 7, 1, 3, 1, 0, 1, 2, 0.5, 4, -0.5, -1),
        [-1, 7, -1],
    ),
    "tree_classifier": (
        DecisionTree(Trees(*A), 2, [-1, 7]),
        32,
        CLASSIFIER_HEAD + nodes(*A),
        [-1, 7, 7],
    ),
    "tree_regressor": (DecisionTree(Trees(*B), 2), 32, ints(2, 1, 0) + nodes(*B), [-1, 7, -1]),
    "forest_classifier": (
        RandomForest(joined(A, B), 2, [-1, 7]),
        3,
        ints(0, 2, 2)
        + doubles(-1, 7)
        + ints(2)
        + b"".join(CLASSIFIER_HEAD + nodes(*tree) for tree in (A, B)),
        [-1, 7, -1],
    ),
    "forest_regressor": (
        RandomForest(joined(A, B), 2),
        3,
        ints(1, 2, 0, 2) + b"".join(ints(2, 1, 0) + nodes(*tree) for tree in (A, B)),
        [-1, 7, 3],
    ),
    "boosted_regressor": (
        HistogramGradientBoosting(
            joined(A, B), 2, learning_rate=0.25, base_score=-1, algorithm="lightgbm"
        ),
        2,
        ints(1, 0) + doubles(0.25, -1) + ints(2, 2) + nodes(*A) + nodes(*B),
        [-1.5, 2.5, 0.5],
    ),
    "boosted_classifier": (
        HistogramGradientBoosting(
            joined(A, B), 2, learning_rate=0.25, base_score=-1.5, objective="logistic"
        ),
        2,
        ints(0, 1) + doubles(0.25, -1.5) + ints(2, 2) + nodes(*A) + nodes(*B),
        [0, 1, 1],
    ),
}
