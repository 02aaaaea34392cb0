"""The time estimate, against the vendor's published times and against sums made by hand."""

import runpy
from types import SimpleNamespace

import pytest

from support.ascend import ROOT


@pytest.fixture(scope="module")
def timing():
    return SimpleNamespace(**runpy.run_path(str(ROOT / "benchmarks/emulator_timing.py")))


def test_the_manuals_table_is_current_and_within_a_quarter(timing):
    table = timing.table({})
    assert table in (ROOT / "docs/ascend/emulator.md").read_text()
    cells = [(row, cell) for row in table.splitlines() for cell in row.split() if "%" in cell]
    assert sum("held out" in row for row, _ in cells) == len(cells) / 2 == 13
    assert max(abs(int(cell.rstrip("%"))) for _, cell in cells) <= 25


@pytest.mark.parametrize(
    ("soc", "case", "published"),
    [
        ("a2", "Add on one core, 8 KiB tiles", 761.7),
        ("950", "Add on one core, 8 KiB tiles", 943.4),
        ("a2", "and double-buffered", 12.8),
        ("a2", "and no bank conflicts", 7.0),
        ("950", "GELU", 147.9),
    ],
)
def test_the_vector_units_share_is_near_the_published_one(timing, soc, case, published):
    (work,) = (one.work for one in timing.cases(soc) if one.name == case)
    assert timing.run(work, soc, {}).vector_seconds * 1e6 == pytest.approx(published, rel=0.25)


@pytest.mark.parametrize("soc", ["950", "a2"])
def test_double_buffering_hides_the_wait_for_a_load(timing, soc):
    single, double = (timing.run(timing.add(4096, count), soc, {}) for count in (1, 2))
    assert double.core_seconds < 0.6 * single.core_seconds
    assert double.memory_seconds == single.memory_seconds
