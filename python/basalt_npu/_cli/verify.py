"""``basalt-npu verify``: holds back ends, or outputs from elsewhere, to a fixed set of cases."""

import argparse
import contextlib
import fnmatch
from pathlib import Path
from typing import Any

import basalt_sim
from basalt_npu._cli import _case_files
from basalt_npu._cli._conformance import CASES, Case, error_bounds, has_subnormal_quotient
from basalt_npu._cli._report import Report
from basalt_npu._cli._step_conformance import check_steps, unavailable_reasons
from basalt_npu.ops import apply_came_part4
from basalt_npu.ops.backends import BACKENDS
from basalt_npu.ops.backends.convert import to_array, to_tensor
from basalt_npu.optim.engines.trials import TRIALS, Trial
from basalt_sim.common.files import atomic_write
from basalt_sim.conformance.verdicts import Verdict, judge
from basalt_sim.contract import OUTPUTS, Array, Operands

_HEADINGS = ("case", "shape", "param/m/factors")


def register(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser(
        "verify",
        help="check back ends, or outputs from elsewhere, on fixed cases",
        description="Run a conformance set, and exit with status 1 if a result is wrong.",
    )
    add = parser.add_argument
    add("--backend", choices=BACKENDS, action="append", help="repeatable (default: all that run)")
    add("--case", action="append", help="a name, or a pattern with *; repeatable (default: all)")
    add("--report", type=Path, metavar="FILE", help="also write the results and versions as JSON")
    add(
        "--export",
        type=Path,
        metavar="FOLDER",
        help="run nothing, but write each case's inputs and expected outputs as raw .bin files",
    )
    add(
        "--compare",
        type=Path,
        metavar="FOLDER",
        help="run no back end, but check FOLDER/CASE/{param_out,r_out,c_out}.bin",
    )
    add("--inexact", action="store_true", help="with --compare: accept 'close' results too")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    _check_options(args)
    cases, trials = _select(args.case)
    if (args.export or args.compare) and not cases:
        raise ValueError("verify: --export and --compare take the operator's cases, not the step's")
    if args.export:
        for case in cases:
            x = case.operands()
            _case_files.write_case(args.export / case.name, x, _expected(x))
            print(args.export / case.name)
        return 0

    report = Report()
    # The file is opened first, so that a bad path is found before the checks and not after them.
    with atomic_write(args.report) if args.report else contextlib.nullcontext() as file:
        if args.compare:
            present = cases if args.case else _cases_in(args.compare, report)
            _check_files(present, args.compare, args.inexact, report)
        else:
            _check_backends(cases, trials, args.backend, report)
        report.print_summary()
        if file:
            file.write(report.to_json().encode())
    return 0 if report.passed else 1


def _check_options(args: argparse.Namespace) -> None:
    for first, second in (("export", "compare"), ("export", "report"), ("compare", "backend")):
        if getattr(args, first) and getattr(args, second):
            raise ValueError(f"verify: --{first} cannot be combined with --{second}")
    if args.inexact and not args.compare:
        raise ValueError("verify: --inexact needs --compare")


def _select(patterns: list[str] | None) -> tuple[list[Case], list[Trial]]:
    """Return the operator's cases and the whole step's that match, in the patterns' order."""
    cases, trials = {case.name: case for case in CASES}, {trial.name: trial for trial in TRIALS}
    known = [*cases, *trials]
    names: dict[str, None] = {}
    for pattern in patterns or ["*"]:
        if not (matches := fnmatch.filter(known, pattern)):
            raise ValueError(f"verify: --case must be one of {', '.join(known)}; got {pattern!r}")
        names |= dict.fromkeys(matches)
    return [cases[n] for n in names if n in cases], [trials[n] for n in names if n in trials]


def _check_backends(
    cases: list[Case], trials: list[Trial], asked: list[str] | None, report: Report
) -> None:
    """Check each back end on the cases that it can run.

    That may be only a part of them: the simulator has no whole step, and the 950 needs the vendor
    package for the operator alone. If it was asked for, it must be able to run the first part.
    """
    parts: dict[str, dict[str, str | None]] = {}
    if cases:
        parts["operator"] = {name: each.unavailable_reason() for name, each in BACKENDS.items()}
    if trials:
        parts["step"] = unavailable_reasons()
    backends = list(dict.fromkeys(asked or [name for name in BACKENDS if name != "simulator"]))
    first = next(iter(parts))
    for name in backends:
        missing = {part: reason for part in parts if (reason := parts[part][name])}
        if asked and first in missing:
            hint = "" if len(missing) == len(parts) else ". --case 'step-*' can run without it"
            raise RuntimeError(f"verify: backend {name!r} cannot run: {missing[first]}{hint}")
        if len(missing) == len(parts):
            report.leave_out(name, missing[first])
        else:
            for part, reason in missing.items():
                report.leave_out(f"the {part} on {name}", reason)
    usable = {part: [name for name in backends if not parts[part][name]] for part in parts}
    if usable.get("operator"):
        _check_operator(cases, usable["operator"], report)
    if usable.get("step"):
        check_steps(trials, usable["step"], report)


def _expected(x: Operands) -> dict[str, Array]:
    return dict(zip(OUTPUTS, basalt_sim.apply_came_part4(*x), strict=True))


def _check_operator(cases: list[Case], backends: list[str], report: Report) -> None:
    report.start_table(_HEADINGS, backends)
    for case in cases:
        x = case.operands()
        want = _expected(x)
        verdicts = {name: _judge_backend(name, x, want) for name in backends}
        report.add(case.name, case.shape_text, case.dtypes, verdicts)


def _judge_backend(name: str, x: Operands, want: dict[str, Array]) -> Verdict:
    try:
        got = dict(zip(OUTPUTS, _compute(name, x), strict=True))
    except (RuntimeError, OSError) as error:
        return Verdict("ERROR", str(error))
    backend = BACKENDS[name]
    inexact = not backend.is_exact() or (
        backend.rounds_subnormal_quotients_twice and has_subnormal_quotient(x)
    )
    return judge(got, want, error_bounds(x, want) if inexact else None)


def _compute(backend: str, x: Operands) -> list[Array]:
    device = BACKENDS[backend].device_type or "cpu"
    tensors: list[Any] = [None if a is None else to_tensor(a.copy()).to(device) for a in x]
    return [to_array(out.cpu()) for out in apply_came_part4(*tensors, backend=backend)]


def _cases_in(folder: Path, report: Report) -> list[Case]:
    present = [case for case in CASES if (folder / case.name).is_dir()]
    if not present:
        raise FileNotFoundError(
            f"verify: --compare needs a folder laid out as --export does it, with a subfolder for "
            f"each case, such as {CASES[0].name}; found none in {folder}"
        )
    if absent := [case.name for case in CASES if case not in present]:
        report.leave_out(", ".join(absent), f"no such subfolder in {folder}")
    return present


def _check_files(cases: list[Case], folder: Path, inexact: bool, report: Report) -> None:
    report.start_table(_HEADINGS, ["files"])
    for case in cases:
        x = _case_files.read_inputs(folder / case.name, case.operands())
        want = _expected(x)
        got = _case_files.read_arrays(folder / case.name, want)
        # The files may come from an Ascend 950, whose subnormal quotients are not exact.
        bounds = error_bounds(x, want) if inexact or has_subnormal_quotient(x) else None
        report.add(case.name, case.shape_text, case.dtypes, {"files": judge(got, want, bounds)})
