"""What a plan asks of an engine, which is one implementation of the phases."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from basalt_npu import _cpu
from basalt_npu._common.torch_private import has_own_dispatch, has_values
from basalt_npu.optim._options import Numbers
from basalt_npu.optim._phases import Phase
from basalt_npu.optim._slot import Slot

Integers = npt.NDArray[np.int64]


class Gradients(NamedTuple):
    """One step's gradient for each slot, and its address.

    A slot without a gradient has None and 0. Even an empty gradient has another address than 0.
    """

    tensors: Sequence[Tensor | None]
    addresses: Integers

    @classmethod
    def of(cls, tensors: Sequence[Tensor | None]) -> "Gradients":
        addresses = [0 if each is None else _address_of(each) for each in tensors]
        return cls(tensors, np.array(addresses, np.int64))


def _address_of(tensor: Tensor) -> int:
    has_memory = has_values(tensor) and not has_own_dispatch(tensor)
    return (has_memory and tensor.data_ptr()) or _cpu.NO_MEMORY


class Counts(NamedTuple):
    """For each slot, its step count, and how often the program has skipped it as non-finite."""

    steps: Integers
    skips: Integers


class Program(Protocol):
    """Some slots of one device, ready to take any number of steps.

    The program owns the step counts. It derives bias correction, the rounding noise and the
    flush of subnormal momentum from them. A slot without a gradient is not touched, and its
    tensors may no longer exist. A slot that is skipped keeps its weights, state and count.
    """

    def load(self, gradients: Gradients, numbers: Sequence[Numbers]) -> None:
        """Take the next step's inputs. This changes no weight, state or count."""

    def run(self, first: Phase, last: Phase) -> None:
        """Run these phases and those between them, and let go of the gradients after the last.

        Whole tensors are given all phases at once. Shards are given one at a time, and their sums
        are added up in between. A step can be abandoned after either of the first two phases.
        """

    def counts(self, wait: bool) -> Counts:
        """The counts as of now; or, unless ``wait``, the newest that the host already has."""


class Engine(Protocol):
    @property
    def has_table(self) -> bool:
        """Whether its programs keep addresses and counts on the device, so can be captured."""

    def unavailable_reason(self) -> str | None:
        """Say why it cannot run on this machine, or return None if it can."""

    def device(self) -> torch.device:
        """A device whose tensors it takes. Only an engine that is available is asked."""

    def declines(self, slot: Slot) -> str | None:
        """Say why it does not take a slot, or return None if it does. ``explain`` shows the reason.

        The slot may not have its state yet. All shards of a parameter must get the same answer.
        Only the ``torch`` engine is ever offered tensor subclasses and tensors without values.
        """

    def takes_strides(self, slot: Slot, strides: Sequence[int]) -> bool:
        """Whether it can step weights, or read a gradient, that are not contiguous but lie so.

        If not, it is given a contiguous copy, as it is of whatever is float64 or not plain.
        """

    def bind(self, slots: Sequence[Slot], steps: Sequence[int]) -> Program:
        """Make the program for slots with these step counts. This changes no weight or state.

        The slots have been checked, lie on one device, do not overlap, and are all shards or all
        whole. Only a shard can be empty. Weights and gradients are float32, float16 or bfloat16,
        not always the same one, at any address that torch allows.
        """


class HalfStepError(RuntimeError):
    """A step has failed between two of its writes to one parameter and its state."""


@contextlib.contextmanager
def between_writes() -> Iterator[None]:
    """Mark a block in which a failure leaves half a step.

    The error gets another type, so that no trainer catches it as a lack of memory and goes on.
    """
    try:
        yield
    except HalfStepError:
        raise
    except Exception as error:
        raise HalfStepError(
            f"CAME: the step was cut short by the {type(error).__name__} above, and has left half "
            "a step in some parameters and their state. Resume from a checkpoint"
        ) from error
