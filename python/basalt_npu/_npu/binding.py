"""Builds and loads our two C++ bindings, against the torch and torch_npu that are installed."""

import functools
import os
import shlex
import sysconfig
from pathlib import Path
from typing import Any, Literal

import torch

from basalt_npu._npu import cache, soc

Name = Literal["operator_binding", "step_binding"]

_TORCH_NPU_INCLUDES = (
    "",
    "third_party/acl/inc",
    "third_party/hccl/inc",
    "third_party/op-plugin",
    "third_party/op-plugin/op_plugin/include",
)


def compile_command(name: Name, torch_npu: Path) -> list[str]:
    """Return the command that builds a binding for the torch_npu in a folder, without ``-o``."""
    from torch.utils import cpp_extension

    major, minor = torch.__version__.split(".")[:2]
    includes = [
        *(torch_npu / "include" / folder for folder in _TORCH_NPU_INCLUDES),
        *cpp_extension.include_paths(),
        sysconfig.get_path("include"),
    ]
    return [
        *shlex.split(os.environ.get("CXX") or "c++"),
        *("-std=c++20", "-O1", "-shared", "-fPIC", f"-DCURRENT_VERSION=V{major}R{minor}"),
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        *(f"-isystem{folder}" for folder in includes),
        str(cache.SOURCES / f"{name}.cpp"),
        # No search path is recorded: the process has loaded these libraries before it loads ours.
        *(f"-L{folder}" for folder in [torch_npu / "lib", *cpp_extension.library_paths()]),
        *("-ltorch_npu", "-lc10", "-ltorch_cpu", "-ltorch"),
    ]


@functools.cache
def load(name: Name) -> Any:
    """Return the torch ops of a binding, which is compiled unless the cache has it."""
    command = compile_command(name, Path(soc.torch_npu().__file__).parent)
    versions = {"torch": str(torch.__version__), **soc.versions()}
    torch.ops.load_library(str(cache.compiled_library(name, command, versions)))
    return getattr(torch.ops, f"basalt_npu_{name}")
