"""The whole-step cases of ``basalt-npu verify``: what each engine is compared with, and how."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from basalt_npu._npu import soc
from basalt_npu._verify.trials import HOST, Trial
from basalt_npu.optim import engines
from basalt_npu.optim.engines._protocol import Engine
from basalt_sim.conformance.report import Report
from basalt_sim.conformance.verdicts import Verdict, judge

_HEADINGS = ("case", "tensors", "param/m")
_SHORT = {torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16"}
# For each --backend on the host: its engines, each with the engine that it is compared with.
_ON_THE_HOST = {
    "cpu": {"cpu": "torch"},
    "emulator": {"emulator": "torch", "emulator:a2": "torch"},
    "torch": {"torch": "cpu"},
}
_EMULATORS: dict[soc.Family, str] = {"950": "emulator", "a2": "emulator:a2"}


class _Comparison(NamedTuple):
    engine: Engine
    device: torch.device
    reference: str
    is_exact: bool = False

    def judge(self, trial: Trial) -> Verdict:
        try:
            got = trial.run(self.engine, self.device)
        except (RuntimeError, OSError) as error:
            return Verdict("ERROR", str(error))
        want = trial.run(engines.load(self.reference), HOST)
        return judge(got, want, None if self.is_exact else trial.error_bounds(want))


def unavailable_reasons() -> dict[str, str | None]:
    """Say for each back end why it cannot take a whole step here, or None if it can."""
    return {
        **dict.fromkeys(_ON_THE_HOST),
        "npu": soc.unavailable_reason(),
    }


def check(trials: Sequence[Trial], backends: Sequence[str], report: Report) -> None:
    """Add a table of the trials on the engines of these back ends to the report."""
    columns = dict(column for backend in backends for column in _columns(backend))
    report.start_table(_HEADINGS, list(columns))
    for trial in trials:
        dtypes = f"{_SHORT[trial.dtype]}/{_SHORT[trial.momentum_dtype]}"
        verdicts = {name: check(trial) for name, check in columns.items()}
        report.add(trial.name, str(len(trial.shapes)), dtypes, verdicts)


def _columns(backend: str) -> Iterator[tuple[str, Callable[[Trial], Verdict]]]:
    if backend not in _ON_THE_HOST:
        yield backend, _device_column()
    for name, reference in _ON_THE_HOST.get(backend, {}).items():
        yield name, _Comparison(engines.load(name), HOST, reference).judge


def _device_column() -> Callable[[Trial], Verdict]:
    """The kernel itself is judged here, so there is no self-check and no fall back."""
    from basalt_npu.optim.engines.ascend import NPU
    from basalt_npu.optim.engines.ascend import device as kernel

    device = NPU.device()
    try:
        engine = kernel.DeviceEngine.compiled_for(device)
    except (RuntimeError, OSError) as error:
        failure = Verdict("ERROR", str(error))
        return lambda trial: failure
    family = soc.family()
    # The last bits of A2's division and square root are not published, so the emulator guesses.
    return _Comparison(engine, device, _EMULATORS[family], is_exact=family == "950").judge
