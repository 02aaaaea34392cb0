"""``basalt-npu verify``: holds back ends to the simulator on a fixed set of cases."""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np
import torch

import basalt_sim
from basalt_npu._cli._conformance import CASES, Case
from basalt_npu._common.files import atomic_write
from basalt_npu.ops import apply_came_part4
from basalt_npu.ops.backends import BACKENDS
from basalt_npu.ops.backends.convert import to_array, to_tensor
from basalt_sim.contract import Array, Operands

_OUTPUTS = ("param_out", "r_out", "c_out")
_PASSED = ("exact", "close")


def register(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser(
        "verify",
        help="check back ends against the simulator",
        description="Run a conformance set, and exit with status 1 if a result is wrong.",
    )
    add = parser.add_argument
    add("--backend", choices=BACKENDS, action="append", help="repeatable (default: all that run)")
    add("--case", action="append", help="a name from the table; repeatable (default: all)")
    add(
        "--export",
        type=Path,
        metavar="FOLDER",
        help="run nothing, but write each case's inputs and expected outputs as raw .bin files",
    )
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    known = {case.name: case for case in CASES}
    for name in args.case or ():
        if name not in known:
            raise ValueError(f"verify: --case must be one of {', '.join(known)}; got {name!r}")
    cases = [known[name] for name in args.case or known]
    if args.export is not None:
        for case in cases:
            _export(case, args.export / case.name)
            print(args.export / case.name)
        return 0
    return _verify(cases, _backends(args.backend))


def _backends(asked: list[str] | None) -> list[str]:
    usable = []
    for backend in asked or [name for name in BACKENDS if name != "simulator"]:
        reason = BACKENDS[backend].unavailable_reason()
        if reason is None:
            usable.append(backend)
        elif asked:
            raise RuntimeError(f"verify: backend {backend!r} cannot run: {reason}")
        else:
            print(f"Not checked: {backend} ({reason})\n")
    return usable


def _verify(cases: list[Case], backends: list[str]) -> int:
    _print_row("case", "shape", "param/m/factors", backends)
    failures = []
    for case in cases:
        x = case.operands()
        want = basalt_sim.apply_came_part4(*x)
        verdicts = []
        for backend in backends:
            verdict, detail = _judge(backend, x, want)
            verdicts.append(verdict)
            if verdict not in _PASSED:
                failures.append(f"{case.name} on {backend}: {detail}")
        _print_row(case.name, "×".join(map(str, case.shape)), case.dtypes, verdicts)
    checks = len(cases) * len(backends)
    print("", *failures, f"{checks - len(failures)} of {checks} checks passed", sep="\n")
    return 1 if failures else 0


def _print_row(name: str, shape: str, dtypes: str, cells: list[str]) -> None:
    row = f"{name:<18}{shape:<11}{dtypes:<17}" + "".join(f"{cell:<11}" for cell in cells)
    print(row.rstrip(), flush=True)


def _judge(backend: str, x: Operands, want: tuple[Array, ...]) -> tuple[str, str]:
    """Give the verdict, and for a failure what went wrong."""
    try:
        got = _compute(backend, x)
    except RuntimeError as error:
        return "ERROR", str(error)
    lenient = not BACKENDS[backend].is_exact()
    verdict = "exact"
    for name, a, b, before in zip(_OUTPUTS, got, want, (x.param_in, x.r_in, x.c_in), strict=True):
        if (a.dtype, a.shape) != (b.dtype, b.shape):
            return "MISMATCH", f"{name} is {a.dtype} {a.shape}, not {b.dtype} {b.shape}"
        wrong = _differs(a, b)
        if lenient and wrong.any():
            verdict = "close"
            wrong &= ~_is_close(a, b, before)
        if wrong.any():
            at = tuple(np.argwhere(wrong)[0].tolist())
            return "MISMATCH", (
                f"{name}: {wrong.sum()} of {a.size} differ; first at {list(at)}: got "
                f"{a[at]!s} ({_bits(a)[at]:#x}), want {b[at]!s} ({_bits(b)[at]:#x})"
            )
    return verdict, ""


def _compute(backend: str, x: Operands) -> list[Array]:
    device = BACKENDS[backend].device_type or "cpu"
    tensors: list[Any] = [None if a is None else to_tensor(a.copy()).to(device) for a in x]
    return [to_array(out.cpu()) for out in apply_came_part4(*tensors, backend=backend)]


def _bits(values: Array) -> Array:
    return values.view(f"u{values.itemsize}")


@np.errstate(invalid="ignore")
def _differs(got: Array, want: Array) -> Array:
    return np.asarray((_bits(got) != _bits(want)) & ~(np.isnan(got) & np.isnan(want)))


@np.errstate(invalid="ignore")
def _is_close(got: Array, want: Array, before: Array) -> Array:
    """Within 32 float32 roundings and two of the output's own, of the size of the terms."""
    info = torch.finfo(getattr(torch, want.dtype.name))
    a, b, old = (values.astype(np.float64) for values in (got, want, before))
    bound = (2.0**-19 + info.eps) * (abs(old) + abs(b)) + info.smallest_normal * info.eps
    return np.asarray(np.isfinite(b) & (abs(a - b) <= bound))


def _export(case: Case, folder: Path) -> None:
    x = case.operands()
    groups = {
        "inputs": {name: value for name, value in x._asdict().items() if value is not None},
        "outputs": dict(zip(_OUTPUTS, basalt_sim.apply_came_part4(*x), strict=True)),
    }
    folder.mkdir(parents=True, exist_ok=True)
    index: dict[str, dict[str, Any]] = {group: {} for group in groups}
    for group, arrays in groups.items():
        for name, array in arrays.items():
            _replace(folder / f"{name}.bin", array.tobytes())
            index[group][name] = {"dtype": array.dtype.name, "shape": array.shape}
    _replace(folder / "case.json", json.dumps(index, indent=2).encode() + b"\n")


def _replace(path: Path, content: bytes) -> None:
    with atomic_write(path) as file:
        file.write(content)
