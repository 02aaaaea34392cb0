"""`pip install ./simulator`, in an environment with nothing but NumPy and ml_dtypes."""

import importlib.metadata
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import basalt_npu
from support.ascend import ROOT


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    pytest.importorskip("scikit_build_core")
    site = tmp_path_factory.mktemp("site")
    install = ["pip", "install", "--no-build-isolation", "--no-deps", "--no-index", "--target"]
    command = [sys.executable, "-m", *install, site, ROOT / "simulator"]
    subprocess.run(command, env=os.environ | {"CC": "false", "CXX": "false"}, check=True)
    for module in (np, ml_dtypes):
        (site / module.__name__).symlink_to(Path(module.__file__).parent.resolve())
    return site


def run(site, code):
    # -S hides everything that is installed, and -E the caller's PYTHONPATH.
    command = [sys.executable, "-S", "-E", "-c", code]
    return subprocess.run(command, cwd=site, capture_output=True, text=True)


def test_it_is_pure_python_with_our_version(site):
    (installed,) = importlib.metadata.distributions(path=[str(site)])
    assert installed.version == basalt_npu.__version__
    assert [re.split("[>=]", need)[0] for need in installed.requires] == ["ml-dtypes", "numpy"]
    assert "Tag: py3-none-any" in installed.read_text("WHEEL")


def test_the_manuals_recipe_passes_there_and_catches_a_mistake(site):
    section = (
        (ROOT / "docs/ascend/operator.md").read_text().split("## Test your own implementation")[1]
    )
    recipe = re.search(r"```python\n(.*?)```", section, re.DOTALL)[1]
    assert run(site, recipe).stderr == ""
    assert "AssertionError" in run(site, recipe.replace("/ cols *", "/ rows *")).stderr


def test_its_command_exports_cases_and_compares_outputs(site, tmp_path):
    def verify(*arguments):
        command = [sys.executable, "-S", site / "bin/basalt-sim", "verify", "--case=*-bf16"]
        options = {"cwd": tmp_path, "env": {"PYTHONPATH": str(site)}, "capture_output": True}
        return subprocess.run([*command, *arguments], **options).returncode

    assert verify() == 2
    assert verify("--export=cases") == 0
    assert verify("--compare=cases") == 2
    shutil.copytree(
        tmp_path / "cases", tmp_path / "results", ignore=shutil.ignore_patterns("*.json")
    )
    assert verify("--compare=results") == 0
    wrong = tmp_path / "results/ties-bf16/c_out.bin"
    wrong.write_bytes(bytes(wrong.stat().st_size))
    assert verify("--compare=results", "--inexact", "--report=report.json") == 1
    report = json.loads((tmp_path / "report.json").read_text())
    assert [r["case"] for r in report["results"] if not r["passed"]] == ["ties-bf16"]
    assert report["versions"]["basalt-sim"] == basalt_npu.__version__


@pytest.mark.parametrize("use", ["basalt_sim.emulator", "from basalt_sim.emulator import run"])
def test_asking_for_the_emulator_says_what_to_install(site, use):
    message = run(site, f"import basalt_sim; {use}").stderr.splitlines()[-1]
    assert re.match(r"ImportError: .*basalt-npu.*pip install", message)
