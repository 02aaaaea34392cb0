"""Limits on what one call of a network may cost, over all its layers.

Stored weights cost time and memory in proportion to the file. A few bytes that ask for drawn
weights, or for a long chain of layers behind a wide one, could cost any amount.
"""

from collections.abc import Iterable
from typing import NamedTuple

MAX_DRAWN_WEIGHTS = 1 << 24  # They take 128 MiB.
# For each value of the input. Each byte of the payload adds one to both.
MAX_OPERATIONS = 1 << 20
MAX_VALUES = 1 << 10
# A smaller sample counts as this many values, since dense layers cost the same whatever its size.
LEAST_SAMPLE = 32
# The multiply-adds of a matrix product that take as long as copying or comparing one value.
COPY = 16


class Cost(NamedTuple):
    """What a layer needs for one sample: weights to draw, multiply-adds, and values in memory."""

    drawn: int
    operations: int
    values: int


def require_drawable(count: int) -> None:
    """Refuse a model whose layers without stored weights would draw too many."""
    if count > MAX_DRAWN_WEIGHTS:
        raise ValueError(
            f"a model saved without weights draws at most {MAX_DRAWN_WEIGHTS}, got {count}"
        )


def require_affordable(costs: Iterable[Cost], sample: int, payload: int) -> None:
    """Refuse a call whose layers together cost too much for ``sample`` values and these bytes."""
    total = Cost(*map(sum, zip(*costs, strict=True)))
    require_drawable(total.drawn)
    for what, needed, allowance in (
        ("operations", total.operations, MAX_OPERATIONS),
        ("intermediate values", total.values, MAX_VALUES),
    ):
        if needed > (limit := max(sample, LEAST_SAMPLE) * (allowance + payload)):
            raise ValueError(
                f"a model of {payload} bytes may take {limit} {what} for a sample of X with "
                f"{sample} values, and this one needs {needed}"
            )
