"""Prints the results of ``verify`` as they come, and keeps them for ``--report``."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from basalt_sim.conformance.verdicts import Verdict

_FOLDERS = re.compile(
    r"""
    (?: (?<![\w./]) | (?<=-[IL]) ) /  # An absolute path starts a word, or follows -I or -L.
    (?: [^/:\n]* [^/:\s'"(] (?<!\s-[IL]) / )+  # A name may have blanks, but starts no other path.
    """,
    re.VERBOSE,
)


class Report:
    """The results of one run of the command."""

    def __init__(self) -> None:
        self._results: list[dict[str, Any]] = []
        self._not_checked: dict[str, str] = {}
        self._backends: Sequence[str] = ()
        self._name_width = 0

    @property
    def exit_status(self) -> int:
        """0 if all checks passed, 2 if one of them had nothing to check, and otherwise 1."""
        if not self._results or any(result["result"] == "MISSING" for result in self._results):
            return 2
        return 0 if all(result["passed"] for result in self._results) else 1

    def leave_out(self, what: str, reason: str) -> None:
        """Record something that the run does not check."""
        self._not_checked[what] = _without_folders(reason)
        print(f"Not checked: {what} ({reason})")

    def start_table(
        self, headings: Sequence[str], cases: Sequence[str], backends: Sequence[str]
    ) -> None:
        """Print the headings of a case's name, shape and dtypes, and of each back end."""
        if self._results or self._not_checked:
            print()
        self._backends, self._name_width = backends, 2 + max(map(len, [headings[0], *cases]))
        self._print_row(*headings, *backends)

    def add(self, case: str, shape: str, dtypes: str, verdicts: Mapping[str, Verdict]) -> None:
        """Record and print one case's verdict on each back end that has the case."""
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
        cells = (verdicts[name].word if name in verdicts else "-" for name in self._backends)
        self._print_row(case, shape, dtypes, *cells)

    def _print_row(self, name: str, shape: str, dtypes: str, *cells: str) -> None:
        row = f"{name:<{self._name_width}}{shape:<11}{dtypes:<17}"
        print((row + "".join(f"{cell:<13}" for cell in cells)).rstrip(), flush=True)

    def print_summary(self) -> None:
        """Print each failure, and how many checks passed."""
        failures = [
            f"{result['case']} on {result['backend']}: {result['detail']}"
            for result in self._results
            if not result["passed"]
        ]
        checks = len(self._results)
        print("", *failures, f"{checks - len(failures)} of {checks} checks passed", sep="\n")

    def to_json(self, machine: Mapping[str, Any]) -> str:
        """Return the results, after the entries that say which software and chip gave them."""
        report = {
            "passed": self.exit_status == 0,
            **machine,
            "not_checked": self._not_checked,
            "results": [r | {"detail": _without_folders(r["detail"])} for r in self._results],
        }
        return json.dumps(report, indent=2) + "\n"


def _without_folders(message: str) -> str:
    """Leave only the last name of each path, since people send the report to others."""
    home = os.path.expanduser("~").rstrip("/")
    return _FOLDERS.sub("", message.replace(home, "/home/~") if home else message)
