"""The trials that, with those of all engines, reach every part of the Ascend kernel."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from basalt_npu._verify import trials
from basalt_npu._verify.trials import Trial
from basalt_npu.optim._slot import Format, Held, Slot


@dataclass(frozen=True)
class KernelTrial(Trial):
    """A trial with more choices, for which the Ascend kernel has paths of its own.

    Attributes:
        channels_last: Whether its four-axis weights and gradients lie so.
        first_count: The step count before the trial.
        is_last_idle: Whether the last parameter has no gradient.
    """

    channels_last: bool = False
    first_count: int = 7
    is_last_idle: bool = False

    def slots(self, device: torch.device) -> tuple[list[Slot], list[Any]]:
        slots, grads = super().slots(device)
        for index, slot in enumerate(slots):
            param, state = slot.param, {**slot.state, "step": self.first_count}
            if self.channels_last and param.ndim == 4:
                param, grads[index] = _channels_last(param), _channels_last(grads[index])
            slots[index] = slot._replace(tensors=Held(param, state), grad=Format.of(grads[index]))
        return slots, [*grads[:-1], None if self.is_last_idle else grads[-1]]


def _channels_last(tensor: Tensor) -> Tensor:
    # torch_npu refuses torch's memory format of this name.
    return tensor.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)


# One stack and several, of filters, of single elements, of rows that start on blocks and of one
# matrix each, and long rows; and two small vectors, so that one core gets both.
_STACKS = ((3, 4, 5), (1100, 3, 3), (3000, 1, 1), (45, 16, 16), (2, 90, 80), (3, 2100), (40,), (9,))
# Rows that go by eights, by strips and one by one; several tiles, blocks and chunks of both sides;
# and a batch. The filters are here for the trial's options.
_SWEEPS = ((2500, 16), (600, 40), (30, 768), (7, 2600), (2, 130, 130), (500, 3, 3), (120, 130))
_PLAIN = {"weight_decay": 0.0, "nonfinite": "propagate"}
# Runs of codes: short, whole, ragged and in panels, in stacks and in sweeps.
_CODES = ((50, 16, 16), (20, 300), (2200, 8), (40, 512), (60, 300), (5, 4200))
# Several outputs in a unit of work, and several units for one output.
_FILTERS = ((70, 20, 3, 3), (2, 1000, 3, 3), (4, 3, 2, 2))

TRIALS = (
    *trials.TRIALS,
    KernelTrial("step-stacks", shapes=_STACKS),
    # Its second step flushes.
    KernelTrial(
        "step-sweeps", options=_PLAIN, shapes=_SWEEPS, steps=2, first_count=62, is_last_idle=True
    ),
    KernelTrial("step-codes", torch.bfloat16, {"momentum_dtype": torch.int8}, _CODES),
    KernelTrial("step-stochastic-f16", torch.float16, shapes=((40, 50), (300, 100), (5000,))),
    KernelTrial("step-channels-last", shapes=_FILTERS, channels_last=True),
    KernelTrial(
        "step-channels-bf16", torch.bfloat16, {"factoring": "matrix"}, _FILTERS, channels_last=True
    ),
)
