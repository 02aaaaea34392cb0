"""The slots of one device, bound to their table and their compiled kernels."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy.typing as npt
import torch
from torch import Tensor

from basalt_npu.optim._options import Numbers
from basalt_npu.optim._phases import Phase
from basalt_npu.optim._slot import Slot
from basalt_npu.optim.engines._protocol import Counts, Gradients
from basalt_npu.optim.engines._step_arrays import StepArrays, is_capturing
from basalt_npu.optim.engines.triton._cuts import cut_of
from basalt_npu.optim.engines.triton._launches import launches_of
from basalt_npu.optim.engines.triton._table import room_of, table_of
from basalt_npu.optim.engines.triton.kernels import launcher


class TritonProgram:
    """See ``Program``. All work goes to the current stream of the slots' device.

    Attributes:
        memory: All that it holds on the device.
    """

    def __init__(self, slots: Sequence[Slot], steps: Sequence[int]) -> None:
        self._device = device = slots[0].param.device
        cuts = [cut_of(slot) for slot in slots]
        rooms = [room_of(slot, cut) for slot, cut in zip(slots, cuts, strict=True)]
        launches = launches_of(slots, cuts)
        with self._on_device():
            self._arrays = arrays = StepArrays(slots, steps)
            floats = sum(room.floats for room in rooms)
            workspace = torch.empty(floats, dtype=torch.float32, device=device)
            table = self._upload(table_of(slots, cuts, rooms, workspace.data_ptr(), arrays))
            lists = {id(launch.items): launch.items for launch in launches}
            items = {key: self._upload(each) for key, each in lists.items()}
            self._starters = [
                (launch.phase, launcher.starter(launch, table, items[id(launch.items)]))
                for launch in launches
            ]
            self._streams = {launcher.current_stream(device)}
        self.memory = [workspace, table, *items.values()]
        self.memory += [arrays.gradients, arrays.numbers, arrays.steps, arrays.skips]
        self._gradients: Gradients | None = None

    def load(self, gradients: Gradients, numbers: Sequence[Numbers]) -> None:
        with self._on_device():
            self._arrays.send(gradients, numbers)
        self._gradients = gradients

    def run(self, first: Phase, last: Phase) -> None:
        with self._on_device():
            stream = launcher.current_stream(self._device)
            if stream not in self._streams and not is_capturing(self._device):
                self._note_stream(stream)
            for phase, start in self._starters:
                if first <= phase <= last:
                    start(stream=stream)
        if last == Phase.PARAMETER:
            self._gradients = None

    def counts(self, wait: bool) -> Counts:
        return self._arrays.counts(wait)

    def _on_device(self) -> Any:
        if self._device.type == "cpu":
            return contextlib.nullcontext()
        return torch.get_device_module(self._device).device(self._device.index)

    def _upload(self, array: npt.NDArray[Any]) -> Tensor:
        host = torch.from_numpy(array)
        if self._device.type == "cpu":
            return host
        return host.pin_memory().to(self._device, non_blocking=True)

    def _note_stream(self, stream: int) -> None:
        """Keep torch from handing our memory out again while another stream still uses it."""
        self._streams.add(stream)
        for tensor in self.memory:
            tensor.record_stream(torch.get_device_module(self._device).current_stream(self._device))
