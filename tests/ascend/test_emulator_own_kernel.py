"""Running a kernel of one's own, from Python and with `basalt-npu emulate`."""

import re
import shlex
import signal
import subprocess
import sys

import numpy as np
import pytest

from basalt_npu._cli import main
from basalt_sim import emulator
from support.ascend import ROOT

ADD = ROOT / "examples/add_kernel.cpp"
X, Y = np.random.default_rng(0).uniform(-100, 100, (2, 16384)).astype(np.float16)

# It has every kind of parameter, and goes through the workspace to reach its output.
SCALE = """
#include "kernel_operator.h"
using namespace AscendC;
struct Tiling { int32_t count; float shift; };
// __global__ __aicore__ void commented_out() {}
extern "C" __global__ __aicore__ void scale(
    GM_ADDR x, GM_ADDR absent, GM_ADDR workspace, GM_ADDR tiling, Tiling again, float factor) {
  REGISTER_TILING_DEFAULT(Tiling);
  GET_TILING_DATA(data, tiling);
  ASSERT(absent == nullptr);
  TPipe pipe;
  TQue<TPosition::VECIN, 1> queue;
  pipe.InitBuffer(queue, 1, 256);
  GlobalTensor<DTYPE_X> xGm, spare;
  xGm.SetGlobalBuffer((__gm__ DTYPE_X*)x);
  spare.SetGlobalBuffer((__gm__ DTYPE_X*)workspace);
  LocalTensor<DTYPE_X> local = queue.AllocTensor<DTYPE_X>();
  DataCopy(local, xGm, data.count);
  PipeBarrier<PIPE_ALL>();
  Muls(local, local, factor, data.count);
  Adds(local, local, again.shift, data.count);
  PipeBarrier<PIPE_ALL>();
  DataCopy(spare, local, 64);
  DataCopy(xGm, local, data.count);
  queue.FreeTensor(local);
}
"""


@pytest.fixture(scope="module")
def add():
    return emulator.Kernel(ADD)


@pytest.fixture
def emulate(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", X)
    np.save("y.npy", Y)

    def emulate(*arguments):
        status = main(["emulate", *map(str, arguments)])
        return status, "".join(capsys.readouterr())

    return emulate


def test_the_manuals_command_runs_the_tutorial_kernel(emulate):
    page = (ROOT / "docs/ascend/emulator.md").read_text()
    command, output = re.search(
        r"^\$ basalt-npu emulate (.*?)\n(.*?)```", page, re.M | re.S
    ).groups()
    source, *arguments = shlex.split(command)
    assert emulate(ROOT / source, *arguments) == (0, output)
    np.testing.assert_array_equal(np.load("z.npy"), X + Y)


def test_raw_files_and_foreign_arrays_give_the_same_on_a2(emulate, tmp_path):
    X.tofile("input x.bin")
    np.save("y.npy", np.asfortranarray(Y.reshape(8, 2048)).astype(">f2"))
    arguments = "input x.bin", "y.npy", "out:z.bin:float16:8x2048", 16384
    assert emulate(ADD, "--soc=a2", *arguments, "--cores=4")[0] == 0
    assert (tmp_path / "z.bin").read_bytes() == (X + Y).tobytes()


def test_every_kind_of_argument_reaches_the_kernel(emulate, tmp_path):
    (tmp_path / "scale.asc").write_text(SCALE)
    np.save("x.npy", np.arange(16, dtype=np.float32))
    np.array((16, 0.25), "i4,f4").tofile("tiling.bin")
    arguments = ["inout:x.npy", "null", "workspace:256", "tiling.bin", "tiling.bin", -1.5]
    status, text = emulate("scale.asc", *arguments, "-DDTYPE_X=float")
    assert status == 0, text
    np.testing.assert_array_equal(np.load("x.npy"), np.arange(16) * -1.5 + 0.25)

    (tmp_path / "short.bin").write_bytes(b"1234")
    arguments[3] = "short.bin"
    assert "bytes 0 to 8 of argument 4" in emulate("scale.asc", *arguments, "-DDTYPE_X=float")[1]


def test_a_fault_is_printed_and_no_output_is_written(emulate, tmp_path):
    status, text = emulate(ADD, "x.npy", "y.npy", "out:z.npy:float16:16384", 8192)
    assert status == 2
    assert "no copy wrote byte 16384 of argument 3" in text
    assert not (tmp_path / "z.npy").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.cpp", "x.npy"], "No such file or directory: 'missing.cpp'"),
        ([ADD, "missing.npy"], "No such file or directory: 'missing.npy'"),
        ([ADD, "out:z.npy:float16"], "expected out:FILE:DTYPE:SHAPE"),
        ([ADD, "out:z.npy:fp16:8"], "'fp16' not understood"),
        ([ADD, "workspace:-1"], "expected workspace:BYTES"),
        ([ROOT / "benchmarks/published_kernels.cpp", "x.npy"], "got add, load, gelu"),
        ([ADD, "x.npy", "--entry=nothing"], "does not compile for the emulator"),
    ],
)
def test_a_bad_command_gives_a_message(emulate, arguments, message):
    status, text = emulate(*arguments)
    assert status == 2
    assert message in text


def test_a_missing_compiler_is_named(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler -O2")
    with pytest.raises(RuntimeError, match="'no-such-compiler' was not found"):
        emulator.Kernel(ADD)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({0: [1.0]}, TypeError, "argument 1 is a pointer and needs an array, got list"),
        ({1: Y[::2]}, ValueError, "argument 2 must be C-contiguous"),
        ({1: Y.astype(">f2")}, ValueError, "argument 2 must be in the machine's byte order"),
        (
            {2: emulator.Output(np.frombuffer(b"00" * 4))},
            ValueError,
            "argument 3 must be writeable",
        ),
        ({2: X.copy()}, emulator.KernelError, "writes to argument 3, which is no output"),
        ({3: 1.5}, TypeError, "argument 4 must be a number of type uint32, got float"),
        ({3: -1}, ValueError, "argument 4 must fit in uint32, got -1"),
        ({3: 100}, emulator.KernelError, r"ASSERT at add_kernel.cpp:\d+: totalLength %"),
        ({4: 0}, TypeError, "add_kernel takes 4 arguments, got 5"),
    ],
)
def test_a_bad_argument_is_named(add, changes, error, message):
    arguments = dict(enumerate([X, Y, emulator.Output(np.empty_like(X)), 16384])) | changes
    with pytest.raises(error, match=message):
        add.launch(*arguments.values())


def test_more_blocks_than_cores_are_refused(add):
    with pytest.raises(ValueError, match="cores must be from 1 to 64, got 65"):
        add.launch(cores=65)


def test_ctrl_c_ends_a_launch():
    """Uninterrupted, this plan would take hours."""
    code = """
import os, signal, threading
from basalt_sim import _emulator
signal.signal(signal.SIGINT, signal.default_int_handler)
matrix, vector, scalar = (("float32", [2**22] * rank) for rank in (2, 1, 0))
threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
inputs = [matrix] * 2 + [vector] * 2 + [scalar] * 3 + [vector] * 2 + [scalar, None, None]
_emulator.count(inputs, 64, 2**17)
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, timeout=60)
    assert result.returncode == -signal.SIGINT
    assert b"KeyboardInterrupt" in result.stderr
