"""Each of the emulator's checks, tripped by a kernel that is broken in just that way."""

import functools
import re

import numpy as np
import pytest

from basalt_sim import _emulator, emulator
from basalt_sim.emulator._compile import compile_entry
from support.ascend import ROOT, c_string

SOURCE = ROOT / "tests/ascend/broken_kernels.cpp"

# For each kind of report: the flaw, the call that is blamed, and a part of the explanation.
FLAWS = {
    "buffer overflow": [
        ("too-large", "InitBuffer", "need 4288 bytes, and the core has 4096"),
        ("too-many", "InitBuffer", "28 in queues"),
        ("too-much-scratch", "InitBuffer", "at most 64 buffers"),
        ("past-the-buffer", "Muls", "reads up to byte 68 of a buffer of 64"),
        ("stride-in-bytes", "DataCopyPad", "writes up to byte 1088"),
        ("one-row-too-many", "Add", "reads up to byte 576 of a buffer of 512"),
    ],
    "misalignment": [
        ("misaligned-copy", "DataCopyPad", "4 bytes into"),
        ("misaligned-vector", "Muls", "4 bytes into"),
        ("misaligned-sums", "BlockReduceSum", "4 bytes into"),
    ],
    "copy parameters": [
        ("block-count", "DataCopyPad", "blockCount must be 0 to 4095, got 4096"),
        ("block-length", "DataCopyPad", "blockLen must be 0 to 2097151"),
        ("half-an-element", "DataCopyPad", "multiple of 4, got 50"),
        ("global-stride", "DataCopyPad", "stride in global memory"),
        ("local-stride", "DataCopyPad", "stride in the unified buffer"),
        ("reserved", "DataCopyPad", "rsv"),
        ("wide-padding", "DataCopyPad", "rightPadding must be 0 to 8, got 9"),
        ("wide-left-padding", "DataCopyPad", "leftPadding must be 0 to 8, got 9"),
    ],
    "outside a tensor": [
        ("past-the-end", "DataCopyPad", "bytes 56 to 108 of x, which has 104"),
        ("null-input", "DataCopyPad", "null"),
        ("stray-address", "DataCopyPad", "in none of the tensors"),
        ("store-to-input", "DataCopyPad", "x, which is no output"),
        ("scalar-past-the-end", "GetValue", "bytes 104 to 108 of x"),
    ],
    "unwritten data": [
        ("short-load", "DataCopyPad", "byte 100 of y"),
        ("short-result", "DataCopyPad", "byte 100 of y"),
        ("unwritten-scalar", "GetValue", "nothing wrote"),
        ("unwritten-sum", "GetValue", "nothing wrote"),
        ("load-output", "GetValue", "nothing wrote"),
    ],
    "queue misuse": [
        ("no-init", "AllocTensor", "no InitBuffer"),
        ("no-buffer-left", "AllocTensor", "in use"),
        ("no-buffer", "Muls", "has no buffer"),
        ("no-deque", "Muls", "needs a DeQue"),
        ("empty-queue", "DeQue", "empty"),
        ("too-deep", "EnQue", "depth of 1"),
        ("early-free", "Add", "freed"),
        ("double-free", "FreeTensor", "freed"),
        ("wrong-queue", "FreeTensor", "this queue"),
        ("reset-in-use", "AllocTensor", "never freed"),
        ("use-after-reset", "AllocTensor", "no InitBuffer"),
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
        ("stale-scalar", "GetValue", "reads byte 52 of y, which core 1 writes"),
        ("lonely-set", "SetFlag", "nothing waits"),
        ("double-set", "SetFlag", "still set"),
        ("lonely-wait", "WaitFlag", "would hang"),
        ("reset-without-barrier", "Reset", "V may still be using"),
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
        ("narrowing-mode", "Cast", "must be CAST_RINT"),
        ("second-pipe", "TPipe", "another TPipe"),
        ("reserved-id", "SetFlag", "0 to 5, got 6"),
        ("other-ctrl-bit", "set_ctrl", "only bit 48 changes"),
        ("wide-mask", "Add", "mask must be 1 to 64, got 65"),
        ("no-repeat", "Add", "repeatTime must be 1 to 255, got 0"),
        ("many-repeats", "WholeReduceSum", "repeatTime must be 1 to 255, got 256"),
        ("negative-stride", "WholeReduceSum", "stride must be 0 to 65535, got -2"),
        ("wide-block-stride", "WholeReduceSum", "block stride must be 0 to 65535, got 65536"),
        ("blocks-on-one-place", "Brcb", "block stride must not be 0"),
        ("broadcast-in-place", "Brcb", "overlaps"),
        ("shifted-rows", "Add", "overlaps"),
        ("chained-rows", "Add", "reads what an earlier one wrote"),
        ("accumulate-first", "Add", "reads what an earlier one wrote"),
        ("long-shift", "ShiftLeft", "0 to 32, got 33"),
        ("index-overflow", "CreateVecIndex", "got 2147483648"),
    ],
}
A2_FLAWS = [
    (
        "synchronisation",
        "no-barrier",
        "Add",
        "V may still be writing; it needs PipeBarrier<PIPE_V>",
    ),
    ("synchronisation", "overwrite-source", "Duplicate", "V may still be reading"),
    ("synchronisation", "index-over-source", "CreateVecIndex", "S writes"),
    ("invalid call", "load-into-scratch", "DataCopyPad", "VECIN"),
    ("queue misuse", "nine-in-use", "AllocTensor", "at most 8"),
    ("queue misuse", "nine-in-turn", "FreeTensor", "only 8 freed buffers"),
]


@functools.cache
def compiled(soc, *flags):
    return compile_entry(SOURCE, None, soc, ["-O0", *flags])


def run(*flaws, soc="950", entry=None, x_use="input", y_use="output", computes=True):
    """Launch the kernel once for each flaw. Gives the report, or says whether y is right."""
    x, y = np.full(26, 2, np.float32), np.zeros(26, np.float32)
    device = _emulator.Device(soc, 2, 4096, computes)
    device.add("x", x.ctypes.data, x.nbytes, x_use)
    device.add("y", y.ctypes.data, y.nbytes, y_use)
    try:
        for name in map(c_string, flaws):
            arguments = np.uintp([array.ctypes.data for array in (name, x, y)])
            device.launch(2, (entry or compiled(soc)).address, arguments.tobytes())
    except emulator.KernelError as report:
        return str(report)
    return "right" if (y == 6).all() else "wrong"


def assert_blames(report, kind, call, detail):
    found = re.fullmatch(rf"{kind}: core 1, {call} at broken_kernels\.cpp:(\d+): (.*)", report)
    assert found, report
    assert detail in found[2]
    assert call in SOURCE.read_text().splitlines()[int(found[1]) - 1]


@pytest.mark.parametrize("soc", ["950", "a2"])
@pytest.mark.parametrize(
    "variant",
    [
        "none",
        "two-loads-with-barrier",
        "read-back-with-flag",
        "accumulate",
        "fold-rows",
        "interleaved-rows",
    ],
)
def test_a_sound_kernel_gets_no_report(soc, variant):
    assert run(variant, soc=soc) == "right"


@pytest.mark.parametrize(
    ("kind", "flaw", "call", "detail"),
    [pytest.param(kind, *row, id=row[0]) for kind, rows in FLAWS.items() for row in rows],
)
def test_a_flaw_is_reported_with_core_call_and_line(kind, flaw, call, detail):
    assert_blames(run(flaw), kind, call, detail)


@pytest.mark.parametrize(("kind", "flaw", "call", "detail"), A2_FLAWS)
def test_a2_has_rules_that_the_950_has_not(kind, flaw, call, detail):
    assert_blames(run(flaw, soc="a2"), kind, call, detail)
    assert detail not in run(flaw)


def test_faults_that_show_only_at_the_end_are_reported():
    assert run("short-store") == (
        "unwritten output: all cores, the kernel's end: no copy wrote byte 100 of y"
    )
    assert run("unpadded-store").endswith("no copy wrote byte 84 of y")
    assert re.match(r"invalid call: core 1, the kernel's end: .*bit 48", run("ctrl-left-set"))


def test_the_950_cannot_accumulate_without_its_memory_barriers():
    report = run("accumulate", entry=compiled("950", "-DNO_OVERLAP_IN_MULTI_REPEAT"))
    assert_blames(report, "invalid call", "Add", "reads what an earlier one wrote")


def test_a_kernel_runs_only_on_the_chip_that_it_was_compiled_for():
    assert "compiled for another chip" in run("none", entry=compiled("a2"))


def test_launches_do_not_race_with_each_other():
    assert run("none", "none") == "right"
    assert run("none", "shared-bytes").startswith("race")


def test_without_data_only_tables_have_values():
    assert run("table-lookup", x_use="table", computes=False) == "wrong"
    assert "is false" in run("table-lookup", x_use="input", computes=False)


def test_a_workspace_remembers_which_bytes_were_written():
    assert run("none", "load-output", y_use="workspace") == "wrong"
    assert run("short-result", y_use="workspace") == "wrong"
    report = run("short-result", "load-last-output", y_use="workspace")
    assert_blames(report, "unwritten data", "GetValue", "nothing wrote")


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("AscendC::DivConfig config{};", "DivConfig"),
        ("AscendC::DataCopyExtParams params{1, 32, int64_t{1} << 32, 0, 0};", "narrow"),
    ],
)
def test_what_only_the_950_has_does_not_compile_for_a2(tmp_path, statement, message):
    source = tmp_path / "kernel.cpp"
    source.write_text(f'#include "kernel_operator.h"\n__global__ void kernel() {{ {statement} }}')
    with pytest.raises(RuntimeError, match=message):
        emulator.Kernel(source, soc="a2")
