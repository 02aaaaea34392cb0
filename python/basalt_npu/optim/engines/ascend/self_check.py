"""The check that the kernel must pass on a device before it is given a user's tensors."""

import dataclasses

import numpy as np
import torch

from basalt_npu._verify.trials import HOST, Trial
from basalt_npu.optim import engines
from basalt_npu.optim.engines.ascend.device import DeviceEngine
from basalt_npu.optim.engines.ascend.table import Spread
from basalt_npu.optim.engines.ascend.trials import TRIALS
from basalt_sim.conformance.verdicts import judge

# A whole chip gives each core at most one unit of so small a trial, which training never does. One
# core takes all tensors, each through all its stages. Without a cache, every stage has a launch of
# its own and reads past L2, and here each core also has more than one list of work.
SPREADS = {
    "on one core": Spread(cores=1),
    "on few cores and past the cache": Spread(cores=3, launched_cores=2, cached_bytes=0),
}
_MORE = "`basalt-npu verify --backend npu --case 'step-*'` shows more"


def check(engine: DeviceEngine) -> None:
    """Raise ``RuntimeError`` unless the engine's steps agree with the ``torch`` engine's."""
    for trial in TRIALS:
        want = trial.run(engines.load(engines.FALLBACK), HOST)
        got = trial.run(engine, engine.npu)
        if not (verdict := judge(got, want, trial.error_bounds(want))).passed:
            raise RuntimeError(
                f"its self-check {trial.name} differs from the torch engine in {verdict.detail}. "
                f"{_MORE}"
            )
        for way, spread in SPREADS.items():
            again = trial.run(dataclasses.replace(engine, spread=spread), engine.npu)
            if not (verdict := judge(again, got, None)).passed:
                raise RuntimeError(
                    f"its self-check {trial.name} gives other bits {way}, in {verdict.detail}"
                )
    _check_noise(engine)


def _check_noise(engine: DeviceEngine) -> None:
    """The bounds admit either neighbour, so they would pass a kernel whose noise is constant."""
    results = []
    for at_random in (False, True):
        trial = Trial("step-noise", torch.bfloat16, {"stochastic_rounding": at_random}, ((9000,),))
        results.append(trial.run(engine, engine.npu)["param of shape (9000,)"].astype(np.float32))
    nearest, random = results
    # One weight in four goes to its farther neighbour, as often up as down.
    shares = [float(np.mean(side(abs(random), abs(nearest)))) for side in (np.less, np.greater)]
    if not all(0.1 < share < 0.15 for share in shares):
        raise RuntimeError(
            f"in its self-check, random rounding takes {shares[0]:.1%} of the weights below the "
            f"nearest and {shares[1]:.1%} above it, where each should be 12.5%"
        )
