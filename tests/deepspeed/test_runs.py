"""The geometry of flat partitions, against the elements' own indices."""

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from basalt_npu.optim._layout import layout_of
from basalt_npu.optim._sharding.runs import SharedSums, rectangles


@st.composite
def cut_parameters(draw):
    """A layout, its cuts, and the rectangles of each run."""
    shape = tuple(draw(st.lists(st.integers(1, 5), max_size=4)))
    layout = layout_of(shape, draw(st.sampled_from(["last_two", "matrix"])), torch.float32)
    cuts = tuple(sorted(draw(st.sets(st.integers(0, layout.size - 1), max_size=6)) - {0}))
    runs = zip((0, *cuts), (*cuts, layout.size), strict=True)
    return layout, cuts, [list(rectangles(layout, *run)) for run in runs]


def part_of(whole, rectangle):
    corner = np.unravel_index(rectangle.start, whole.shape)
    return whole[
        tuple(slice(at, at + size) for at, size in zip(corner, rectangle[1:], strict=True))
    ]


@settings(max_examples=300)
@given(cut_parameters())
def test_at_most_five_rectangles_cover_each_run_in_order(case):
    layout, cuts, runs = case
    places = np.arange(layout.size).reshape(layout.batch, layout.rows, layout.cols)
    for run, want in zip(runs, np.split(places.ravel(), cuts), strict=True):
        assert len(run) <= 5
        assert [at for rectangle in run for at in part_of(places, rectangle).ravel()] == list(want)


@settings(max_examples=300)
@given(cut_parameters())
def test_every_rectangle_ends_up_with_the_sums_of_the_whole(case):
    layout, cuts, runs = case
    whole = np.random.default_rng(0).integers(1, 10**6, (layout.batch, layout.rows, layout.cols))
    row_factors = np.broadcast_to(whole.sum(2, keepdims=True) % 9973, whole.shape)

    def sums_of(values, factors):
        sums = {"norm": values.sum(keepdims=True).repeat(2)}
        if layout.factored:
            for names, axes in [
                (("grad_rows", "res_rows"), 2),
                (("grad_cols", "res_cols"), 1),
                (("grad_mean", "res_total"), (1, 2)),
            ]:
                sums |= dict.fromkeys(names, values.sum(axes, keepdims=True))
            sums["res_row_total"] = factors[..., :1].sum(1, keepdims=True)
        return sums

    shared, every = SharedSums(layout, cuts), [each for run in runs for each in run]
    totals = {name: np.zeros(size, int) for name, size in shared.sizes.items()}
    own = {each: sums_of(part_of(whole, each), part_of(row_factors, each)) for each in every}
    for each in every:
        for name, (at, adds) in shared.links(each).items():
            totals[name][at : at + own[each][name].size] += own[each][name].ravel() * adds
    for each in every:
        links = shared.links(each)
        for name, want in sums_of(whole, row_factors).items():
            got = own[each][name]
            if name in links:
                got = totals[name][links[name].at :][: got.size].reshape(got.shape)
            if name == "norm":
                assert list(got) == list(want)
            else:
                assert (got == part_of(np.broadcast_to(want, whole.shape), each)).all(), name
