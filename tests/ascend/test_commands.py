"""`basalt-npu plan`."""

import re

import pytest

from basalt_sim import emulator
from support.ascend import ROOT
from support.operator_cases import BF16, F32, make_inputs


def test_plan_prints_the_counts_of_a_real_run(command):
    status, text = command(
        "plan", 700, 900, "--dtype=bfloat16", "--m-dtype=float32", "--sum-r", "--cores=9",
        "--ub-bytes=65536",
    )  # fmt: skip
    inputs = make_inputs((700, 900), (BF16, F32, BF16), sum_r=True)
    stats = emulator.run(**inputs, cores=9, ub_bytes=65536).stats
    lines = dict(re.split(r"\s{2,}", line) for line in text.splitlines())
    assert status == 0
    assert lines["cores"].startswith(f"{stats.cores_used} of 9")
    assert lines["bytes read"] == f"{stats.gm_bytes_read:,}"
    assert lines["copy calls"] == f"{stats.copies:,}"
    assert lines["traffic"].endswith(f"minimum of {700 * 900 * 8 + 1600 * 8 + 20:,} bytes")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["plan", 0, 5], "must be positive"),
        (["plan", 10**30, 5], "at most 2^27"),
        (["plan", 5, 5, "--cores=0"], "cores must be 1 to 1024"),
        (["plan", 5, 5, "--m-dtype=float16"], "m must be float32, got float16"),
    ],
)
def test_bad_arguments_give_a_message(command, arguments, message):
    status, text = command(*arguments)
    assert status == 2
    assert message in text


def test_the_manuals_counts_are_current(command):
    page = (ROOT / "docs/ascend/vendor-package.md").read_text()
    assert command("plan", 4096, 4096)[1] in page
    rows = re.findall(r"^\| `(\d.*)` \| ([\d.]+) \| ([\d,]+) \|$", page, re.MULTILINE)
    assert rows
    for arguments, traffic, copies in rows:
        text = command("plan", *arguments.split())[1]
        assert re.search(rf"64 of 64.*{traffic} times.*copy calls +{copies}\n", text, re.DOTALL)
