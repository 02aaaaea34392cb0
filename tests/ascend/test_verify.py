"""`basalt-npu verify`, on the operator's cases."""

import json
import re

import numpy as np
import pytest
import torch

from basalt_npu._cli import verify
from basalt_npu._cli._conformance import CASES, has_subnormal_quotient
from basalt_npu.ops.backends import BACKENDS
from basalt_npu.optim.engines.trials import TRIALS
from basalt_sim import apply_came_part4
from basalt_sim.contract import DTYPES, OUTPUTS
from support.ascend import ROOT
from support.operator_cases import F32, assert_same_bits


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--case=nope"], "--case must be one of"),
        (["--export=a", "--compare=a"], "--export cannot be combined with --compare"),
        (["--export=a", "--report=b"], "--export cannot be combined with --report"),
        (["--compare=a", "--backend=cpu"], "--compare cannot be combined with --backend"),
        (["--export=a", "--case=step-*"], "take the operator's cases"),
        (["--backend=simulator", "--case=step-f32"], "it has the operator only"),
        (["--inexact"], "--inexact needs --compare"),
        (["--compare=nowhere"], "found none in nowhere"),
        (["--report=nowhere/report.json"], "nowhere/report.json"),
    ],
)
def test_bad_arguments_give_one_line(command, monkeypatch, tmp_path, arguments, message):
    monkeypatch.chdir(tmp_path)
    status, text = command("verify", *arguments)
    assert (status, len(text.splitlines())) == (2, 1)
    assert message in text
    assert not list(tmp_path.iterdir())


def test_every_host_back_end_conforms(command):
    backends = ["--backend=cpu", "--backend=emulator", "--backend=torch"]
    status, text = command("verify", *backends, *(f"--case={case.name}" for case in CASES))
    assert status == 0, text
    for case in CASES:
        emulator = "(exact|close)" if case.name == "subnormal-quotients" else "exact"
        assert re.search(rf"^{case.name} .* exact +{emulator} +(exact|close)$", text, re.MULTILINE)


def test_only_one_case_lies_outside_the_promise_of_equal_bits():
    outside = [case.name for case in CASES if has_subnormal_quotient(case.operands())]
    assert outside == ["subnormal-quotients"]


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
        ("emulator", "subnormals", one_bit),
        ("emulator", "subnormal-quotients", flush),
        ("cpu", "subnormal-quotients", one_bit),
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


def test_the_report_holds_each_result_and_the_versions(command, monkeypatch, tmp_path):
    compute = verify._compute
    monkeypatch.setattr(
        verify, "_compute", lambda name, x: [-a if name == "torch" else a for a in compute(name, x)]
    )
    assert command("verify", "--case=one-[rc]*", "--report", tmp_path / "r.json")[0] == 1
    report = json.loads((tmp_path / "r.json").read_text())
    assert [(r["case"], r["backend"], r["result"]) for r in report["results"]] == [
        (case, backend, "MISMATCH" if backend == "torch" else "exact")
        for case in ("one-row", "one-column")
        for backend in ("cpu", "emulator", "torch")
    ]
    assert "first at [0, 0]" in report["results"][2]["detail"]
    assert (report["passed"], report["soc"], list(report["not_checked"])) == (False, None, ["npu"])
    assert report["versions"]["torch"] == torch.__version__


def test_the_report_names_the_soc_and_cann(command, machine, tmp_path):
    machine.soc = "Ascend310P3"
    assert command("verify", "--case=empty", "--backend=cpu", "--report", tmp_path / "r")[0] == 0
    report = json.loads((tmp_path / "r").read_text())
    assert (report["passed"], report["soc"]) == (True, "Ascend310P3")
    assert (report["versions"]["torch_npu"], report["versions"]["CANN"]) == ("2.13.0", "9.1.0")


@pytest.fixture
def exported(command, tmp_path):
    assert command("verify", "--case=sum-r", "--case=empty", "--export", tmp_path)[0] == 0
    return tmp_path


def edit_file(path, edit):
    values = np.fromfile(path, F32)
    edit(values)
    values.tofile(path)


def test_compare_takes_the_cases_that_are_there_and_names_the_others(command, exported):
    status, text = command("verify", "--compare", exported)
    assert status == 0
    assert re.search(r"Not checked: f32-f32-f32, .* \(no such subfolder.*2 of 2 checks", text, re.S)


def test_compare_points_at_the_first_wrong_element(command, exported):
    def two_bits(values):
        values.view(np.uint32)[[5 * 1031 + 7, -1]] ^= 1

    edit_file(exported / "sum-r/param_out.bin", two_bits)
    status, text = command("verify", "--compare", exported, "--report", exported / "r.json")
    assert status == 1
    assert "sum-r on files: param_out: 2 of 135061 differ; first at [5, 7]: got" in text
    assert json.loads((exported / "r.json").read_text())["passed"] is False
    assert command("verify", "--compare", exported, "--inexact")[0] == 0
    edit_file(exported / "sum-r/c_out.bin", a_little)
    assert command("verify", "--compare", exported, "--inexact")[0] == 1


def test_compare_goes_by_the_exported_inputs_or_makes_them_again(command, exported):
    edit_file(exported / "sum-r/lr.bin", a_little)
    assert command("verify", "--compare", exported)[0] == 1
    for path in (exported / "sum-r").iterdir():
        if path.stem not in OUTPUTS:
            path.unlink()
    assert command("verify", "--compare", exported)[0] == 0


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("r_out", None, "r_out.bin is missing; it must hold 524 bytes of raw float32"),
        ("r_out", bytes(520), "r_out.bin is too short: it must hold 524 bytes"),
        ("r_out", b"", "got 0 bytes"),
        ("r_out", bytes(544), "r_out.bin is too long"),
        ("m", None, "m.bin is missing"),
    ],
    ids=["missing", "short", "empty", "padded", "missing input"],
)
def test_compare_refuses_a_file_that_is_not_whole(command, exported, name, content, message):
    path = exported / f"sum-r/{name}.bin"
    path.unlink() if content is None else path.write_bytes(content)
    status, text = command("verify", "--compare", exported)
    assert status == 2
    assert message in text


def test_compare_needs_every_case_that_is_named(command, exported):
    status, text = command("verify", "--compare", exported, "--case=tall")
    assert status == 2
    assert "tall/param_out.bin is missing" in text


def test_the_manual_counts_the_cases():
    page = (ROOT / "docs/ascend/verify.md").read_text()
    assert f"{len(CASES)} cases of the operator" in page
    assert f"{len(TRIALS)} cases named `step-*`" in page
