"""Whether a step can be captured in a device's graph, and if not, why."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from basalt_npu._common.torch_private import is_faking
from basalt_npu.optim._checks import cannot_be_recorded
from basalt_npu.optim._options import Options
from basalt_npu.optim._plan import Inputs, Plan
from basalt_npu.optim._sharding import mesh
from basalt_npu.optim.engines._step_arrays import is_capturing

_NOT_ASKED_FOR = "the optimizer was not made with capturable=True"


def check_not_capturing(params: Sequence[Tensor], options: Sequence[Options]) -> None:
    """Refuse to make a plan under capture: a replay would zero the new states again."""
    devices = {mesh.local(param).device for param in params if param.grad is not None}
    if recorder := _recorder(devices):
        if not all(each.settings.capturable for each in options):
            raise cannot_be_recorded(recorder, _NOT_ASKED_FOR)
        raise cannot_be_recorded(
            recorder, "a step with the same parameters, state and options must come just before it"
        )


def is_captured(plan: Plan, inputs: Inputs, options: Sequence[Options]) -> bool:
    """Whether this step is being captured. Refuse it if a replay would not be right."""
    if not plan.devices or not (recorder := _recorder(plan.devices)):
        return False
    if plan.exchange is not None:
        raise cannot_be_recorded(recorder, "the host compares the ranks of a sharded step")
    for part in plan.whole:
        for at in part.places[inputs.addresses[part.places] != 0].tolist():
            entry = plan.entries[at]
            assert entry.slot is not None
            settings, numbers = options[entry.slot.group]
            if not settings.capturable:
                raise cannot_be_recorded(recorder, _NOT_ASKED_FOR)
            if not (part.has_table or part.is_empty):
                reason = f"the host takes part in the step of {entry.name}; see optimizer.explain()"
                raise cannot_be_recorded(recorder, reason)
            if not (isinstance(numbers.lr, Tensor) and numbers.lr.device == entry.param.device):
                reason = f"lr must be a tensor on {entry.param.device}, or a replay would freeze it"
                raise cannot_be_recorded(recorder, reason)
            if settings.nonfinite == "raise":
                raise cannot_be_recorded(recorder, 'a replay cannot raise; use nonfinite="skip"')
    return True


def _recorder(devices: Iterable[torch.device]) -> str | None:
    if is_faking():  # Fake tensors may name a device that this machine lacks.
        return None
    return next(
        (f"{each.type.upper()} graph capture" for each in devices if is_capturing(each)), None
    )
