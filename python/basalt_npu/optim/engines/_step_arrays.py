"""The small arrays beside a device's table: what each step sends, and the counts that come back."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from basalt_npu.optim._options import Numbers
from basalt_npu.optim._slot import Slot
from basalt_npu.optim.engines._protocol import Counts, Gradients

# The columns of a group's row of numbers. A gain is 1 - beta. Gains and logarithms are worked out
# in float64, since float32 gives 1 - 0.9999 with an error of 1.7e-4.
COLUMNS = (
    *("lr", "weight_decay", "clip_threshold", "beta1", "beta2", "beta3", "gain1", "gain2"),
    *("gain3", "grad_eps", "residual_eps", "log_beta1", "log_beta3", "bias_correction"),
    *("direction", "unused"),
)
_LARGEST = float(np.finfo(np.float32).max)


def row_of(numbers: Numbers) -> list[float]:
    """A group's numbers in the order of ``COLUMNS``. A rate on a device is filled in there."""
    lr = 0.0 if isinstance(numbers.lr, Tensor) else numbers.lr
    betas = (numbers.beta1, numbers.beta2, numbers.beta3)
    return [
        *(lr, numbers.weight_decay, min(numbers.clip_threshold, _LARGEST), *betas),
        *(1 - beta for beta in betas),
        *(numbers.grad_eps, numbers.residual_eps),
        *(math.log(max(beta, 1e-30)) for beta in (numbers.beta1, numbers.beta3)),
        *(float(numbers.bias_correction), -1.0 if numbers.maximize else 1.0, 0.0),
    ]


def is_capturing(device: torch.device) -> bool:
    """Whether the calls to this kind of device are being captured in a graph."""
    capturing = getattr(getattr(torch, device.type, None), "is_current_stream_capturing", None)
    return capturing is not None and bool(capturing())


class StepArrays:
    """Arrays on the slots' device that keep their addresses. Using them never waits unasked.

    Attributes:
        gradients: int64, the address of each slot's gradient, or 0.
        numbers: float32, a row of ``COLUMNS`` for each group.
        steps: int64, each slot's step count. The kernels raise it.
        skips: int64, how often each slot was skipped. The kernels raise it.
    """

    def __init__(self, slots: Sequence[Slot], steps: Sequence[int]) -> None:
        self._device = device = slots[0].param.device
        self._is_host = device.type == "cpu"
        count, groups = len(slots), 1 + max(slot.group for slot in slots)
        self._inputs = torch.zeros(
            count + groups * len(COLUMNS) // 2, dtype=torch.int64, device=device
        )
        self.gradients = self._inputs[:count]
        self.numbers = self._inputs[count:].view(torch.float32).view(groups, len(COLUMNS))

        self._known = np.array([steps, [0] * count], np.int64)
        self._arriving = self._host_tensor(self._known.shape)
        self._arriving.numpy()[:] = self._known
        self._counts = self._arriving.to(device, non_blocking=True, copy=True)
        self.steps, self.skips = self._counts
        self._arrival: Any = None
        # A graph reads the host's copy again at each replay, so that copy is never reused. One
        # is kept ready, since a capture may forbid pinning new memory.
        self._for_capture = [self._host_tensor(self._inputs.shape)]
        self._captured: list[Tensor] = []

    def _host_tensor(self, shape: Sequence[int]) -> Tensor:
        # torch does not hand pinned memory out again until the copies that use it have run.
        return torch.empty(shape, dtype=torch.int64, device="cpu", pin_memory=not self._is_host)

    def send(self, gradients: Gradients, numbers: Sequence[Numbers]) -> None:
        """Start the copy of one step's inputs, on the current stream."""
        if is_capturing(self._device):
            spare = self._for_capture
            host = spare.pop() if spare else self._host_tensor(self._inputs.shape)
            self._captured.append(host)
        else:
            host = self._host_tensor(self._inputs.shape)
            if not self._for_capture:
                self._for_capture.append(self._host_tensor(self._inputs.shape))
        words, count, numbers = host.numpy(), len(self.gradients), numbers[: len(self.numbers)]
        words[:count] = gradients.addresses
        words[count:].view(np.float32).reshape(self.numbers.shape)[:] = list(map(row_of, numbers))
        self._inputs.copy_(host, non_blocking=True)
        for group, each in enumerate(numbers):
            if isinstance(each.lr, Tensor):
                self.numbers[group, 0].copy_(each.lr)

    def counts(self, wait: bool) -> Counts:
        """See ``Program.counts``. Without ``wait``, this also starts the next copy to the host."""
        if self._is_host:
            self._known = self._counts.numpy().copy()
        elif wait:
            torch.get_device_module(self._device).synchronize(self._device)  # All its streams.
            self._known, self._arrival = self._counts.cpu().numpy(), None
        elif self._arrival is None or self._arrival.query():
            if self._arrival is not None:
                self._known = self._arriving.numpy().copy()
            self._arriving.copy_(self._counts, non_blocking=True)
            stream = torch.get_device_module(self._device).current_stream(self._device)
            self._arrival = stream.record_event()
        return Counts(*self._known)
