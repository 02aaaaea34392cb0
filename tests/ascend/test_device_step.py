"""The whole step's route to an NPU. The emulator stands in for the device, the host's memory for
the device's, and a script for CANN's compiler."""

import ctypes
import dataclasses
import gc
import json
import os
import platform
import re
import shutil
import subprocess
import sys
import warnings

import pytest
import torch
from basalt_npu.optim.engines.npu import self_check
from basalt_npu.optim.engines.trials import HOST, TRIALS
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.flop_counter import FlopCounterMode

from basalt_npu import CAME
from basalt_npu._npu import binding, cache
from basalt_npu.ops.backends import BACKENDS
from basalt_npu.optim import engines
from basalt_npu.optim.engines import npu
from basalt_sim.conformance.verdicts import judge
from basalt_sim.emulator import step
from support.ascend import CXX, ROOT

A950, A2 = "Ascend950PR_9579", "Ascend910B3"
HEADERS = ROOT / "simulator/emulator/include"
SHAPES = [(40, 24), (150, 130), (17,)]

# It finds every header that the sources include, and gives a library whose function does nothing.
BISHENG = """#!/bin/bash
here=$(dirname "$0")
[[ $1 != --version ]] || exit 0
echo "$*" >>"$here/builds"
if [[ $BROKEN ]]; then echo "came_step.cpp:9: error: $BROKEN" && exit 1; fi
for argument; do
  case $argument in
    --npu-arch=dav-*) flags+=("-D__NPU_ARCH__=${{argument#*dav-}}") ;;
    -I* | -D* | *.asc) flags+=("$argument") ;;
  esac
done
{cxx} -E -x c++ -I{headers} "${{flags[@]}}" | grep -q 'void launch_came_step(' || exit 1
cp {library} "${{@: -1}}"
"""


@pytest.fixture(scope="module")
def empty_library(tmp_path_factory):
    path = tmp_path_factory.mktemp("library") / "empty.so"
    source = 'extern "C" void launch_came_step() {}'
    subprocess.run([CXX, "-shared", "-xc++", "-", "-o", path], input=source, text=True, check=True)
    return path


class Binding:
    """csrc/npu/step_binding.cpp on the emulator, which faults on an address outside `tensors`."""

    def __init__(self, machine):
        self.machine = machine
        self.launches = []
        self.queue = None  # If it is a list, launches wait there until `synchronize`.
        self.blocked = set()
        self.after_launch = lambda tensors: None
        self._loaded = None, None

    def find_blocked(self, tensors):
        return [index for index, t in enumerate(tensors) if t.data_ptr() in self.blocked]

    def launch(self, function, table, stages, cores, work, tensors):
        (library,) = cache.folder().glob("came_step-*.so")
        assert function == ctypes.cast(ctypes.CDLL(library).launch_came_step, ctypes.c_void_p).value
        assert max(cores) <= self.machine.cores
        launches = [step.Launch(*each, 0) for each in zip(stages, cores, work, strict=True)]
        self.launches += launches
        if self.queue is None:
            self._run(table, launches, tensors)
        else:
            self.queue.append((table, launches, tensors))

    def synchronize(self):
        while self.queue:
            self._run(*self.queue.pop(0))

    def _run(self, table, launches, tensors):
        if self._loaded[0] is not table:
            *spans, workspace = [(tensor.data_ptr(), tensor.nbytes) for tensor in tensors]
            soc = "950" if self.machine.soc == A950 else "a2"
            device = step.Device(soc, self.machine.cores, table.numpy(), [], spans, workspace)
            self._loaded = table, device
        self._loaded[1].launch(launches)
        self.after_launch(tensors)


@pytest.fixture
def device(machine, empty_library, monkeypatch, tmp_path):
    """Makes the host an NPU that has not been used yet. It gives the stand-in binding."""
    compiler = tmp_path / "bin/bisheng"
    compiler.parent.mkdir()
    compiler.write_text(BISHENG.format(cxx=CXX, headers=HEADERS, library=empty_library))
    compiler.chmod(0o755)
    monkeypatch.setenv("PATH", f"{compiler.parent}:{os.environ['PATH']}")
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("ASCEND_HOME_PATH", raising=False)

    stand_in = Binding(machine)
    monkeypatch.setattr(binding, "load", {"step_binding": stand_in}.get)
    monkeypatch.setattr(torch.Tensor, "pin_memory", torch.Tensor.clone)
    monkeypatch.setattr(npu, "DEVICE_TYPE", "cpu")
    monkeypatch.setattr(npu.ENGINE, "__dict__", vars(npu.NpuEngine()))
    for name in ("auto", "npu"):
        chain = tuple(engine for engine in engines.BACKENDS[name].engines if engine != "cpu")
        monkeypatch.setitem(engines.BACKENDS, name, engines.Backend(chain))
    return stand_in


@pytest.fixture
def quick_check(monkeypatch):
    """For tests of other things than the self-check, which then takes its smallest step only."""
    monkeypatch.setattr(self_check, "TRIALS", TRIALS[-1:])


def optimizer(backend, shapes=SHAPES, **options):
    generator = torch.Generator().manual_seed(0)
    params = [torch.randn(shape, generator=generator).requires_grad_() for shape in shapes]
    return CAME(params, lr=0.01, weight_decay=0.1, backend=backend, **options)


def params_of(opt):
    return opt.param_groups[0]["params"]


def train(opt, steps=2):
    generator = torch.Generator().manual_seed(1)
    for _ in range(steps):
        for param in params_of(opt):
            param.grad = torch.randn(param.shape, generator=generator)
        opt.step()
    return opt


def assert_same(opt, other):
    got, want = ((params_of(each), each.state_dict()["state"]) for each in (opt, other))
    torch.testing.assert_close(got, want, rtol=0, atol=0)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("backend", "soc", "architecture", "emulator"),
    [("auto", A950, "dav-3510", "emulator"), ("npu", A2, "dav-2201", "emulator:a2")],
)
def test_first_use_compiles_checks_every_stage_and_then_steps(
    device, machine, tmp_path, backend, soc, architecture, emulator
):
    machine.soc = soc
    random_state = torch.get_rng_state()
    assert_same(train(optimizer(backend)), train(optimizer(emulator)))
    assert torch.equal(torch.get_rng_state(), random_state)
    (build,) = (tmp_path / "bin/builds").read_text().splitlines()
    assert {f"--npu-arch={architecture}", "-ffp-contract=off"} <= set(build.split())

    header = (ROOT / "op_kernel/came_step_table.h").read_text()
    stages = re.findall(r"^  \w+,", header.split("enum class Stage")[1].split("}")[0], re.M)
    assert {launch.stage for launch in device.launches} == set(range(len(stages)))
    device.launches.clear()
    train(optimizer(backend, [(4, 4)]), steps=1)
    assert len(device.launches) == 1  # The self-check has not run again.


def no_compiler(device, monkeypatch, tmp_path):
    (tmp_path / "bin/bisheng").unlink()
    return "bisheng, is neither on the PATH"


def compile_error(device, monkeypatch, tmp_path):
    monkeypatch.setenv("BROKEN", "no such call")
    return "error: no such call"


def unwritable_cache(device, monkeypatch, tmp_path):
    (tmp_path / "cache").touch()
    return "cache/basalt_npu"


def library_that_does_not_load(device, monkeypatch, tmp_path):
    (tmp_path / "bin/bisheng").write_text('#!/bin/bash\n[[ $# = 1 ]] || echo no >"${@: -1}"\n')
    return r"OSError: .*came_step-\w+.so"


def other_chip(device, monkeypatch, tmp_path):
    device.machine.soc = "Ascend310P3"
    return "got Ascend310P3"


def failing_launch(device, monkeypatch, tmp_path):
    def fail(tensors):
        raise RuntimeError("vector core exception")

    device.after_launch = fail
    return "vector core exception"


def silent_launch(device, monkeypatch, tmp_path):
    monkeypatch.setattr(device, "launch", lambda *arguments: None)
    return "self-check step-f32 differs from the torch engine"


def slightly_wrong_kernel(device, monkeypatch, tmp_path):
    def spoil(tensors):
        *_, state, _ = tensors
        state[-1] *= 1.001

    device.after_launch = spoil
    return r"exp_avg_sq of shape \(9001,\): 1 of 9001 differ; first at \[9000\]"


@pytest.mark.parametrize(
    "fault",
    [
        no_compiler, compile_error, unwritable_cache, library_that_does_not_load, other_chip,
        failing_launch, silent_launch, slightly_wrong_kernel,
    ],
)  # fmt: skip
def test_any_failure_warns_once_and_the_torch_engine_takes_every_step(
    device, monkeypatch, tmp_path, fault
):
    reason = fault(device, monkeypatch, tmp_path)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        optimizers = [train(optimizer(backend)) for backend in ("auto", "npu")]
    (warning,) = caught
    assert re.search(f"torch engine takes over.*{reason}", str(warning.message))
    for each in optimizers:
        assert_same(each, train(optimizer("torch")))


def test_a_warning_that_is_an_error_leaves_the_tensors_untouched(device, monkeypatch, tmp_path):
    no_compiler(device, monkeypatch, tmp_path)
    opt = optimizer("auto")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with pytest.raises(UserWarning):
            train(opt)
        assert_same(opt, optimizer("auto"))
        assert_same(train(opt), train(optimizer("torch")))


@pytest.mark.filterwarnings("error")
def test_the_compiler_is_found_under_ascend_home_path(device, quick_check, monkeypatch, tmp_path):
    shutil.move(tmp_path / "bin", tmp_path / f"{platform.machine()}-linux/ccec_compiler/bin")
    monkeypatch.setenv("ASCEND_HOME_PATH", str(tmp_path))
    assert_same(train(optimizer("auto")), train(optimizer("emulator")))


@pytest.mark.filterwarnings("error")
def test_the_self_check_ignores_the_users_defaults(device):
    opt = optimizer("auto")
    for param in params_of(opt):
        param.grad = torch.ones_like(param)
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.device("meta"), torch.autocast("cpu"):
            opt.step()
    finally:
        torch.set_default_dtype(torch.float32)
    assert device.launches


def test_queued_steps_keep_their_tensors_alive_and_no_longer(device, quick_check):
    opt = train(optimizer("auto"), steps=1)
    device.queue = []
    train(opt, steps=2)
    gradient = StorageWeakRef(params_of(opt)[1].grad.untyped_storage())
    opt.zero_grad()
    gc.collect()
    assert not gradient.expired()
    device.synchronize()
    assert gradient.expired()
    assert_same(opt, train(train(optimizer("emulator"), steps=1), steps=2))


def test_autograd_notices_the_step(device, quick_check):
    opt = train(optimizer("auto"))
    loss = params_of(opt)[0].square().sum()
    train(opt, steps=1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.filterwarnings("error")
def test_what_the_kernel_cannot_reach_goes_to_the_torch_engine(device, quick_check):
    shapes = [*SHAPES, (6, 5, 3, 3)]
    opt = optimizer("auto", shapes)
    device.blocked = {params_of(opt)[1].data_ptr()}
    train(opt)
    references = [train(optimizer(backend, shapes)) for backend in ("emulator", "torch")]
    for index, (param, *wanted) in enumerate(zip(*map(params_of, (opt, *references)), strict=True)):
        assert torch.equal(param, wanted[index % 2])
    assert not torch.equal(*(params_of(each)[1] for each in references))


def test_a_dispatch_mode_sees_the_torch_engine(device):
    with FlopCounterMode(display=False):
        opt = train(optimizer("auto"))
    assert_same(opt, train(optimizer("torch")))
    assert not device.launches


def test_the_launch_function_fits_its_declaration_and_the_kernel():
    """Only CANN's compiler knows <<<...>>>, so the launch becomes a plain call here."""
    source = re.sub(r"<<<.*>>>", "", (cache.SOURCES / "step_launch.asc").read_text())
    flags = ["-std=c++17", "-D__NPU_ARCH__=3510", f"-I{HEADERS}", f"-I{cache.SOURCES}"]
    subprocess.run([CXX, *flags, "-fsyntax-only", "-xc++", "-"], input=source.encode(), check=True)


def test_other_devices_load_nothing_of_this_route():
    code = """
import sys, torch, basalt_npu
param = torch.ones(3, 4, device="meta")
param.grad = torch.ones_like(param)
basalt_npu.CAME([param], lr=0.1).step()
assert not [name for name in sys.modules if name.endswith(("launcher", "_emulator"))]
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def verify(command, tmp_path, *arguments):
    status, text = command("verify", *arguments, "--report", tmp_path / "report.json")
    return status, text, json.loads((tmp_path / "report.json").read_text())["results"]


def test_every_host_engine_passes_verifys_steps(command, tmp_path):
    status, text, results = verify(command, tmp_path, "--case=step-*")
    assert status == 0, text
    assert [(result["case"], result["backend"]) for result in results] == [
        (trial.name, engine)
        for trial in TRIALS
        for engine in ("cpu", "emulator", "emulator:a2", "torch")
    ]


@pytest.mark.parametrize("trial", TRIALS[:-1], ids=lambda trial: trial.name)
def test_no_bound_hides_a_step_that_is_a_twentieth_too_long(trial):
    cpu = engines.load("cpu")
    want = trial.run(cpu, HOST)
    got = dataclasses.replace(trial, options={**trial.options, "lr": 0.525}).run(cpu, HOST)
    assert judge(got, want, trial.error_bounds(want)).detail.startswith("param of shape")


def flip_a_last_bit(tensors):
    tensors[-2].view(torch.int32)[-1] ^= 1


def add_a_thousandth(tensors):
    tensors[-2][-1] *= 1.001


@pytest.mark.parametrize(
    ("soc", "spoil", "result"),
    [
        (A950, len, "exact"),
        (A950, flip_a_last_bit, "MISMATCH"),
        (A2, flip_a_last_bit, "close"),
        (A2, add_a_thousandth, "MISMATCH"),
    ],
)
def test_verify_wants_the_emulators_bits_of_a_950_and_a_bound_of_a2(
    command, device, machine, tmp_path, soc, spoil, result
):
    machine.soc, device.after_launch = soc, spoil
    status, _, (found,) = verify(command, tmp_path, "--backend=npu", "--case=step-f32")
    assert (status, found["result"]) == (int(result == "MISMATCH"), result)


def test_verify_reports_a_failed_build_and_needs_no_package_for_the_step(
    command, device, monkeypatch, tmp_path
):
    reason = compile_error(device, monkeypatch, tmp_path)
    monkeypatch.setattr(BACKENDS["npu"], "unavailable_reason", lambda: "no package")
    status, text = command("verify", "--backend=npu")
    assert status == 2
    assert "cannot run: no package. --case 'step-*' can run without it" in text
    _, text = command("verify", "--case=one-element", "--case=step-nan-f16")
    assert "Not checked: the operator on npu (no package)" in text

    (tmp_path / "bin/builds").unlink()
    status, _, results = verify(command, tmp_path, "--backend=npu", "--case=step-*")
    assert status == 1
    assert [reason in result["detail"] for result in results] == [True] * len(TRIALS)
    assert len((tmp_path / "bin/builds").read_text().splitlines()) == 1
