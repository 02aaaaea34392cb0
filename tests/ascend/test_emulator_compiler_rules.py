"""Mistakes that only CANN's compiler would see, each made in a copy of the real kernels."""

import os
import shutil
import subprocess
import sys

import pytest

from basalt_sim import emulator
from support.ascend import CXX, PART4_FLOATS, ROOT


@pytest.fixture
def edited(tmp_path):
    """Makes one edit in a copy of a kernel's file, and gives that kernel's entry file."""

    def edit(name, old, new=""):
        folder = shutil.copytree(ROOT / "op_kernel", tmp_path / "op_kernel")
        text = (folder / name).read_text()
        assert old in text
        (folder / name).write_text(text.replace(old, new, 1))
        return folder / (
            "came_step.cpp" if name.startswith("came_step") else "apply_came_part4.cpp"
        )

    return edit


def check_with_clang(*sources):
    command = [ROOT / "scripts/check_kernels.sh", *sources]
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PATH": path})


def entries_without_a_kernel_type(source):
    """With __CUDA__ defined, the header leaves a mark for __global__ and for a kernel type."""
    include = ROOT / "simulator/emulator/include"
    command = [CXX, "-E", "-D__CUDA__", "-D__NPU_ARCH__=3510", "-I", include, source]
    entries = subprocess.check_output(command, text=True).split('annotate("entry")')[1:]
    assert entries
    return sum('"kernel type"' not in entry for entry in entries)


def test_clang_accepts_sound_kernels():
    result = check_with_clang(
        ROOT / "op_kernel/apply_came_part4.cpp", ROOT / "examples/add_kernel.cpp"
    )
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("apply_came_part4.h", "__aicore__ inline void Sweep", "inline void Sweep", "Sweep"),
        # Only A2 compiles the first definition of Root.
        ("apply_came_part4_common.h", "__aicore__ inline void Root(", "inline void Root(", "Root"),
        ("apply_came_part4_common.h", "<__gm__ T*>", "<T*>", "reinterpret_cast"),
        ("apply_came_part4_scalars.h", "GM_ADDR lr;", "uint8_t* lr;", "cannot initialize"),
        ("came_step_decision.h", "__aicore__ inline void Decide(", "inline void Decide(", "Decide"),
        # Only A2 compiles the calls that end with a barrier.
        ("came_step_calls.h", "__aicore__ inline void Name", "inline void Name", "'Muls'"),
        ("came_step_memory.h", "<GM_ADDR>(address)", "<uint8_t*>(address)", "'Global'"),
    ],
)
def test_clang_catches_a_missing_qualifier(edited, name, old, new, message):
    result = check_with_clang(edited(name, old, new))
    assert result.returncode != 0
    assert message in result.stderr


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("#if __NPU_ARCH__ != 3510", "#if __NPU_ARCH__ == 2201", "unknown type name 'DivConfig'"),
        ("#elif __NPU_ARCH__ == 3510", "#elif __NPU_ARCH__ != 2201", "GetCtrlSpr"),
    ],
)
def test_clang_catches_the_950s_names_in_the_pass_for_the_host(edited, old, new, message):
    """Neither edit changes what either chip compiles."""
    result = check_with_clang(edited("apply_came_part4_common.h", old, new))
    assert result.returncode != 0
    assert message in result.stderr


@pytest.mark.parametrize("source", sorted(ROOT.glob("op_kernel/*.cpp")), ids=lambda path: path.name)
def test_every_entry_states_its_kernel_type(source):
    """The 950's compiler does not infer it."""
    assert entries_without_a_kernel_type(source) == 0


def test_a_dropped_kernel_type_is_noticed(edited):
    source = edited("apply_came_part4.cpp", "KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);")
    assert entries_without_a_kernel_type(source) == 1


def test_a_dropped_tiling_registration_does_not_compile(edited):
    source = edited("apply_came_part4.cpp", "REGISTER_TILING_DEFAULT(ApplyCamePart4TilingData);")
    with pytest.raises(RuntimeError, match="RegisteredTilingData"):
        emulator.Kernel(source, flags=PART4_FLOATS)
