"""The geometry of flat partitions. It is pure, and all ranks come to the same answers.

A rank holds a run of a parameter's elements, which may start and end inside a row. Engines step
rectangles, so a run is cut into at most five:

    . . . a a a      a: the rest of a row
    b b b b b b      b: the rest of a matrix
    ───────────
    c c c c c c      c: whole matrices
    c c c c c c
    ───────────
    d d d d d d      d: the first rows of a matrix
    e e . . . .      e: the start of a row

Each rectangle is a shard with its own copy of the factors of its rows and columns. Copies of a
factor are given the same complete sums, so they stay equal, and none is updated twice.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from basalt_npu.optim._layout import Layout, Shape, layout_of


class Run(NamedTuple):
    """This rank's part of one parameter, which may be empty.

    Attributes:
        position: The parameter's place in its group.
        start: The first of the parameter's elements that this rank holds.
        stop: One past the last.
        offset: Where the first lies in this rank's partition.
        cuts: The elements at which one rank's run follows another's, for all ranks, ascending.
    """

    position: int
    shape: Shape
    start: int
    stop: int
    offset: int
    cuts: tuple[int, ...]


class Rectangle(NamedTuple):
    """``batch`` matrices, or a part of one, from the element ``start`` of a parameter on."""

    start: int
    batch: int
    rows: int
    cols: int

    @property
    def size(self) -> int:
        return self.batch * self.rows * self.cols

    def layout(self, whole: Layout) -> Layout:
        """Its layout as a part of a parameter. An empty one needs no factors."""
        dtype = whole.momentum_dtype
        if dtype == torch.int8 and self.cols < whole.cols:  # Its scales belong to whole rows.
            dtype = torch.float32
        shape = (self.batch, self.rows, self.cols) if whole.factored and self.size else (self.cols,)
        return layout_of(shape, "last_two", torch.float32).with_momentum(dtype)


class Link(NamedTuple):
    """Where a rectangle's sums lie among those that its parameter's shards add up.

    Attributes:
        adds: False if another rectangle adds the same values, so that this one only receives.
    """

    at: int
    adds: bool = True


def rectangles(layout: Layout, start: int, stop: int) -> Iterator[Rectangle]:
    """Cut a run into as few rectangles as cover it, in order. A vector counts as one row."""
    cols, matrix = layout.cols, layout.rows * layout.cols
    while left := stop - start:
        if start % cols or left < cols:
            rectangle = Rectangle(start, 1, 1, min(left, cols - start % cols))
        elif start % matrix or left < matrix:
            rectangle = Rectangle(start, 1, min(left, matrix - start % matrix) // cols, cols)
        else:
            rectangle = Rectangle(start, left // matrix, layout.rows, cols)
        yield rectangle
        start += rectangle.size


class SharedSums:
    """The sums of a parameter that no single rectangle can complete.

    They are the norm, the column sums and totals of each matrix that is cut, and the row sum of
    each row that is cut.

    Attributes:
        sizes: How many floats there are of each of ``Layout.sums``.
    """

    def __init__(self, layout: Layout, cuts: tuple[int, ...]) -> None:
        self._layout = layout
        inside = cuts if layout.factored else ()
        self._matrices = _numbered(inside, layout.rows * layout.cols)
        self._rows = _numbered(inside, layout.cols)
        self.sizes = {
            "norm": 2 if cuts else 0,
            **dict.fromkeys(("grad_rows", "res_rows"), len(self._rows)),
            **dict.fromkeys(("grad_cols", "res_cols"), len(self._matrices) * layout.cols),
            **dict.fromkeys(("grad_mean", "res_total", "res_row_total"), len(self._matrices)),
        }

    def links(self, rectangle: Rectangle) -> dict[str, Link]:
        """The sums of a rectangle that are not complete without other rectangles'."""
        links = {"norm": Link(0)} if self.sizes["norm"] else {}
        if not rectangle.size:
            return links
        row, col = divmod(rectangle.start, self._layout.cols)
        matrix = self._matrices.get(row // self._layout.rows)
        if matrix is not None:
            links["grad_cols"] = links["res_cols"] = Link(matrix * self._layout.cols + col)
            links["grad_mean"] = links["res_total"] = Link(matrix)
            # This one adds up row factors, and each part of a cut row has a copy of that row's.
            links["res_row_total"] = Link(matrix, adds=col == 0)
        if row in self._rows:
            links["grad_rows"] = links["res_rows"] = Link(self._rows[row])
        return links


def _numbered(cuts: tuple[int, ...], length: int) -> dict[int, int]:
    """Number those stretches of this length that have a cut inside."""
    stretches = dict.fromkeys(cut // length for cut in cuts if cut % length)
    return {stretch: number for number, stretch in enumerate(stretches)}
