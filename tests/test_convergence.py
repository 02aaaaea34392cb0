"""The convergence benchmark's search and measurements, which the manual's advice rests on."""

import math

import pytest
import torch

import convergence_report
import convergence_steps
import state_size
from basalt_npu import CAME
from convergence_problems import ADAMW, CORRECTED, PLAIN, PROBLEMS
from convergence_results import Results
from convergence_sweep import Point, best, search


@pytest.mark.parametrize("optimum", [0.25, 2, 16])
def test_the_search_brackets_the_best_rate_wherever_it_starts(optimum):
    def point(rate, seeds):
        loss = math.nan if rate > 4 * optimum else abs(math.log(rate / optimum / 0.9))
        return Point(rate, seeds * [loss], 4)

    points = search(point, [1, 2, 4], seeds=3, repeated=2)
    assert points[0].rate < best(points).rate == optimum < points[-1].rate
    assert [each.rate for each in points if len(each.losses) == 3] == [optimum / 2, optimum]


def test_one_lucky_seed_does_not_beat_a_mean():
    assert best([Point(1, [1.0], 4), Point(2, [0.9, 1.2, 1.2], 4)]).rate == 2


def test_the_tables_show_each_rate_and_mark_a_single_seed():
    curves = {
        ADAMW: [Point(1, [3.0], 8), Point(2, [1.0, 2.0], 8)],
        CORRECTED: [Point(0.5, [2.0, 4.0], 4), Point(2, [5.0], 4)],
    }
    assert convergence_report.loss_table({"Text": curves}).splitlines()[2:] == [
        "| Text | AdamW | 2 | 1.500 | 1.000 to 2.000 | 1.500 |",
        "|  | corrected CAME | 0.5 | 3.000 | 2.000 to 4.000 | 5.000 (one seed) |",
    ]
    assert convergence_report.rate_table(curves).splitlines()[2:] == [
        "| AdamW |  | 3.000 | 1.000, 2.000 |",
        "| corrected CAME | 2.000, 4.000 |  | 5.000 |",
    ]


def test_the_run_on_python_source_predicts_no_byte_twice():
    problem = PROBLEMS["source"]
    windows, _ = problem.examples()
    # A window's first byte is only read. It is the last one that the window before predicts.
    assert windows.stride() == (windows.shape[1] - 1, 1)
    drawn = problem.batches(torch.arange(len(windows)), problem.batch, problem.steps, 0)
    assert torch.cat(list(drawn)).unique().numel() == problem.batch * problem.steps


def test_a_finished_run_is_not_repeated(tmp_path):
    assert Results(tmp_path / "runs.json").get("run", lambda: 1.5) == 1.5
    assert Results(tmp_path / "runs.json").get("run", pytest.fail) == 1.5


def test_the_first_step_has_the_size_that_the_formula_gives():
    ratios = convergence_steps.ratios([[torch.ones(4, 6)]])
    # The momentum is 0.1, the residual 0.9, and its average starts at 1e-4 of its square.
    assert ratios[PLAIN] == pytest.approx([0.1 / (0.9 * 0.01)], rel=1e-3)
    assert ratios[CORRECTED] == pytest.approx([1 / 0.9], rel=1e-3)


def test_state_is_counted_on_meta_tensors():
    size = state_size.bytes_per_weight(CAME, [(16, 32)], torch.bfloat16)
    assert size == 4 + 8 / 16 + 8 / 32
