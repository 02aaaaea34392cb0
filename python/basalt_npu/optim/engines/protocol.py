"""What the step asks of an engine."""

from collections.abc import Generator
from typing import NamedTuple, Protocol

from basalt_npu.optim._phases import Phase
from basalt_npu.optim._task import Task

Run = Generator[Phase, None, list[int]]


class Batch(Protocol):
    """Tasks that step together. All that can fail should do so before the first write."""

    @property
    def tasks(self) -> list[Task]: ...

    def run(self) -> Run:
        """Step the tasks, and return the positions of those that were skipped as non-finite.

        A batch of shards yields each of ``PHASES_WITH_SUMS`` once it has run it, and goes on when
        the sums have been added up. A batch of whole tensors yields nothing.
        """


class Engine(Protocol):
    def prepare(self, tasks: list[Task]) -> tuple[list[Batch], list[Task]]:
        """Return batches for the tasks that the engine takes, and the tasks that it declines.

        It only reads. The tasks have been checked, and are all shards or all whole; only a shard
        can be empty. Their state is contiguous, but parameters and gradients may be anything.
        """


def finish(run: Run) -> list[int]:
    """Run what is left of a batch that has nothing more to yield."""
    try:
        phase = next(run)
    except StopIteration as end:
        skipped: list[int] = end.value
        return skipped
    raise RuntimeError(f"CAME: an engine stopped after {phase.name}, where no sums are added up")


class NothingToCompute(NamedTuple):
    """The batch of the parameters that have no elements."""

    tasks: list[Task]

    def run(self) -> Run:
        yield from ()
        return []
