"""``basalt-npu verify``: holds back ends, or outputs from elsewhere, to a fixed set of cases."""

import argparse
from typing import Any

from basalt_npu import _cpu
from basalt_npu._cli.info import device_name, soc_name, versions
from basalt_npu._verify import operator, step
from basalt_npu._verify.trials import Trial
from basalt_npu.ops.backends import BACKENDS
from basalt_npu.optim import engines
from basalt_sim.conformance import command
from basalt_sim.conformance.cases import CASES, Case
from basalt_sim.conformance.report import Report


def register(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser(
        "verify",
        help="check back ends, or outputs from elsewhere, on fixed cases",
        description="Run a conformance set, and exit with status 1 if a result is wrong.",
    )
    parser.add_argument(
        "--backend",
        choices=list({**BACKENDS, **engines.ENGINES}),
        action="append",
        help="of the operator or of the optimizer; repeatable (default: all that run)",
    )
    command.add_options(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    command.check_options(args)
    if args.export or args.compare:
        if args.backend:
            option = "--export" if args.export else "--compare"
            raise ValueError(f"verify: {option} cannot be combined with --backend")
        return command.export_or_compare(args, _describe_machine)

    known: list[Case | Trial] = [*CASES, *step.all_trials()]
    chosen = command.select(known, args.case)
    cases = [case for case in chosen if isinstance(case, Case)]
    trials = [case for case in chosen if isinstance(case, Trial)]

    def check(report: Report) -> None:
        parts = {
            "operator": operator.unavailable_reasons() if cases else {},
            "step": step.unavailable_reasons(trials),
        }
        usable = _asked_for(parts, args.backend) if args.backend else _all_that_run(parts, report)
        if usable["operator"]:
            operator.check(cases, usable["operator"], report)
        if usable["step"]:
            step.check(trials, usable["step"], report)

    return command.run_checks(check, args.report, _describe_machine)


# For the operator and for the step: the back ends that have that part, and why each cannot run.
_Parts = dict[str, dict[str, str | None]]


def _asked_for(parts: _Parts, names: list[str]) -> dict[str, list[str]]:
    """Return the back ends for each part. Each must run all that it has of the chosen cases.

    A name such as ``emulator`` also stands for its variants, such as ``emulator:a2``.
    """
    names = [*names, *(name for name in parts["step"] if name.partition(":")[0] in names)]
    for name in names:
        reasons = {part: backends[name] for part, backends in parts.items() if name in backends}
        if not reasons:
            raise ValueError(f"verify: backend {name!r} has none of the cases that --case names")
        for part, reason in reasons.items():
            if reason:
                step_runs = part == "operator" and "step" in reasons and not reasons["step"]
                hint = ". --case 'step-*' can run without it" if step_runs else ""
                raise RuntimeError(f"verify: backend {name!r} cannot run: {reason}{hint}")
    return {part: [name for name in parts[part] if name in names] for part in parts}


def _all_that_run(parts: _Parts, report: Report) -> dict[str, list[str]]:
    """Return the back ends for each part, and record the others. The simulator is the reference."""
    usable: dict[str, list[str]] = {part: [] for part in parts}
    for part, backends in parts.items():
        for name, reason in backends.items():
            if reason:
                report.leave_out(f"the {part} on {name}", reason)
            elif name != "simulator":
                usable[part].append(name)
    return usable


def _describe_machine() -> dict[str, Any]:
    usable = (name for name in engines.ENGINES if not engines.load(name).unavailable_reason())
    return {
        "soc": soc_name(),
        "instruction_set": _cpu.instruction_set(),
        "devices": {name: device_name(name) for name in usable},
        "versions": versions(),
    }
