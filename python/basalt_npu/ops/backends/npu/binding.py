"""Compiles the torch_npu binding against the torch and torch_npu that are installed."""

import functools
import importlib
from pathlib import Path
from typing import Any

import torch


def source() -> Path:
    here = Path(__file__).resolve()
    in_wheel = here.with_name("binding.cpp")
    return in_wheel if in_wheel.exists() else here.parents[5] / "csrc" / "npu" / "binding.cpp"


def compile_flags(torch_npu: Path) -> list[str]:
    """Give what the binding needs beyond torch's own flags, for a torch_npu in this folder."""
    major, minor = torch.__version__.split(".")[:2]
    folders = [
        "",
        "third_party/acl/inc",
        "third_party/hccl/inc",
        "third_party/op-plugin",
        "third_party/op-plugin/op_plugin/include",
    ]
    includes = [f"-isystem{torch_npu / 'include' / folder}" for folder in folders]
    return ["-std=c++20", f"-DCURRENT_VERSION=V{major}R{minor}", *includes]


def link_flags(torch_npu: Path) -> list[str]:
    return [f"-L{torch_npu / 'lib'}", f"-Wl,-rpath,{torch_npu / 'lib'}", "-ltorch_npu"]


@functools.cache
def load() -> Any:
    """Load the binding's ops. torch builds them the first time, and keeps them in its cache."""
    from torch.utils import cpp_extension

    torch_npu = Path(str(importlib.import_module("torch_npu").__file__)).parent
    cpp_extension.load(
        "basalt_npu_binding",
        [str(source())],
        extra_cflags=["-O2", *compile_flags(torch_npu)],
        extra_ldflags=link_flags(torch_npu),
        is_python_module=False,
    )
    return torch.ops.basalt_npu_binding
