"""What ApplyCamePart4 accepts. Every Python entry point checks its arguments here.

The checks read only ``shape`` and ``dtype``, so they serve NumPy arrays, torch tensors and the
symbolic tensors of a tracer alike.
"""

import warnings
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]

OP = "apply_came_part4"
ARRAYS = ("param_in", "m", "r_in", "c_in", "sum_u_r", "sum_u_c")
OUTPUTS = ("param_out", "r_out", "c_out")
SCALARS = ("weight_decay", "lr", "beta3", "sum_u_rc", "sum_r")
DTYPES: dict[str, np.dtype[Any]] = {
    "float32": np.dtype(np.float32),
    "float16": np.dtype(np.float16),
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
}


class Operands(NamedTuple):
    """The operator's inputs, in the specification's order."""

    param_in: Any
    m: Any
    r_in: Any
    c_in: Any
    weight_decay: Any
    lr: Any
    beta3: Any
    sum_u_r: Any
    sum_u_c: Any
    sum_u_rc: Any
    sum_r: Any = None
    global_shape: Any = None


# NumPy takes microseconds to spell a dtype, which would be most of a small call.
_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def dtype_name(value: Any) -> str:
    """Name the dtype of an array or tensor the same way for both: ``"bfloat16"``."""
    dtype = value.dtype
    if isinstance(dtype, np.dtype):
        return _NAMES.get(dtype) or str(dtype)
    return str(dtype).removeprefix("torch.")


def check(x: Operands, kind: type) -> None:
    """Raise unless ``x`` has the operator's types, shapes and dtypes.

    Args:
        x: The arguments as the caller gave them.
        kind: The class of all arrays in this call, ``numpy.ndarray`` or ``torch.Tensor``.
    """
    for name in ARRAYS:
        value = getattr(x, name)
        if not isinstance(value, kind):
            raise TypeError(
                f"{OP}: {name} must be a {kind.__module__}.{kind.__name__}, "
                f"got {type(value).__name__}"
            )
    _check_shapes(x)
    _check_dtypes(x)
    for name in SCALARS:
        value = getattr(x, name)
        if type(value) is not float and not (value is None and name == "sum_r"):
            _check_scalar(name, value, kind)
    if x.global_shape is not None:
        _check_global_shape(x.global_shape, kind)


def _check_shapes(x: Operands) -> None:
    shape = x.param_in.shape
    if len(shape) != 2:
        raise ValueError(f"{OP}: param_in must be 2-D, got shape {tuple(shape)}")
    if x.m.shape != shape:
        raise ValueError(
            f"{OP}: m must have param_in's shape {tuple(shape)}, got shape {tuple(x.m.shape)}"
        )
    for name, axis in (("r_in", 0), ("c_in", 1), ("sum_u_r", 0), ("sum_u_c", 1)):
        got = getattr(x, name).shape
        if len(got) != 1 or got[0] != shape[axis]:
            raise ValueError(
                f"{OP}: {name} needs one entry per {('row', 'column')[axis]} of param_in "
                f"({shape[axis]}), got shape {tuple(got)}"
            )


def _check_dtypes(x: Operands) -> None:
    param, factor = dtype_name(x.param_in), dtype_name(x.r_in)
    if param not in DTYPES:
        raise TypeError(f"{OP}: param_in must be float32, float16 or bfloat16, got {param}")
    for name, got in (("m", dtype_name(x.m)), ("r_in", factor)):
        if got != param and got != "float32":
            allowed = param if param == "float32" else f"{param} or float32"
            raise TypeError(f"{OP}: {name} must be {allowed} beside a {param} param_in, got {got}")
    if x.c_in.dtype != x.r_in.dtype:
        raise TypeError(f"{OP}: c_in must have r_in's dtype {factor}, got {dtype_name(x.c_in)}")
    for name, got in (("sum_u_r", dtype_name(x.sum_u_r)), ("sum_u_c", dtype_name(x.sum_u_c))):
        if got != "float32":
            raise TypeError(f"{OP}: {name} must be float32, got {got}")


def _is_integer(value: Any) -> bool:
    return isinstance(value, (int, np.integer)) and not isinstance(value, bool)


def _check_scalar(name: str, value: Any, kind: type) -> None:
    if isinstance(value, (kind, np.ndarray)):
        array: Any = value
        if any(size != 1 for size in array.shape):
            raise ValueError(f"{OP}: {name} must have one element, got shape {tuple(array.shape)}")
        # float64 is what a Python number is. In 16 bits, a beta3 of 0.9999 would already be 1.
        if dtype_name(array) not in ("float32", "float64"):
            raise TypeError(f"{OP}: {name} must be float32 or float64, got {dtype_name(array)}")
    elif not (isinstance(value, (float, np.float32)) or _is_integer(value)):
        raise TypeError(
            f"{OP}: {name} must be a number or a one-element {kind.__name__}, "
            f"got {type(value).__name__}"
        )


def _check_global_shape(value: Any, kind: type) -> None:
    if isinstance(value, (tuple, list)):
        if len(value) != 2:
            raise ValueError(f"{OP}: global_shape must be a pair (N, M), got {value!r}")
        # SymInt is what torch's tracers make of a size.
        if not all(_is_integer(size) or type(size).__name__ == "SymInt" for size in value):
            raise TypeError(f"{OP}: global_shape must hold integers, got {value!r}")
        _check_positive(value[0], value[1])
    elif isinstance(value, (kind, np.ndarray)):
        array: Any = value
        if tuple(array.shape) != (2,):
            raise ValueError(
                f"{OP}: global_shape must be a pair (N, M), got shape {tuple(array.shape)}"
            )
        if not dtype_name(array).startswith(("int", "uint")):
            raise TypeError(f"{OP}: global_shape must hold integers, got {dtype_name(array)}")
    else:
        raise TypeError(
            f"{OP}: global_shape must be a pair of integers, got {type(value).__name__}"
        )


def _check_positive(rows: int, cols: int) -> None:
    if rows <= 0 or cols <= 0:
        raise ValueError(f"{OP}: global_shape must be positive, got ({rows}, {cols})")


def read_global_shape(x: Operands) -> tuple[int, int] | None:
    """Read and check the values of a ``global_shape`` that lives on the host."""
    if x.global_shape is None:
        return None
    pair = x.global_shape if isinstance(x.global_shape, (tuple, list)) else x.global_shape.tolist()
    rows, cols = int(pair[0]), int(pair[1])
    _check_positive(rows, cols)
    if max(rows, cols) >= 2**63:
        raise ValueError(f"{OP}: global_shape must fit int64, got ({rows}, {cols})")
    local_rows = x.param_in.shape[0]
    if x.sum_r is None and 0 < local_rows < rows:
        warnings.warn(
            f"{OP}: global_shape has {rows} rows and param_in {local_rows}, but sum_r is absent, "
            "so only this shard's r_in is summed. Pass the sum over all shards as sum_r.",
            stacklevel=4,
        )
    return rows, cols


def read_values(x: Operands) -> Operands:
    """Turn checked host scalars into Python floats, and ``global_shape`` into a pair of ints."""
    return Operands(
        x.param_in,
        x.m,
        x.r_in,
        x.c_in,
        _number(x.weight_decay),
        _number(x.lr),
        _number(x.beta3),
        x.sum_u_r,
        x.sum_u_c,
        _number(x.sum_u_rc),
        None if x.sum_r is None else _number(x.sum_r),
        read_global_shape(x),
    )


def _number(value: Any) -> float:
    return float(value if isinstance(value, (float, int)) else value.item())
