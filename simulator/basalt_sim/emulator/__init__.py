"""The Ascend C kernel and its tiling, compiled for the host and run on a model that checks them."""

import importlib.util
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

if importlib.util.find_spec("basalt_sim._emulator") is None:
    raise ImportError(
        "basalt_sim.emulator needs the compiled extension of basalt-npu, and this is the NumPy "
        "simulator alone. Run `pip uninstall basalt-sim`, then `pip install .` in the root of the "
        "checkout (it needs a C++ compiler)"
    )

from basalt_sim import _emulator
from basalt_sim._emulator import KernelError
from basalt_sim._reference import Scalar
from basalt_sim.common.scalars import integer
from basalt_sim.contract import OP, SCALARS, Array, Operands, check, read_values
from basalt_sim.emulator._kernel import MAX_UB_BYTES, InPlace, Kernel, Output, Workspace
from basalt_sim.emulator._stats import Stats
from basalt_sim.emulator.step_cost import StepCost, plan_step

__all__ = [
    "InPlace",
    "Kernel",
    "KernelError",
    "Output",
    "Run",
    "Stats",
    "StepCost",
    "Workspace",
    "plan_step",
    "run",
]

_ASCEND_950 = _emulator.chip("950")


class Run(NamedTuple):
    """``outputs`` is ``(param_out, r_out, c_out)``; ``stats`` is what they cost."""

    outputs: tuple[Array, Array, Array]
    stats: Stats


def run(
    param_in: Array,
    m: Array,
    r_in: Array,
    c_in: Array,
    weight_decay: Scalar,
    lr: Scalar,
    beta3: Scalar,
    sum_u_r: Array,
    sum_u_c: Array,
    sum_u_rc: Scalar,
    sum_r: Scalar | None = None,
    global_shape: Sequence[int] | Array | None = None,
    *,
    cores: int = _ASCEND_950["cores"],
    ub_bytes: int = _ASCEND_950["ub_bytes"],
) -> Run:
    """Tile and run the kernel on the arguments of :func:`basalt_sim.apply_came_part4`.

    Args:
        cores: Vector cores of the modelled device, 1 to 1024.
        ub_bytes: Usable unified buffer of each core, up to 16 MiB.

    Raises:
        KernelError: The kernel did something that is wrong or undefined on a device.

    Example:
        >>> one, sums = np.float32([1.0]), np.float32([7.0])
        >>> result = run(one[None], one[None], one, one, 0.0, 0.5, 0.5, sums, sums, 7.0)
        >>> result.outputs[0], result.stats.gm_bytes_written
        (array([[0.75]], dtype=float32), 12)
    """
    x = Operands(
        param_in, m, r_in, c_in, weight_decay, lr, beta3,
        sum_u_r, sum_u_c, sum_u_rc, sum_r, global_shape,
    )  # fmt: skip
    check(x, np.ndarray)
    _check_device(cores, ub_bytes)
    inputs = _device_arrays(read_values(x))
    # The kernel writes nothing for an empty parameter, and the factors then come back unchanged.
    outputs = np.empty(param_in.shape, param_in.dtype), np.array(r_in), np.array(c_in)
    return Run(outputs, Stats(**_emulator.run(inputs, outputs, cores, ub_bytes)))


def _check_device(cores: int, ub_bytes: int) -> None:
    integer(f"{OP}: cores", cores, 1, 1024)
    integer(f"{OP}: ub_bytes", ub_bytes, 1, MAX_UB_BYTES)


@np.errstate(over="ignore")
def _device_arrays(x: Operands) -> Operands:
    """Lay out operands that have passed ``read_values`` as a device takes them."""
    dtypes = dict.fromkeys(SCALARS, "float32") | {"global_shape": "int64"}
    return Operands._make(
        None if value is None else np.ascontiguousarray(value, dtypes.get(name))
        for name, value in zip(x._fields, x, strict=True)
    )
