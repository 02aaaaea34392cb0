"""`basalt-npu plan` and `basalt-npu verify`."""

import json
import re

import numpy as np
import pytest

from basalt_npu._cli import main, verify
from basalt_npu._cli._conformance import CASES
from basalt_npu.ops.backends import BACKENDS
from basalt_sim import apply_came_part4, emulator
from basalt_sim.contract import DTYPES
from support.ascend import ROOT
from support.operator_cases import BF16, F32, assert_same_bits, make_inputs


@pytest.fixture
def command(capsys):
    def command(*arguments):
        status = main([str(argument) for argument in arguments])
        captured = capsys.readouterr()
        return status, captured.out + captured.err

    return command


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
        (["verify", "--case=nope"], "--case must be one of"),
    ],
)
def test_bad_arguments_give_a_message(command, arguments, message):
    status, text = command(*arguments)
    assert status == 2
    assert message in text


def test_every_host_back_end_conforms(command):
    status, text = command("verify", "--backend=cpu", "--backend=emulator", "--backend=torch")
    assert status == 0, text
    for case in CASES:
        assert re.search(rf"^{case.name} .* exact +exact +(exact|close)$", text, re.MULTILINE)


def test_a_back_end_that_cannot_run_is_an_error_only_if_asked_for(command, monkeypatch):
    monkeypatch.setattr(BACKENDS["npu"], "unavailable_reason", lambda: "no device")
    status, text = command("verify", "--backend=npu")
    assert status == 2
    assert "'npu' cannot run: no device" in text
    status, text = command("verify", "--case=one-element")
    assert status == 0
    assert "Not checked: npu (no device)" in text


def one_bit(x):
    x.view(f"u{x.itemsize}")[-1, -1] ^= 1


def saturate(x):
    x[:] = np.nan_to_num(x)


def flush(x):
    x[abs(x) < np.finfo(F32).tiny] = 0


def a_little(x):
    x *= 1.0001


@pytest.mark.parametrize(
    ("backend", "case", "spoil"),
    [
        ("cpu", "tall", one_bit),
        ("emulator", "ties-bf16", one_bit),
        ("cpu", "subnormals", flush),
        ("torch", "overflow-f16", saturate),
        ("torch", "nonfinite-f32", saturate),
        ("torch", "sum-r", a_little),
    ],
)
def test_a_wrong_result_fails_and_is_pointed_at(command, monkeypatch, backend, case, spoil):
    compute = verify._compute

    def spoiled(*arguments):
        outputs = compute(*arguments)
        spoil(outputs[0])
        return outputs

    monkeypatch.setattr(verify, "_compute", spoiled)
    status, text = command("verify", "--backend", backend, "--case", case)
    assert status == 1
    assert re.search(rf"MISMATCH\n\n{case} on {backend}: param_out: \d+ of \d+ differ; first", text)


def test_a_launch_that_fails_is_a_failed_check(command, monkeypatch):
    def fail(*arguments):
        raise RuntimeError("launch failed")

    monkeypatch.setattr(verify, "_compute", fail)
    status, text = command("verify", "--backend=cpu", "--case=one-row", "--case=empty")
    assert status == 1
    assert "empty on cpu: launch failed\n0 of 2 checks passed" in text


def test_exported_files_are_a_whole_case(command, tmp_path):
    assert command("verify", "--case=shard", "--export", tmp_path)[0] == 0
    folder = tmp_path / "shard"
    inputs, outputs = (
        {
            name: np.fromfile(folder / f"{name}.bin", DTYPES.get(a["dtype"], a["dtype"])).reshape(
                a["shape"]
            )
            for name, a in group.items()
        }
        for group in json.loads((folder / "case.json").read_text()).values()
    )
    assert len(inputs) == 12
    assert_same_bits(list(outputs.values()), apply_came_part4(**inputs))


def test_the_manuals_counts_are_current(command):
    page = (ROOT / "docs/ascend.md").read_text()
    assert command("plan", 4096, 4096)[1] in page
    assert f"runs {len(CASES)} cases" in page
    rows = re.findall(r"^\| `(\d.*)` \| ([\d.]+) \| ([\d,]+) \|$", page, re.MULTILINE)
    assert rows
    for arguments, traffic, copies in rows:
        text = command("plan", *arguments.split())[1]
        assert re.search(rf"64 of 64.*{traffic} times.*copy calls +{copies}\n", text, re.DOTALL)
