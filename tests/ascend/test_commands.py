"""`basalt-npu plan`."""

import re
import signal
import threading

import numpy as np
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
        (["plan", 5, 5, "--cores=0"], "1 to 1024, got 0"),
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


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        (["--m-dtype=bfloat16"], {"momentum_dtype": "bfloat16"}),
        (["--m-dtype=int8", "--stochastic-rounding"], {"momentum_dtype": np.int8}),
        (["--factoring=matrix"], {"factoring": "matrix"}),
        (["--no-stochastic-rounding"], {"stochastic_rounding": False}),
    ],
    ids=str,
)
def test_the_command_prints_the_plan_of_its_shapes(command, flags, options):
    status, text = command(
        "plan", "--step", "3@300x200", "50", "2×9x9", "40x30x3X3", "--soc=a2", "--cores=5",
        "--dtype=bfloat16", *flags,
    )  # fmt: skip
    shapes = [*3 * [(300, 200)], (50,), (2, 9, 9), (40, 30, 3, 3)]
    options = {"stochastic_rounding": True, "cores": 5} | options
    plan = emulator.plan_step(shapes, "bfloat16", "a2", **options)
    stats = plan.stats
    lines = dict(re.split(r"\s{2,}", line) for line in text.splitlines())
    assert status == 0
    assert re.findall(r"(\d) of shape (.*)", text) == [
        ("3", "(300, 200)"), ("1", "(50,)"), ("1", "(2, 9, 9)"), ("1", "(40, 30, 3, 3)"),
    ]  # fmt: skip
    assert lines["tensors"] == "6"
    assert lines["chip"] == "a2, with 5 of 5 cores in use"
    assert lines["launches"] == str(stats.launches)
    assert lines["bytes read"] == f"{stats.gm_bytes_read:,}"
    assert lines["traffic"].endswith(f"floor of {plan.floor_bytes:,} bytes")
    assert lines["estimated time"].startswith(f"{stats.estimated_seconds * 1e6:.0f} µs")


@pytest.mark.parametrize(
    ("typed", "read"),
    [
        ("1,024x4,096", "1 of shape (1024, 4096)"),
        ("50,257×16", "1 of shape (50257, 16)"),
        ("1,000@16x16", "1000 of shape (16, 16)"),
        ("2@16,3072", "2 of shape (16, 3072)"),
        ("64,3,17,17", "1 of shape (64, 3, 17, 17)"),
    ],
)
def test_commas_separate_thousands_or_axes(command, typed, read):
    assert f"\nshapes          {read}\ndtypes" in command("plan", "--step", typed)[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--step", "768,768"], "'768,768' may be one size or several"),
        (["--step", "4@1,024"], "'1,024' may be one size or several"),
        (["--step", "1,024,4096"], "must look like"),
        (["--step", "1.024x4.096"], "must look like"),
        (["--step", "1", "024x4", "096"], "got '024x4'"),
        (["--step", "2x9,9"], "must look like"),
        (["--step", "1000000@9"], "must be from 1 to 999999"),
        ([], "either ROWS and COLS, or --step"),
        ([5], "either ROWS and COLS, or --step"),
        ([5, 5, "--step", "5x5"], "either ROWS and COLS, or --step"),
        (["--step", "5x"], "must look like 768x3072"),
        (["--step", "9x0"], "nothing to do"),
        ([9, 9, "--m-dtype=int8"], "--m-dtype int8 goes with --step"),
        ([9, 9, "--factoring=matrix"], "--factoring goes with --step"),
        (["--step", "9x9", "--sum-r"], "--sum-r goes with ROWS and COLS"),
        ([9, 9, "--soc=a2"], "--soc goes with --step"),
    ],
)
def test_the_command_explains_bad_arguments(command, arguments, message):
    status, text = command("plan", *arguments)
    assert status == 2
    assert message in text


@pytest.mark.parametrize("arguments", [[2**27, 1024], ["--step", "1000000x1000000"]], ids=str)
def test_a_large_plan_answers_ctrl_c(command, arguments):
    """Left alone, either would run for many minutes."""
    # A shell starts a background job with SIGINT ignored.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    timer = threading.Timer(0.3, signal.raise_signal, [signal.SIGINT])
    timer.start()
    try:
        assert command("plan", *arguments) == (130, "")
    finally:
        timer.cancel()
        signal.signal(signal.SIGINT, inherited)


def test_the_manuals_example_is_current(command):
    page = (ROOT / "docs/ascend/training.md").read_text()
    arguments, output = re.search(r"\$ basalt-npu (plan .*)\n([^`]*)", page).groups()
    assert command(*arguments.split()) == (0, output)
