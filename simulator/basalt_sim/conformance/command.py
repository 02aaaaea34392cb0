"""The options of ``verify`` that both ``basalt-npu`` and ``basalt-sim`` have, and what they do."""

import argparse
import contextlib
import fnmatch
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Protocol, TypeVar

from basalt_sim.common.files import atomic_write
from basalt_sim.conformance import files
from basalt_sim.conformance.cases import CASES, HEADINGS
from basalt_sim.conformance.report import Report


class _Named(Protocol):
    @property
    def name(self) -> str: ...


_Case = TypeVar("_Case", bound=_Named)
# Gives the entries of the report that say which software and chip it comes from.
Describe = Callable[[], Mapping[str, Any]]


def add_options(parser: argparse.ArgumentParser) -> None:
    """Add the options that need no back end."""
    add = parser.add_argument
    add("--case", action="append", help="a name, or a pattern with *; repeatable (default: all)")
    add("--report", type=Path, metavar="FILE", help="also write the results and versions as JSON")
    add(
        "--export",
        type=Path,
        metavar="FOLDER",
        help="write each of the operator's cases, with its expected outputs, as raw .bin files",
    )
    add(
        "--compare",
        type=Path,
        metavar="FOLDER",
        help="check FOLDER/CASE/{param_out,r_out,c_out}.bin, which another program has computed",
    )
    add("--inexact", action="store_true", help="with --compare: accept 'close' results too")


def check_options(args: argparse.Namespace) -> None:
    """Refuse options that would have no effect beside another."""
    for second in ("compare", "report"):
        if args.export and getattr(args, second):
            raise ValueError(f"verify: --export cannot be combined with --{second}")
    if args.inexact and not args.compare:
        raise ValueError("verify: --inexact needs --compare")


def select(cases: Iterable[_Case], patterns: list[str] | None) -> list[_Case]:
    """Return the cases that ``--case`` names, in the patterns' order."""
    known = {case.name: case for case in cases}
    chosen: dict[str, _Case] = {}
    for pattern in patterns or ["*"]:
        if not (names := fnmatch.filter(known, pattern)):
            raise ValueError(f"verify: --case must be one of {', '.join(known)}; got {pattern!r}")
        chosen |= {name: known[name] for name in names}
    return list(chosen.values())


def run_checks(check: Callable[[Report], None], path: Path | None, describe: Describe) -> int:
    """Let ``check`` fill a report, which goes to ``path`` if any. Return the exit status."""
    report = Report()
    # The file is opened first, so that a bad path is found before the checks and not after them.
    with atomic_write(path) if path else contextlib.nullcontext() as file:
        machine = describe() if file else {}  # After a failed check, a device may not answer.
        check(report)
        report.print_summary()
        if file:
            file.write(report.to_json(machine).encode())
    return report.exit_status


def export_or_compare(args: argparse.Namespace, describe: Describe) -> int:
    """Do what ``--export`` or ``--compare`` asks for, and return the exit status."""
    cases = select(CASES, args.case)
    if args.export:
        files.export(cases, args.export)
        print(*(args.export / case.name for case in cases), sep="\n")
        return 0
    if not any((args.compare / case.name).is_dir() for case in CASES):
        raise FileNotFoundError(
            f"verify: --compare needs a folder laid out as --export does it, with a subfolder for "
            f"each case, such as {cases[0].name}; found none in {args.compare}"
        )

    def compare(report: Report) -> None:
        report.start_table(HEADINGS, [case.name for case in cases], ["files"])
        for case in cases:
            verdict = files.judge_outputs(case, args.compare / case.name, args.inexact)
            report.add(case.name, case.shape_text, case.dtypes, {"files": verdict})

    return run_checks(compare, args.report, describe)
