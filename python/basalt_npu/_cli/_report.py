"""Prints the results of ``basalt-npu verify`` as they come, and keeps them for ``--report``."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from basalt_npu import _cpu
from basalt_npu._cli.info import soc_name, versions
from basalt_sim.conformance.verdicts import Verdict


class Report:
    """The results of one run of the command."""

    def __init__(self) -> None:
        self._results: list[dict[str, Any]] = []
        self._not_checked: dict[str, str] = {}

    @property
    def passed(self) -> bool:
        return all(result["passed"] for result in self._results)

    def leave_out(self, what: str, reason: str) -> None:
        """Record something that the run does not check."""
        self._not_checked[what] = reason
        print(f"Not checked: {what} ({reason})\n")

    def start_table(self, headings: Sequence[str], backends: Sequence[str]) -> None:
        """Print the headings of a case's name, shape and dtypes, and of each back end."""
        if self._results:
            print()
        _print_row(*headings, *backends)

    def add(self, case: str, shape: str, dtypes: str, verdicts: Mapping[str, Verdict]) -> None:
        """Record and print one case's verdict on each back end."""
        for backend, verdict in verdicts.items():
            self._results.append(
                {
                    "case": case,
                    "backend": backend,
                    "result": verdict.word,
                    "passed": verdict.passed,
                    "detail": verdict.detail,
                }
            )
        _print_row(case, shape, dtypes, *(verdict.word for verdict in verdicts.values()))

    def print_summary(self) -> None:
        """Print each failure, and how many checks passed."""
        failures = [
            f"{result['case']} on {result['backend']}: {result['detail']}"
            for result in self._results
            if not result["passed"]
        ]
        checks = len(self._results)
        print("", *failures, f"{checks - len(failures)} of {checks} checks passed", sep="\n")

    def to_json(self) -> str:
        """Return the results, with what is needed to tell which software and chip gave them."""
        report = {
            "passed": self.passed,
            "soc": soc_name(),
            "instruction_set": _cpu.instruction_set(),
            "versions": versions(),
            "not_checked": self._not_checked,
            "results": self._results,
        }
        return json.dumps(report, indent=2) + "\n"


def _print_row(name: str, shape: str, dtypes: str, *cells: str) -> None:
    row = f"{name:<21}{shape:<11}{dtypes:<17}" + "".join(f"{cell:<13}" for cell in cells)
    print(row.rstrip(), flush=True)
