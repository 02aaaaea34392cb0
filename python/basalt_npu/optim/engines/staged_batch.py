"""The step of a task that an engine can take only as dense copies."""

from collections.abc import Callable
from typing import NamedTuple

from basalt_npu.optim._task import Task
from basalt_npu.optim.engines.protocol import Batch, Run
from basalt_npu.optim.engines.staging import Staged


class StagedBatch(NamedTuple):
    """One task that needs copies. They are made only when it runs, so that few coexist.

    Attributes:
        take_as_they_are: Like an engine's ``prepare``, for tasks that need no copy.
    """

    tasks: list[Task]
    take_as_they_are: Callable[[list[Task]], tuple[list[Batch], list[Task]]]

    def run(self) -> Run:
        """Step the copies, and store the result unless the task was skipped."""
        staged = Staged(self.tasks[0])
        batches, declined = self.take_as_they_are([staged.task])
        if declined:
            raise ValueError(
                f"CAME: the state of parameter {staged.task.position} of group "
                f"{staged.task.group_index} must be plain tensors in aligned memory, and is not"
            )
        skipped = yield from batches[0].run()
        if not skipped:
            staged.store()
        return skipped
