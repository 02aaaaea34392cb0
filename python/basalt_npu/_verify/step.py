"""Holds the optimizer's engines to each other. Each is judged by itself, with no fallback.

An engine's module may have ``TRIALS``, which that engine takes beside the shared ones, and
``UNCHECKED``, the engine without a self-check whose failure would hide which trials fail.
"""

import dataclasses
import importlib
from collections.abc import Callable, Sequence
from functools import partial
from types import ModuleType

import torch

from basalt_npu._npu import soc
from basalt_npu._verify.trials import TRIALS, Trial
from basalt_npu.optim import engines
from basalt_npu.optim.engines._protocol import Engine
from basalt_npu.optim.engines.ascend.device import DeviceEngine
from basalt_npu.optim.engines.ascend.self_check import SPREADS
from basalt_sim.conformance.report import Report
from basalt_sim.conformance.verdicts import Verdict, judge
from basalt_sim.contract import Array

_HEADINGS = ("case", "tensors", "param/m")
_SHORT = {torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16", torch.int8: "int8"}
_EMULATORS: dict[soc.Family, str] = {"950": "emulator", "a2": "emulator:a2"}

_Column = Callable[[Trial], Verdict]


def _module(name: str) -> ModuleType:
    module, _ = engines.ENGINES[name].location.split(":")
    return importlib.import_module(f"{engines.__name__}.{module}")


def _trials_of(name: str) -> list[Trial]:
    return [*TRIALS, *getattr(_module(name), "TRIALS", ())]


def all_trials() -> list[Trial]:
    """Return the shared trials, and then each engine's own."""
    return list({t.name: t for name in engines.ENGINES for t in _trials_of(name)}.values())


def unavailable_reasons(trials: Sequence[Trial]) -> dict[str, str | None]:
    """For each engine that has one of the trials, say why it cannot run here, or None if it can."""
    return {
        name: engines.load(name).unavailable_reason()
        for name in engines.ENGINES
        if any(trial in trials for trial in _trials_of(name))
    }


def check(trials: Sequence[Trial], names: Sequence[str], report: Report) -> None:
    """Add a table of the trials on these engines to the report."""
    columns = {name: _npu_column() if name == "npu" else partial(_judge, name) for name in names}
    rows = [(trial, [name for name in names if trial in _trials_of(name)]) for trial in trials]
    report.start_table(_HEADINGS, [trial.name for trial, taking in rows if taking], names)
    for trial, taking in rows:
        if taking:
            dtypes = f"{_SHORT[trial.dtype]}/{_SHORT[trial.momentum_dtype]}"
            verdicts = {name: _verdict(columns[name], trial) for name in taking}
            report.add(trial.name, str(len(trial.shapes)), dtypes, verdicts)


def _verdict(column: _Column, trial: Trial) -> Verdict:
    try:
        return column(trial)
    except Exception as error:  # Each compiler and driver has errors of its own types.
        return Verdict("ERROR", str(error))


def _run(trial: Trial, engine: Engine) -> dict[str, Array]:
    return trial.run(engine, engine.device())


def _judge(name: str, trial: Trial) -> Verdict:
    reference = "cpu" if name == engines.FALLBACK else engines.FALLBACK
    want = _run(trial, engines.load(reference))
    engine = getattr(_module(name), "UNCHECKED", engines.load(name))
    return judge(_run(trial, engine), want, trial.error_bounds(want))


def _npu_column() -> _Column:
    """The unchecked engine of an NPU exists only once its kernel has been compiled."""
    try:
        return partial(_judge_npu, DeviceEngine.compiled_for(engines.load("npu").device()))
    except (RuntimeError, OSError) as error:
        failure = Verdict("ERROR", str(error))
        return lambda trial: failure


def _judge_npu(engine: DeviceEngine, trial: Trial) -> Verdict:
    family = soc.family()
    got, want = _run(trial, engine), _run(trial, engines.load(_EMULATORS[family]))
    # The last bits of A2's division and square root are not published, so the emulator guesses.
    verdict = judge(got, want, None if family == "950" else trial.error_bounds(want))
    if not verdict.passed:
        return verdict
    for way, spread in SPREADS.items():
        again = judge(_run(trial, dataclasses.replace(engine, spread=spread)), got)
        if not again.passed:
            return Verdict("MISMATCH", f"it gives other bits {way}, in {again.detail}")
    return verdict
