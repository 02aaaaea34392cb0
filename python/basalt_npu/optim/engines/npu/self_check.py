"""The check that the kernel must pass on a device before it is given a user's tensors."""

import torch

from basalt_npu.optim.engines import load
from basalt_npu.optim.engines.protocol import Engine
from basalt_npu.optim.engines.trials import HOST, TRIALS
from basalt_sim.conformance.verdicts import judge


def check(engine: Engine, device: torch.device) -> None:
    """Raise ``RuntimeError`` unless the engine's steps agree with the ``torch`` engine's."""
    for trial in TRIALS:
        want = trial.run(load("torch"), HOST)
        verdict = judge(trial.run(engine, device), want, trial.error_bounds(want))
        if not verdict.passed:
            raise RuntimeError(
                f"its self-check {trial.name} differs from the torch engine in {verdict.detail}. "
                "`basalt-npu verify --backend npu --case 'step-*'` shows more"
            )
