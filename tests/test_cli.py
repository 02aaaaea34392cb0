import re
import subprocess
import sys

import pytest

from basalt_npu import _cpu
from basalt_npu._cli import main


def test_info_says_what_runs_and_why_not(tmp_path):
    command = [sys.executable, "-m", "basalt_npu", "info"]
    output = subprocess.run(
        command, cwd=tmp_path, capture_output=True, text=True, check=True
    ).stdout
    assert re.search(rf"instruction set +{_cpu.instruction_set()}", output)
    assert re.search(r"engine cpu +can run on the CPU", output)
    assert re.search(r"engine triton +can", output)
    assert re.search(r"back end cpu +can run", output)
    assert re.search(r"back end npu +cannot run: .*torch.npu", output)


@pytest.mark.parametrize("command", ["info", "demo", "plan", "verify", "emulate", "inspect"])
def test_every_command_has_help(command, capsys):
    with pytest.raises(SystemExit, match=r"^0$"):
        main([command, "--help"])
    assert f"usage: basalt-npu {command}" in capsys.readouterr().out
