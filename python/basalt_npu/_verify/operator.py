"""Holds the operator's back ends to the simulator."""

from collections.abc import Sequence
from typing import Any

from basalt_npu.ops import apply_came_part4
from basalt_npu.ops.backends import BACKENDS
from basalt_npu.ops.backends.convert import to_array, to_tensor
from basalt_sim.conformance.cases import (
    HEADINGS,
    Case,
    error_bounds,
    expected,
    has_subnormal_quotient,
)
from basalt_sim.conformance.report import Report
from basalt_sim.conformance.verdicts import Verdict, judge
from basalt_sim.contract import OUTPUTS, Array, Operands


def unavailable_reasons() -> dict[str, str | None]:
    """Say for each back end why it cannot run here, or None if it can."""
    return {name: backend.unavailable_reason() for name, backend in BACKENDS.items()}


def check(cases: Sequence[Case], backends: Sequence[str], report: Report) -> None:
    """Add a table of the cases on these back ends to the report."""
    report.start_table(HEADINGS, [case.name for case in cases], backends)
    for case in cases:
        x = case.operands()
        want = expected(x)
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
