"""`basalt-npu verify`, on the host."""

import json
import os
import re
import shutil
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from basalt_npu._verify import operator
from basalt_npu._verify.trials import TRIALS, Trial
from basalt_npu.ops.backends import BACKENDS
from basalt_npu.optim import engines
from basalt_npu.optim.engines.ascend.trials import TRIALS as ASCEND_TRIALS
from basalt_sim import apply_came_part4
from basalt_sim.conformance.cases import CASES, has_subnormal_quotient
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
        (["--export=a", "--case=step-*"], "ties-bf16; got 'step-*'"),
        (["--compare=a", "--case=empty", "--case=step-f32"], "got 'step-f32'"),
        (["--export=a", "--backend=cpu"], "--export cannot be combined with --backend"),
        (["--backend=simulator", "--case=step-f32"], "'simulator' has none of the cases"),
        (["--backend=triton", "--case=empty"], "'triton' has none of the cases"),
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
    assert "Not checked: the operator on npu (no device)" in text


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
    compute = operator._compute

    def spoiled(*arguments):
        outputs = compute(*arguments)
        spoil(outputs[0])
        return outputs

    monkeypatch.setattr(operator, "_compute", spoiled)
    status, text = command("verify", "--backend", backend, "--case", case)
    assert status == 1
    assert re.search(rf"MISMATCH\n\n{case} on {backend}: param_out: \d+ of \d+ differ; first", text)


def test_a_launch_that_fails_is_a_failed_check(command, monkeypatch):
    def fail(*arguments):
        raise RuntimeError("launch failed")

    monkeypatch.setattr(operator, "_compute", fail)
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
    compute = operator._compute
    monkeypatch.setattr(
        operator,
        "_compute",
        lambda name, x: [-a if name == "torch" else a for a in compute(name, x)],
    )
    assert command("verify", "--case=one-[rc]*", "--report", tmp_path / "r.json")[0] == 1
    report = json.loads((tmp_path / "r.json").read_text())
    assert [(r["case"], r["backend"], r["result"]) for r in report["results"]] == [
        (case, backend, "MISMATCH" if backend == "torch" else "exact")
        for case in ("one-row", "one-column")
        for backend in ("cpu", "emulator", "torch")
    ]
    assert "first at [0, 0]" in report["results"][2]["detail"]
    assert (report["passed"], report["soc"]) == (False, None)
    assert list(report["not_checked"]) == ["the operator on npu"]
    assert report["versions"]["torch"] == torch.__version__


def test_the_report_names_the_soc_and_cann(command, machine, tmp_path):
    machine.soc = "Ascend310P3"
    assert command("verify", "--case=empty", "--backend=cpu", "--report", tmp_path / "r")[0] == 0
    report = json.loads((tmp_path / "r").read_text())
    assert (report["passed"], report["soc"]) == (True, "Ascend310P3")
    assert (report["versions"]["torch_npu"], report["versions"]["CANN"]) == ("2.13.0", "9.1.0")


@pytest.mark.parametrize(
    ("message", "reported"),
    [
        ("/opt/cann/bin/cc cannot compile x: /a/b.h:3: error", "cc cannot compile x: b.h:3: error"),
        ("failed (see /srv/Jo O'Neil/a (1)/x.log)", "failed (see x.log)"),
        ("add /a/b/c to '/d/e/f', with -I/g/h/i", "add c to 'f', with -Ii"),
        ("Permission denied: '/home/jo'", "Permission denied: '~'"),
        ("on A2/A3, run `./build.sh package`", "on A2/A3, run `./build.sh package`"),
    ],
)
def test_the_report_holds_no_local_path(command, monkeypatch, tmp_path, message, reported):
    def fail(*arguments):
        raise RuntimeError(message)

    monkeypatch.setenv("HOME", "/home/jo")
    monkeypatch.setattr(operator, "_compute", fail)
    monkeypatch.setattr(BACKENDS["npu"], "unavailable_reason", lambda: message)
    _, text = command("verify", "--case=empty", "--report", tmp_path / "r.json")
    report = json.loads((tmp_path / "r.json").read_text())
    assert f"empty on cpu: {message}" in text
    assert (
        {r["detail"] for r in report["results"]} == {*report["not_checked"].values()} == {reported}
    )


TWO_CASES = ("--case=sum-r", "--case=empty")


@pytest.fixture
def exported(command, tmp_path):
    """A folder that was exported a minute ago."""
    assert command("verify", *TWO_CASES, "--export", tmp_path / "cases")[0] == 0
    for path in tmp_path.glob("cases/*/*"):
        os.utime(path, ns=2 * (path.stat().st_mtime_ns - 60 * 10**9,))
    return tmp_path / "cases"


@pytest.fixture
def results(exported, tmp_path):
    """A folder with the inputs and the right outputs."""
    return shutil.copytree(exported, tmp_path / "results", ignore=shutil.ignore_patterns("*.json"))


@pytest.fixture
def compare(command, tmp_path):
    """Gives the status and the text of --compare, and holds its report to them."""

    def compare(folder, *arguments):
        path = tmp_path / "report.json"
        status, text = command("verify", "--compare", folder, "--report", path, *arguments)
        assert json.loads(path.read_text())["passed"] is (status == 0)
        assert tmp_path.name not in path.read_text()
        return status, text

    return compare


def edit_file(path, edit):
    values = np.fromfile(path, F32)
    edit(values)
    values.tofile(path)


@pytest.mark.parametrize("name", ["param_out.bin", "lr.bin", "case.json"])
def test_export_destroys_no_file_and_then_writes_none(command, tmp_path, name):
    mine = tmp_path / "empty" / name
    mine.parent.mkdir()
    mine.write_bytes(b"mine")
    status, text = command("verify", *TWO_CASES, "--export", tmp_path)
    assert status == 2
    assert f"would overwrite {mine}" in text
    assert (sorted(tmp_path.rglob("*")), mine.read_bytes()) == ([mine.parent, mine], b"mine")


def test_the_exported_outputs_do_not_pass_for_computed_ones(command, compare, exported):
    assert compare(exported, *TWO_CASES)[0] == 2
    for name in OUTPUTS:
        status, text = compare(exported, "--case=sum-r")
        assert status == 2
        assert f"sum-r on files: {name}.bin is no newer than case.json" in text
        edit_file(exported / f"sum-r/{name}.bin", len)
    assert compare(exported, "--case=sum-r")[0] == 0

    (exported / "sum-r/r_out.bin").unlink()
    assert command("verify", *TWO_CASES, "--export", exported)[0] == 0
    assert compare(exported, "--case=sum-r")[0] == 2


def test_a_copy_of_the_exported_outputs_does_not_pass_either(compare, exported):
    names = ["case.json", *(f"{name}.bin" for name in OUTPUTS), "m.bin"]
    for seconds, name in enumerate(names):
        os.utime(exported / "sum-r" / name, 2 * (4e9 + seconds,))
    assert compare(exported, "--case=sum-r")[0] == 2


def test_compare_needs_every_case_unless_some_are_named(compare, results):
    status, text = compare(results)
    assert status == 2
    assert "tall on files: the case has no folder" in text
    assert f"2 of {len(CASES)} checks passed" in text
    assert compare(results, *TWO_CASES)[0] == 0
    assert compare(results, *TWO_CASES, "--case=tall")[0] == 2


def test_compare_points_at_the_first_wrong_element(compare, results):
    def two_bits(values):
        values.view(np.uint32)[[5 * 1031 + 7, -1]] ^= 1

    edit_file(results / "sum-r/param_out.bin", two_bits)
    status, text = compare(results, *TWO_CASES)
    assert status == 1
    assert "sum-r on files: param_out: 2 of 135061 differ; first at [5, 7]: got" in text
    assert compare(results, *TWO_CASES, "--inexact")[0] == 0
    edit_file(results / "sum-r/c_out.bin", a_little)
    assert compare(results, *TWO_CASES, "--inexact")[0] == 1


def test_compare_goes_by_the_exported_inputs_or_makes_them_again(compare, results):
    edit_file(results / "sum-r/lr.bin", a_little)
    assert compare(results, *TWO_CASES)[0] == 1
    for path in (results / "sum-r").iterdir():
        if path.stem not in OUTPUTS:
            path.unlink()
    assert compare(results, *TWO_CASES)[0] == 0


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
def test_compare_refuses_a_file_that_is_not_whole(compare, results, name, content, message):
    path = results / f"sum-r/{name}.bin"
    path.unlink() if content is None else path.write_bytes(content)
    status, text = compare(results, *TWO_CASES)
    assert status == 2
    assert message in text


def checked(command, tmp_path, *arguments):
    status, text = command("verify", *arguments, "--report", tmp_path / "report.json")
    results = json.loads((tmp_path / "report.json").read_text())["results"]
    return status, text, {(r["case"], r["backend"]): r["result"] for r in results}


def test_every_host_engine_passes_the_shared_steps_and_its_own(command, tmp_path):
    backends = ["--backend=cpu", "--backend=emulator", "--backend=torch"]
    status, text, results = checked(command, tmp_path, *backends, "--case=step-*")
    assert status == 0, text
    assert set(results) == {
        *((trial.name, name) for trial in TRIALS for name in ("cpu", "torch")),
        *((trial.name, name) for trial in ASCEND_TRIALS for name in ("emulator", "emulator:a2")),
    }


@pytest.fixture
def new_engine(monkeypatch):
    """A module with a row in the table, whose engine is the cpu's until a test changes it."""
    cpu = engines.load("cpu")
    methods = ("unavailable_reason", "device", "declines", "bind")
    module = SimpleNamespace(ENGINE=SimpleNamespace(**{m: getattr(cpu, m) for m in methods}))
    monkeypatch.setitem(sys.modules, f"{engines.__name__}.new", module)
    monkeypatch.setitem(engines.ENGINES, "new", engines.Row("new:ENGINE", ()))
    # Without the cache, which would keep this test's engine for the next.
    load = engines.load
    monkeypatch.setattr(engines, "load", lambda n: module.ENGINE if n == "new" else load(n))
    return module


def test_a_row_in_the_table_is_all_that_info_and_verify_need(command, new_engine, tmp_path):
    new_engine.TRIALS = [Trial("step-mine", shapes=((5, 7),))]
    assert re.search(r"engine new +can run on the CPU", command("info")[1])
    arguments = "--backend=new", "--backend=cpu", "--case=step-f32", "--case=step-mine"
    status, text, results = checked(command, tmp_path, *arguments)
    assert status == 0
    assert set(results) == {("step-f32", "cpu"), ("step-f32", "new"), ("step-mine", "new")}
    assert re.search(r"^step-mine +1 +f32/f32 +- +(close|exact)$", text, re.MULTILINE)

    new_engine.ENGINE.unavailable_reason = lambda: "no card"
    assert re.search(r"engine new +cannot run: no card", command("info")[1])
    assert command("verify", "--backend=new", "--backend=cpu")[0] == 2
    status, text = command("verify", "--case=step-mine")
    assert status == 2
    assert "Not checked: the step on new (no card)" in text


def test_an_engine_is_judged_by_itself(command, new_engine, tmp_path):
    def result():
        status, _, results = checked(command, tmp_path, "--backend=new", "--case=step-f32")
        return status, results["step-f32", "new"]

    new_engine.ENGINE.declines = lambda slot: "its self-check failed"
    assert result() == (1, "ERROR")

    def bind_wrongly(slots, steps):
        slots[-1].param[-1] += 0.01
        return engines.load("cpu").bind(slots, steps)

    changes = {"declines": lambda slot: None, "bind": bind_wrongly}
    new_engine.UNCHECKED = SimpleNamespace(**vars(new_engine.ENGINE) | changes)
    assert result() == (1, "MISMATCH")


def test_the_manual_counts_the_cases():
    page = (ROOT / "docs/ascend/verify.md").read_text()
    assert f"{len(CASES)} cases of the operator" in page
    assert f"Every engine takes {len(TRIALS)} cases" in page
