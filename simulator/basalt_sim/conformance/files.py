"""The cases as files, which ``verify --export`` writes and ``verify --compare`` reads.

Each case has a folder, with each array as a raw file ``NAME.bin``, row-major and little-endian.
"""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from basalt_sim.common.files import atomic_write
from basalt_sim.conformance.cases import Case, error_bounds, expected, has_subnormal_quotient
from basalt_sim.conformance.verdicts import Verdict, judge
from basalt_sim.contract import OUTPUTS, Array, Operands

_INDEX = "case.json"


def export(cases: Sequence[Case], folder: Path) -> None:
    """Write each case's inputs, expected outputs and index, unless that would destroy a file."""
    files = {
        folder / case.name / name: content
        for case in cases
        for name, content in _contents(case.operands()).items()
    }
    for path, content in files.items():
        if path.exists() and (path.stat().st_size != len(content) or path.read_bytes() != content):
            raise FileExistsError(
                f"verify: --export would overwrite {path}, which holds other data; "
                "export to a new folder"
            )
    for path, content in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as file:
            file.write(content)


def _contents(x: Operands) -> dict[str, bytes]:
    """The expected outputs come first, so that ``_check_computed`` finds them the oldest."""
    groups = {"inputs": _present(x), "outputs": expected(x)}
    index = {
        group: {name: {"dtype": a.dtype.name, "shape": a.shape} for name, a in arrays.items()}
        for group, arrays in groups.items()
    }
    arrays = groups["outputs"] | groups["inputs"]
    files = {f"{name}.bin": array.tobytes() for name, array in arrays.items()}
    return files | {_INDEX: json.dumps(index, indent=2).encode() + b"\n"}


def judge_outputs(case: Case, folder: Path, inexact: bool) -> Verdict:
    """Compare the output files in a case's own folder with what the simulator computes."""
    if not folder.is_dir():
        return Verdict(
            "MISSING", "the case has no folder; to check only some, name them with --case"
        )
    try:
        x = _read_inputs(folder, case.operands())
        want = expected(x)
        got = _read_arrays(folder, want)
        _check_computed(folder, x)
    except (OSError, ValueError) as error:
        return Verdict("MISSING", str(error))
    # The files may come from an Ascend 950, whose subnormal quotients are not exact.
    return judge(got, want, error_bounds(x, want) if inexact or has_subnormal_quotient(x) else None)


def _check_computed(folder: Path, x: Operands) -> None:
    """In an exported folder, only its age tells a right output from the expected one."""
    if not (folder / _INDEX).exists():
        return
    exported = [folder / _INDEX, *(folder / f"{name}.bin" for name in _present(x))]
    export_time = max(path.stat().st_mtime_ns for path in exported if path.exists())
    for name in OUTPUTS:
        if (folder / f"{name}.bin").stat().st_mtime_ns <= export_time:
            raise ValueError(
                f"{name}.bin is no newer than {_INDEX} and the inputs, so it may be the one that "
                "--export wrote; write your outputs to a folder of their own"
            )


def _read_inputs(folder: Path, generated: Operands) -> Operands:
    """Return the inputs in the folder, or ``generated`` if it holds none.

    Those in the folder win because another version, of ours or of NumPy, may have exported others.
    """
    inputs = _present(generated)
    if not any((folder / f"{name}.bin").exists() for name in inputs):
        return generated
    return Operands(**_read_arrays(folder, inputs))


def _read_arrays(folder: Path, like: Mapping[str, Array]) -> dict[str, Array]:
    """Read one file for each array of ``like``, which gives its name, dtype and shape."""
    return {name: _read_array(folder / f"{name}.bin", array) for name, array in like.items()}


def _read_array(path: Path, like: Array) -> Array:
    content = f"{like.nbytes} bytes of raw {like.dtype}, shape {like.shape}"
    if not path.is_file():
        raise FileNotFoundError(f"{path.name} is missing; it must hold {content}")
    if (size := path.stat().st_size) != like.nbytes:
        fault = "short" if size < like.nbytes else "long"
        raise ValueError(f"{path.name} is too {fault}: it must hold {content}, got {size} bytes")
    return np.fromfile(path, like.dtype).reshape(like.shape)


def _present(x: Operands) -> dict[str, Array]:
    return {name: value for name, value in zip(x._fields, x, strict=True) if value is not None}
