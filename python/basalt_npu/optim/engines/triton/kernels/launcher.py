"""Compiles the kernel of a launch, and makes the cheapest call that starts it."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from basalt_npu.optim.engines.triton._cuts import THREADS
from basalt_npu.optim.engines.triton._launches import Launch
from basalt_npu.optim.engines.triton.kernels.decorators import IS_INTERPRETED
from basalt_npu.optim.engines.triton.kernels.filters import filter_norm, filter_step
from basalt_npu.optim.engines.triton.kernels.matrix_momentum import matrix_momentum
from basalt_npu.optim.engines.triton.kernels.matrix_norm import matrix_norm
from basalt_npu.optim.engines.triton.kernels.matrix_parameter import matrix_parameter
from basalt_npu.optim.engines.triton.kernels.sums import add_parts, store_factors
from basalt_npu.optim.engines.triton.kernels.vectors import vector_norm, vector_step
from basalt_npu.optim.engines.triton.kernels.verdict import add_up_norm, decide

KERNELS = {
    kernel.__name__: kernel
    for kernel in (
        *(matrix_norm, matrix_momentum, matrix_parameter, add_parts, store_factors),
        *(filter_norm, filter_step, vector_norm, vector_step, add_up_norm, decide),
    )
}

_FORMATS = {
    torch.float32: tl.float32,
    torch.float16: tl.float16,
    torch.bfloat16: tl.uint16,
    torch.int8: tl.int8,
}


def arguments_of(launch: Launch, table: Tensor, items: Tensor) -> list[Any]:
    values = {"table": table, "items": items, "phase": int(launch.phase)}
    values |= {name: _FORMATS[dtype] for name, dtype in launch.formats.items()}
    return [values[name] for name in KERNELS[launch.kernel].arg_names]


def options_of(launch: Launch, target: Any) -> dict[str, int]:
    options = {"num_warps": 1 if launch.kernel == "decide" else THREADS // target.warp_size}
    # Left alone, the compilers take so many registers that few blocks fit a multiprocessor. With
    # these limits it holds three or four, whose loads together cover the latency of memory.
    if target.backend == "cuda":
        options["maxnreg"] = 168 if launch.kernel == "matrix_momentum" else 128
    elif target.backend == "hip":
        options["waves_per_eu"] = 2
    return options | {"num_stages": 1, "enable_fp_fusion": True}


def compiled(launch: Launch, arguments: list[Any]) -> Any:
    """The launch's kernel for the current device. Triton keeps it in memory and on disk."""
    options = options_of(launch, triton.runtime.driver.active.get_current_target())
    return KERNELS[launch.kernel].warmup(*arguments, grid=(1,), **options)


def starter(launch: Launch, table: Tensor, items: Tensor) -> Callable[..., object]:
    """A call that takes ``stream=``, a raw stream. The tensors' device must be the current one."""
    kernel, grid = KERNELS[launch.kernel], (len(items), launch.shares, 1)
    arguments = arguments_of(launch, table, items)
    if table.is_cpu != IS_INTERPRETED:  # Either would follow addresses that are not its own.
        raise RuntimeError(
            f"Triton was imported {'with' if IS_INTERPRETED else 'without'} TRITON_INTERPRET=1, so "
            f"its kernels cannot reach tensors on {table.device}"
        )
    if IS_INTERPRETED:
        return np.errstate(all="ignore")(lambda stream: kernel[grid](*arguments))
    # Starting the compiled kernel spares each launch the work of looking it up by its arguments.
    return functools.partial(compiled(launch, arguments)[grid], *arguments)


def current_stream(device: torch.device) -> int:
    if IS_INTERPRETED:
        return 0
    return int(triton.runtime.driver.active.get_current_stream(device.index))
