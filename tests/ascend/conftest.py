import importlib.machinery
import sys
from types import ModuleType, SimpleNamespace

import pytest

from basalt_npu._cli import main


@pytest.fixture
def command(capsys):
    """Runs `basalt-npu` with some arguments, and gives its status and all that it printed."""

    def command(*arguments):
        status = main([str(argument) for argument in arguments])
        captured = capsys.readouterr()
        return status, captured.out + captured.err

    return command


@pytest.fixture
def machine(monkeypatch):
    """Pretends that torch_npu is installed. Set `soc`, `devices` and `cores` on what this gives."""
    machine = SimpleNamespace(soc="Ascend950PR_9579", devices=1, cores=56)
    torch_npu = ModuleType("torch_npu")
    torch_npu.__spec__ = importlib.machinery.ModuleSpec("torch_npu", None)
    torch_npu.__version__ = "2.13.0"
    torch_npu.utils = SimpleNamespace(get_cann_version=lambda: "9.1.0")
    torch_npu.npu = SimpleNamespace(
        is_available=lambda: machine.devices > 0,
        get_device_name=lambda: machine.soc,
        get_device_properties=lambda device=None: SimpleNamespace(vector_core_num=machine.cores),
    )
    monkeypatch.setitem(sys.modules, "torch_npu", torch_npu)
    for variable in ("ASCEND_OPP_PATH", "ASCEND_CUSTOM_OPP_PATH"):
        monkeypatch.delenv(variable, raising=False)
    return machine
