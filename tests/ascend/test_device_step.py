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

import numpy as np
import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.flop_counter import FlopCounterMode

from basalt_npu import CAME
from basalt_npu._npu import binding, cache
from basalt_npu._verify.trials import HOST
from basalt_npu.ops.backends import BACKENDS
from basalt_npu.optim import engines
from basalt_npu.optim.engines.ascend import NPU, npu, self_check
from basalt_npu.optim.engines.ascend.emulated import EmulatedEngine
from basalt_npu.optim.engines.ascend.trials import TRIALS
from basalt_sim import planner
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
{cxx} -E -x c++ -I{headers} -I{cann} "${{flags[@]}}" | grep -q 'int launch_came_step(' || exit 1
cp {library} "${{@: -1}}"
"""


# What step_launch.asc uses of CANN's runtime. A launch is reduced to its number of cores and work.
ACL = """#include <cstdint>
#include <cstdio>
using aclError = int;
enum { ACL_SUCCESS, ACL_RT_THREAD_LEVEL, ACL_RT_DEV_RES_VECTOR_CORE };
int lastError = 7;  // Of some earlier call.
aclError aclrtGetLastError(int) { const int error = lastError; lastError = 0; return error; }
aclError aclrtGetStreamResLimit(void*, int, uint32_t* limit) { *limit = 20; return 0; }
void Launch(uint32_t cores, int, void*, uint8_t*, int64_t work, int64_t) {
  std::printf("%u ", cores);
  lastError = work < 0 ? 507 : 0;
}
"""


@pytest.fixture(scope="module")
def cann_headers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cann")
    (folder / "acl").mkdir()
    (folder / "acl/acl.h").write_text(ACL)
    return folder


@pytest.fixture(scope="module")
def empty_library(tmp_path_factory):
    path = tmp_path_factory.mktemp("library") / "empty.so"
    source = 'extern "C" void launch_came_step() {}'
    subprocess.run([CXX, "-shared", "-xc++", "-", "-o", path], input=source, text=True, check=True)
    return path


class Binding:
    """csrc/npu/step_binding.cpp on the emulator, which faults on memory that it was not given."""

    def __init__(self, machine):
        self.machine = machine
        self.steps = 0
        self.blocked = set()
        self.after_launch = lambda tensors, cores: None

    def is_blocked(self, tensor):
        return tensor.data_ptr() in self.blocked

    def new_launcher(self, function, cores, table, tensors):
        (library,) = cache.folder().glob("came_step-*.so")
        assert function == ctypes.cast(ctypes.CDLL(library).launch_came_step, ctypes.c_void_p).value
        assert cores <= self.machine.cores
        return Launcher(self, cores, table, tensors)


class Launcher:
    def __init__(self, owner, cores, table, tensors):
        self.owner, self.cores, self.table, self.tensors = owner, cores, table, tensors

    def hold(self, gradients):
        self.gradients = [each for each in gradients if each is not None]
        written, gradients_here = map(spans, (self.tensors, self.gradients))
        memory = step.Memory(*spans([self.table]), (0, 0), [], gradients_here, written)
        self.device = step.Device(
            "950" if self.owner.machine.soc == A950 else "a2", self.cores, memory
        )
        addresses = [None if each is None else each.data_ptr() for each in gradients]
        return [index for index, address in enumerate(addresses) if address in self.owner.blocked]

    def launch(self, work, lists, ends_step):
        assert not any(map(self.owner.is_blocked, (*self.gradients, *self.tensors)))
        self.device.launch(planner.Launch(*each, 0) for each in zip(work, lists, strict=True))
        if ends_step:
            self.gradients = None
            self.owner.steps += 1
            self.owner.after_launch(self.tensors[:-3], self.cores)


def spans(tensors):
    return [(each.data_ptr(), each.nbytes()) for each in map(torch.Tensor.untyped_storage, tensors)]


@pytest.fixture
def device(machine, empty_library, cann_headers, monkeypatch, tmp_path):
    """Makes the host an NPU that has not been used yet. It gives the stand-in binding."""
    compiler = tmp_path / "bin/bisheng"
    compiler.parent.mkdir()
    compiler.write_text(
        BISHENG.format(cxx=CXX, headers=HEADERS, cann=cann_headers, library=empty_library)
    )
    compiler.chmod(0o755)
    monkeypatch.setenv("PATH", f"{compiler.parent}:{os.environ['PATH']}")
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("ASCEND_HOME_PATH", raising=False)

    stand_in = Binding(machine)
    monkeypatch.setattr(binding, "load", {"step_binding": stand_in}.get)
    monkeypatch.setattr(npu, "DEVICE_TYPE", "cpu")
    monkeypatch.setattr(NPU, "__dict__", vars(npu.NpuEngine()))
    for name, device_types in {"cpu": (), "npu": ("cpu",)}.items():
        row = engines.ENGINES[name]._replace(device_types=device_types)
        monkeypatch.setitem(engines.ENGINES, name, row)
    return stand_in


@pytest.fixture
def quick_check(monkeypatch):
    """For tests of other things than the self-check, which then takes its last trial only."""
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
def test_first_use_compiles_and_checks_once_and_then_steps(
    device, machine, tmp_path, backend, soc, architecture, emulator
):
    machine.soc = soc
    random_state = torch.get_rng_state()
    assert_same(train(optimizer(backend)), train(optimizer(emulator)))
    assert torch.equal(torch.get_rng_state(), random_state)
    (build,) = (tmp_path / "bin/builds").read_text().splitlines()
    assert {f"--npu-arch={architecture}", "-ffp-contract=off"} <= set(build.split())

    steps = device.steps
    assert steps > 3 * len(TRIALS)
    train(optimizer(backend), steps=1)
    assert device.steps == steps + 1


def test_the_self_check_runs_every_stage_as_training_does():
    """Some core goes on to a further unit, to a further item, and to a further list."""
    header = (ROOT / "op_kernel/came_step_table.h").read_text()
    stages = re.findall(r"^  (\w+),", header.split("enum class Stage")[1].split("}")[0], re.M)
    items, lists_for_a_core = [], 0
    for spread in self_check.SPREADS.values():
        for trial in TRIALS:
            slots, _ = trial.slots(HOST)
            program = EmulatedEngine("950", spread).bind(slots, len(slots) * [0])
            items.append(program.plan.items())
            most = max(launch.lists for launch in program.plan.launches)
            lists_for_a_core = max(lists_for_a_core, most / program.cores)
    items = np.concatenate(items)

    def stages_of(chosen):
        return {stages[stage] for stage in items["stage"][chosen]}

    single = {"ADD_NORMS", "CLIP", "WHOLE_VECTOR", "WHOLE_STACK"}
    assert stages_of(items["count"] > 1) == set(stages) - single
    assert stages_of(items["next"] != 0) == set(stages)
    assert lists_for_a_core > 1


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
    def fail(tensors, cores):
        raise RuntimeError("vector core exception")

    device.after_launch = fail
    return "vector core exception"


def silent_launch(device, monkeypatch, tmp_path):
    monkeypatch.setattr(Launcher, "launch", lambda *arguments: None)
    return "self-check step-f32 differs from the torch engine"


def slightly_wrong_kernel(device, monkeypatch, tmp_path):
    device.after_launch = add_a_thousandth
    return r"exp_avg_sq of shape \(9001,\): 1 of 9001 differ; first at \[9000\]"


def wrong_only_when_a_core_has_more_work(device, monkeypatch, tmp_path):
    device.after_launch = lambda tensors, cores: cores == 1 and flip_a_last_bit(tensors, cores)
    return "self-check step-f32 gives other bits on one core"


def constant_noise(device, monkeypatch, tmp_path):
    """As if integer products saturated. Each result is still a neighbour of the right one."""
    table = planner.Plan.table

    def without_noise(*arguments):
        words = table(*arguments)
        place = words[5] // 8  # Header::roundingWords
        words[place + 8 : place + 8 + 3072 // 2] = 0
        return words

    monkeypatch.setattr(planner.Plan, "table", without_noise)
    monkeypatch.setattr(self_check, "TRIALS", TRIALS[-1:])
    return r"random rounding takes [45]\d.\d% of the weights below the nearest and 0.0% above"


@pytest.mark.parametrize(
    "fault",
    [
        no_compiler, compile_error, unwritable_cache, library_that_does_not_load, other_chip,
        failing_launch, silent_launch, slightly_wrong_kernel, wrong_only_when_a_core_has_more_work,
        constant_noise,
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
        assert all(re.search(reason, row.reason) for row in each.explain())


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
    assert device.steps


def test_no_gradient_outlives_its_step(device, quick_check):
    opt = train(optimizer("auto"))
    gradient = StorageWeakRef(params_of(opt)[1].grad.untyped_storage())
    opt.zero_grad()
    gc.collect()
    assert gradient.expired()


def test_autograd_notices_the_step(device, quick_check):
    opt = train(optimizer("auto"))
    loss = params_of(opt)[0].square().sum()
    train(opt, steps=1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.filterwarnings("error")
def test_blocked_weights_go_to_the_torch_engine(device, quick_check):
    opt = optimizer("auto")
    device.blocked = {params_of(opt)[1].data_ptr()}
    train(opt)
    assert [row.engine for row in opt.explain()] == ["npu", "torch", "npu"]
    assert "blocked format" in opt.explain()[1].reason
    references = [train(optimizer(backend)) for backend in ("emulator", "torch")]
    for index, (param, *wanted) in enumerate(zip(*map(params_of, (opt, *references)), strict=True)):
        assert torch.equal(param, wanted[index % 2])


@pytest.mark.filterwarnings("error")
def test_a_gradient_that_comes_blocked_in_a_later_step_is_read_from_a_copy(device, quick_check):
    opt, want = (train(optimizer(backend)) for backend in ("auto", "emulator"))
    device.blocked = {params_of(opt)[1].grad.data_ptr()}
    for each in (opt, want):
        params_of(each)[0].grad = None
        each.step()
    assert_same(opt, want)


def test_a_blocked_state_is_stored_anew(device, quick_check):
    opt, want = (train(optimizer(backend)) for backend in ("auto", "emulator"))
    state = opt.state[params_of(opt)[1]]
    state["exp_avg"] = state["exp_avg"].clone()
    memory = state["exp_avg"].untyped_storage()  # Held, so that nothing else gets its address.
    device.blocked = {memory.data_ptr()}
    assert_same(train(opt), train(want))


def test_a_dispatch_mode_sees_the_torch_engine(device):
    with FlopCounterMode(display=False):
        opt = train(optimizer("auto"))
    assert_same(opt, train(optimizer("torch")))
    assert not device.steps


def test_launches_keep_to_the_streams_cores_and_stop_at_a_failure(cann_headers, tmp_path):
    """Only CANN's compiler knows <<<...>>>, so the launch becomes a plain call here."""
    source = (cache.SOURCES / "step_launch.asc").read_text().replace('#include "came_step.cpp"', "")
    source = re.sub(r"came_step<<<(.*)>>>\(", r"Launch(\1, ", source)
    source += """int main() {
      const int64_t good[] = {1, 1, 1}, bad[] = {1, -1, 1}, lists[] = {5, 64, 9};
      std::printf("= %d\\n", launch_came_step(nullptr, 48, nullptr, 3, good, lists));
      std::printf("= %d\\n", launch_came_step(nullptr, 8, nullptr, 3, bad, lists));
    }"""
    flags = [f"-I{cann_headers}", f"-I{cache.SOURCES}", "-o", tmp_path / "launch"]
    subprocess.run([CXX, *flags, "-xc++", "-"], input=source.encode(), check=True)
    assert subprocess.check_output(tmp_path / "launch", text=True) == "5 20 9 = 0\n5 8 = 507\n"


def test_the_launch_fits_the_kernel(cann_headers):
    source = re.sub(r"<<<.*>>>", "", (cache.SOURCES / "step_launch.asc").read_text())
    flags = ["-std=c++17", "-DEMU_HOST_PASS", *(f"-I{each}" for each in (HEADERS, cann_headers))]
    command = [CXX, *flags, f"-I{cache.SOURCES}", "-fsyntax-only", "-xc++", "-"]
    subprocess.run(command, input=source.encode(), check=True)


def test_other_devices_load_nothing_of_this_route_and_the_route_no_emulator():
    code = """
import sys, torch, basalt_npu
param = torch.ones(3, 4, device="meta")
param.grad = torch.ones_like(param)
basalt_npu.CAME([param], lr=0.1).step()
assert not [name for name in sys.modules if name.endswith(("ascend", "_planner"))]
import basalt_npu.optim.engines.ascend
assert "basalt_sim._planner" in sys.modules and "basalt_sim._emulator" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def verify(command, tmp_path, *arguments):
    status, text = command("verify", *arguments, "--report", tmp_path / "report.json")
    return status, text, json.loads((tmp_path / "report.json").read_text())["results"]


@pytest.mark.parametrize("trial", TRIALS, ids=lambda trial: trial.name)
def test_no_bound_hides_a_step_that_is_a_twentieth_too_long(trial):
    if trial.name == "step-nan-f16":
        trial = dataclasses.replace(trial, edit_gradient=None)
    cpu = engines.load("cpu")
    want = trial.run(cpu, HOST)
    got = dataclasses.replace(trial, options={**trial.options, "lr": 0.525}).run(cpu, HOST)
    assert judge(got, want, trial.error_bounds(want)).detail.startswith("param of shape")


def flip_a_last_bit(tensors, cores):
    tensors[-1].view(torch.int32)[-1] ^= 1


def flip_it_on_one_core(tensors, cores):
    if cores == 1:
        flip_a_last_bit(tensors, cores)


def add_a_thousandth(tensors, cores):
    tensors[-1][-1] *= 1.001


@pytest.mark.parametrize(
    ("soc", "spoil", "result"),
    [
        (A950, lambda tensors, cores: None, "exact"),
        (A950, flip_a_last_bit, "MISMATCH"),
        (A2, flip_a_last_bit, "close"),
        (A2, add_a_thousandth, "MISMATCH"),
        (A2, flip_it_on_one_core, "MISMATCH"),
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
