"""Each of the emulator's checks, tripped by a kernel that is broken in just that way."""

import math
import re
import subprocess

import pytest

from support.ascend import ROOT, compile_program

SOURCE = ROOT / "tests/ascend/broken_kernels.cpp"

# For each kind of report: the flaw, the call that is blamed, and a part of the explanation.
FLAWS = {
    "buffer overflow": [
        ("too-large", "InitBuffer", "need 4288 bytes, and the core has 4096"),
        ("too-many", "InitBuffer", "28 in queues"),
        ("past-the-buffer", "Muls", "reads up to byte 68 of a buffer of 64"),
        ("stride-in-bytes", "DataCopyPad", "writes up to byte 1088"),
    ],
    "misalignment": [
        ("misaligned-copy", "DataCopyPad", "4 bytes into"),
        ("misaligned-vector", "Muls", "4 bytes into"),
    ],
    "copy parameters": [
        ("block-count", "DataCopyPad", "blockCount must be 0 to 4095, got 4096"),
        ("block-length", "DataCopyPad", "blockLen must be 0 to 2097151"),
        ("half-an-element", "DataCopyPad", "multiple of 4, got 50"),
        ("global-stride", "DataCopyPad", "stride in global memory"),
        ("local-stride", "DataCopyPad", "stride in the unified buffer"),
        ("reserved", "DataCopyPad", "rsv"),
    ],
    "outside a tensor": [
        ("past-the-end", "DataCopyPad", "bytes 56 to 108 of x, which has 104"),
        ("null-input", "DataCopyPad", "null"),
        ("store-to-input", "DataCopyPad", "x, which is no output"),
    ],
    "unwritten data": [
        ("short-load", "DataCopyPad", "byte 100 of y"),
        ("short-result", "DataCopyPad", "byte 100 of y"),
        ("unwritten-scalar", "GetValue", "nothing wrote"),
        ("load-output", "GetValue", "nothing wrote"),
    ],
    "queue misuse": [
        ("no-init", "AllocTensor", "no InitBuffer"),
        ("no-buffer-left", "AllocTensor", "in use"),
        ("no-deque", "Muls", "needs a DeQue"),
        ("empty-queue", "DeQue", "empty"),
        ("too-deep", "EnQue", "depth of 1"),
        ("early-free", "Add", "freed"),
        ("double-free", "FreeTensor", "freed"),
        ("wrong-queue", "FreeTensor", "this queue"),
        ("leak", "AllocTensor", "never freed"),
    ],
    "synchronisation": [
        ("no-enque", "Muls", "V reads byte 0 of the unified buffer, which MTE2 may still be writ"),
        ("no-v-s", "GetValue", "which V may still be writing"),
        ("no-s-v", "Muls", "which S may still be reading"),
        ("store-without-queue", "DataCopyPad", "MTE3 reads"),
        ("two-loads", "DataCopyPad", "MTE2 writes"),
        ("two-stores", "DataCopyPad", "writes byte 52 of y, which core 1 writes"),
        ("read-back", "DataCopyPad", "reads byte 52 of y, which core 1 writes"),
        ("lonely-set", "SetFlag", "nothing waits"),
        ("double-set", "SetFlag", "still set"),
        ("lonely-wait", "WaitFlag", "would hang"),
        ("ctrl-without-barrier", "SetCtrlSpr", "V may still be running"),
    ],
    "race": [
        ("shared-bytes", "DataCopyPad", "writes byte 48 of y, which core 0 writes"),
        ("read-neighbour", "DataCopyPad", "reads byte 0 of y, which core 0 writes"),
    ],
    "invalid call": [
        ("zero-count", "Muls", "count must be positive"),
        ("overlap", "Cast", "overlaps"),
        ("cast-mode", "Cast", "CAST_NONE"),
        ("second-pipe", "TPipe", "another TPipe"),
        ("reserved-id", "SetFlag", "0 to 5, got 6"),
    ],
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder, emulator = tmp_path_factory.mktemp("broken"), ROOT / "simulator/emulator"
    # One translation unit compiles several times faster than seven.
    sources = [*sorted(emulator.glob("device/*.cpp")), SOURCE]
    (folder / "all.cpp").write_text("".join(f'#include "{path}"\n' for path in sources))
    program = compile_program(
        folder / "all.cpp", folder / "kernels", f"-I{emulator / 'include'}", "-D__NPU_ARCH__=3510"
    )
    return lambda flaw: subprocess.check_output([program, flaw], text=True).strip()


@pytest.mark.parametrize("variant", ["none", "two-loads-with-barrier", "read-back-with-flag"])
def test_a_sound_kernel_gets_no_report(run, variant):
    assert run(variant) == "right"


@pytest.mark.parametrize(
    ("kind", "flaw", "call", "detail"),
    [pytest.param(kind, *row, id=row[0]) for kind, rows in FLAWS.items() for row in rows],
)
def test_a_flaw_is_reported_with_core_call_and_line(run, kind, flaw, call, detail):
    report = run(flaw)
    found = re.fullmatch(rf"{kind}: core 1, {call} at broken_kernels\.cpp:(\d+): (.*)", report)
    assert found, report
    assert detail in found[2]
    assert call in SOURCE.read_text().splitlines()[int(found[1]) - 1]


def test_faults_that_show_only_at_the_end_are_reported(run):
    assert run("short-store") == (
        "unwritten output: all cores, the kernel's end: no copy wrote byte 100 of y"
    )
    assert re.match(r"invalid call: core 1, the kernel's end: .*bit 48", run("ctrl-left-set"))


def test_the_default_modes_are_as_hostile_as_documented(run):
    results = dict(line.split() for line in run("defaults").splitlines())
    assert {name: float.fromhex(value) for name, value in results.items()} == {
        "half-of-1e6": 65504,
        "half-of-nan": 0,
        "bfloat16-of-minus-inf": -(2.0**128 - 2.0**120),
        "6/3": 2 + 2.0**-22,
        "tiny/subnormal": math.inf,
        "tiny/huge": 0,
        "root-of-4": 2 + 2.0**-22,
        "root-of-subnormal": 0,
        "exact-root-of-1e38": 0,
    }
