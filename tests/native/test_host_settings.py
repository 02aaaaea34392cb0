"""One instruction set, one thread count and one fork guard serve all native code."""

import os
import subprocess
import sys
from pathlib import Path

from basalt_npu.core import VectorMath
from support.host import INSTRUCTION_SETS, host

HERE = Path(__file__).parent


def run_python(*arguments, **environment):
    paths = os.pathsep.join([str(HERE.parent), os.environ.get("PYTHONPATH", "")])
    env = os.environ | {"PYTHONPATH": paths} | environment
    return subprocess.run([sys.executable, *arguments], env=env, capture_output=True, text=True)


def test_a_child_forked_after_only_torch_used_threads_gets_the_parents_results():
    result = run_python(HERE / "forked_child.py")
    expected = [f"{name} True" for name in ("operator", "optimizer", "core", "runtime")]
    assert result.stdout.splitlines() == expected, result.stderr


def test_the_environment_chooses_the_instruction_set_of_every_extension():
    code = (
        "from basalt_npu import _cpu, core;"
        "print(_cpu.instruction_set(), core.VectorMath.species_length())"
    )
    result = run_python("-c", code, BASALT_NPU_ISA="baseline")
    assert result.stdout == "baseline 2\n", result.stderr


def test_an_unknown_instruction_set_is_refused_with_the_choices():
    error = run_python("-c", "import basalt_npu", BASALT_NPU_ISA="avx9").stderr
    assert "ValueError: BASALT_NPU_ISA must be" in error
    assert f"({', '.join(INSTRUCTION_SETS)}), got 'avx9'" in error


def test_core_follows_a_change_of_instruction_set():
    for name in INSTRUCTION_SETS:
        with host(isa=name):
            assert VectorMath.species_length() == (4 if name.startswith("avx") else 2)
