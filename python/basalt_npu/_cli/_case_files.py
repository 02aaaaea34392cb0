"""The folder of one case, which ``verify --export`` writes and ``verify --compare`` reads.

Each array is a raw file ``NAME.bin``, row-major and little-endian.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from basalt_sim.common.files import atomic_write
from basalt_sim.contract import Array, Operands


def write_case(folder: Path, x: Operands, outputs: Mapping[str, Array]) -> None:
    """Write the inputs and the expected outputs, and their dtypes and shapes as ``case.json``."""
    groups = {"inputs": _present(x), "outputs": outputs}
    folder.mkdir(parents=True, exist_ok=True)
    index: dict[str, dict[str, Any]] = {group: {} for group in groups}
    for group, arrays in groups.items():
        for name, array in arrays.items():
            with atomic_write(folder / f"{name}.bin") as file:
                file.write(array.tobytes())
            index[group][name] = {"dtype": array.dtype.name, "shape": array.shape}
    with atomic_write(folder / "case.json") as file:
        file.write(json.dumps(index, indent=2).encode() + b"\n")


def read_inputs(folder: Path, generated: Operands) -> Operands:
    """Return the inputs in the folder, or ``generated`` if it holds none.

    Those in the folder win because another version, of ours or of NumPy, may have exported others.
    """
    inputs = _present(generated)
    if not any((folder / f"{name}.bin").exists() for name in inputs):
        return generated
    return Operands(**read_arrays(folder, inputs))


def read_arrays(folder: Path, like: Mapping[str, Array]) -> dict[str, Array]:
    """Read one file for each array of ``like``, which gives its name, dtype and shape."""
    return {name: _read_array(folder / f"{name}.bin", array) for name, array in like.items()}


def _read_array(path: Path, like: Array) -> Array:
    expected = f"{like.nbytes} bytes of raw {like.dtype}, shape {like.shape}"
    if not path.is_file():
        raise FileNotFoundError(f"verify: {path} is missing; it must hold {expected}")
    if (size := path.stat().st_size) != like.nbytes:
        fault = "short" if size < like.nbytes else "long"
        raise ValueError(
            f"verify: {path} is too {fault}: it must hold {expected}, got {size} bytes"
        )
    return np.fromfile(path, like.dtype).reshape(like.shape)


def _present(x: Operands) -> dict[str, Array]:
    return {name: value for name, value in zip(x._fields, x, strict=True) if value is not None}
