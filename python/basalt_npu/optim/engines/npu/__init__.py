"""The engine for Ascend NPUs: our step kernel, once it has been built and has passed a self-check.

If it does not, the engine warns once and declines everything, and the ``torch`` engine takes over.
"""

import threading
import warnings

import torch

from basalt_npu._common.torch_private import has_own_dispatch, is_recording
from basalt_npu._npu import binding
from basalt_npu.optim._task import Task
from basalt_npu.optim.engines.protocol import Batch, Engine

DEVICE_TYPE = "npu"


class NpuEngine:
    """Hands tasks to the Ascend engine of their device, which is made and checked on first use."""

    def __init__(self) -> None:
        self._engines: dict[torch.device, Engine] = {}
        self._has_failed = False
        # Under step_during_backward, each device's steps come from an autograd thread of its own.
        self._lock = threading.Lock()

    def prepare(self, tasks: list[Task]) -> tuple[list[Batch], list[Task]]:
        by_device: dict[torch.device, list[Task]] = {}
        declined = []
        for task in tasks:
            param = task.param
            if param.device.type != DEVICE_TYPE or any(map(has_own_dispatch, (param, task.grad))):
                declined.append(task)
            else:
                by_device.setdefault(param.device, []).append(task)
        # A dispatch mode would not see the kernel's work, and could falsify the self-check.
        if not by_device or is_recording():
            return [], tasks

        batches: list[Batch] = []
        for device, here in by_device.items():
            if engine := self._engine_of(device):
                here, blocked = _split_off_blocked(here)
                taken, here = engine.prepare(here)
                batches += taken
                declined += blocked
            declined += here
        return batches, declined

    def _engine_of(self, device: torch.device) -> Engine | None:
        with self._lock:
            if device not in self._engines and not self._has_failed:
                try:
                    self._engines[device] = _checked_engine(device)
                except Exception as error:  # Whatever the cause, training can go on without us.
                    self._has_failed = True
                    warnings.warn(
                        f"CAME: the fused Ascend step cannot run on {device}, so the slower torch "
                        f"engine takes over. {type(error).__name__}: {error}",
                        stacklevel=1,
                    )
            return self._engines.get(device)


def _checked_engine(device: torch.device) -> Engine:
    # Imported here, so that a job on any other device never loads the planner.
    from basalt_npu.optim.engines.npu import launcher, self_check

    engine = launcher.unchecked_engine(device)
    self_check.check(engine, device)
    return engine


def _split_off_blocked(tasks: list[Task]) -> tuple[list[Task], list[Task]]:
    """Return the tasks whose memory is row-major, and those in a blocked format of torch_npu."""
    tensors = [t for task in tasks for t in (task.param, task.grad, task.state["exp_avg"])]
    blocked = {position // 3 for position in binding.load("step_binding").find_blocked(tensors)}
    row_major = [task for index, task in enumerate(tasks) if index not in blocked]
    return row_major, [tasks[index] for index in sorted(blocked)]


ENGINE = NpuEngine()
