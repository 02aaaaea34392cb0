"""Saving and restoring a training run."""

import inspect
import os
from collections.abc import Mapping
from functools import partial
from types import MappingProxyType

import numpy as np

from basalt_sim.common import scalars
from basalt_sim.common.files import StrPath

from ..core import ModelFormatException
from . import _checkpoint_file as file
from . import _checks as check
from . import _resume
from ._checks import Data, Floats
from ._modules.base import Module, load_targets, plan_load
from ._optimizer_base import Optimizer
from ._optimizers import AdamW
from ._schedulers import LRScheduler
from ._training_state import RESERVED, Assignment, TrainingState


class Checkpoint:
    """The contents of a checkpoint file. Numbers are rounded to float32, as they are there.

    Example:
        >>> import pathlib, tempfile
        >>> from basalt_npu.runtime import AdamW, Checkpoint, Linear
        >>> model = Linear(4, 2)
        >>> optimizer = AdamW(model.parameters(), 1e-3)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     path = pathlib.Path(folder, "run.ckpt")
        ...     Checkpoint.save(path, model, optimizer, epoch=3, loss=0.5)
        ...     checkpoint = Checkpoint.restore(path, model, optimizer)
        >>> checkpoint.epoch, list(checkpoint.state_dict)
        (3, ['weight', 'bias'])
    """

    # A checkpoint that was not read from a file has none.
    _training_state_sizes: Mapping[str, int] = MappingProxyType({})

    def __init__(
        self,
        epoch: int,
        loss: float,
        learning_rate: float,
        optimizer_step: int,
        state_dict: Mapping[str, Data],
    ) -> None:
        self._header = _header(epoch, loss, learning_rate, optimizer_step)
        scalars.instance("state_dict", state_dict, Mapping)
        self._state = {
            _unreserved(name): check.floats(f"state_dict[{name!r}]", values).ravel()
            for name, values in state_dict.items()
        }

    @property
    def epoch(self) -> int:
        """The epoch that was given to ``save``."""
        return self._header.epoch

    @property
    def loss(self) -> float:
        """The loss that was given to ``save``."""
        return self._header.loss

    @property
    def learning_rate(self) -> float:
        """0 if there was no optimizer."""
        return self._header.learning_rate

    @property
    def optimizer_step(self) -> int:
        """AdamW's step count, and 0 for any other optimizer."""
        return self._header.step

    @property
    def state_dict(self) -> Mapping[str, Floats]:
        """The module's tensors as flat arrays, without the reserved entries."""
        return MappingProxyType(self._state)

    @property
    def training_state_sizes(self) -> Mapping[str, int]:
        """The number of values in each reserved entry, by its name after ``__basalt__/``."""
        return MappingProxyType(self._training_state_sizes)

    def write(self, target: StrPath) -> None:
        """Write the header and ``state_dict`` alone, as Java does: with no shapes or checksum."""
        file.write(target, self._header, self._state, checksum=False)

    @staticmethod
    def save(
        target: StrPath,
        module: Module,
        optimizer: Optimizer | None = None,
        epoch: int = 0,
        loss: float = 0.0,
        *,
        scheduler: LRScheduler | None = None,
    ) -> None:
        """Replace ``target`` atomically with all that an exact resume needs.

        Raises:
            ValueError: A tensor is not finite. Such a file could not be restored, and the one that
                is there may be the last good one.
        """
        _check_types(module, optimizer)
        rate = 0.0 if optimizer is None else optimizer.learning_rate
        step = optimizer.step_count if isinstance(optimizer, AdamW) else 0
        header = _header(epoch, loss, rate, step)
        entries = {_unreserved(name): values for name, values in module.state_dict().items()}
        _resume.save(TrainingState(entries), module, optimizer, scheduler)
        if (name := _first_not_finite(entries)) is not None:
            raise ValueError(f"a checkpoint must hold finite values, but {name!r} has others")
        file.write(target, header, entries, checksum=True)

    @staticmethod
    def load(source: StrPath) -> "Checkpoint":
        """Read a file, touching no module.

        Raises:
            ModelFormatException: The file is truncated, corrupt or of another version.
        """
        return Checkpoint._of_file(*file.read(source))

    @staticmethod
    def restore(
        source: StrPath,
        module: Module,
        optimizer: Optimizer | None = None,
        *,
        scheduler: LRScheduler | None = None,
        strict: bool = True,
    ) -> "Checkpoint":
        """Put a file's state into the given objects, or raise and change none of them.

        The learning rate and the options that a CAME has saved are restored. Other hyperparameters
        stay as the objects were constructed.

        Raises:
            ModelFormatException: As for ``load``, or a tensor is not finite.
            ValueError: The file lacks something that the objects need, or holds it in another
                shape. With ``strict``, also if it has a tensor that they lack; Java ignores those.
        """
        _check_types(module, optimizer)
        header, entries = file.read(source)
        checkpoint = Checkpoint._of_file(header, entries)
        if (name := _first_not_finite(checkpoint.state_dict)) is not None:
            raise ModelFormatException(
                f"{os.fspath(source)}: values must be finite, but {name!r} has others"
            )
        state, values = TrainingState(entries), checkpoint.state_dict
        targets = load_targets(module, values)
        _resume.require_same_model(state, module, targets, strict)
        plan: list[Assignment]
        if type(module).load_state_dict is Module.load_state_dict:
            plan = [copy.apply for copy in plan_load(module, values, strict)]
        else:
            # A subclass's own method may still refuse the state, so it runs before all else.
            takes_strict = "strict" in inspect.signature(module.load_state_dict).parameters
            options = {"strict": strict} if takes_strict or not strict else {}
            plan = [partial(module.load_state_dict, values, **options)]
        plan += _resume.plan_restore(header, state, targets, module, optimizer, scheduler, strict)
        for assign in plan:
            assign()
        return checkpoint

    def __repr__(self) -> str:
        return f"<Checkpoint: epoch {self.epoch}, loss {self.loss:g}, {len(self._state)} tensors>"

    @staticmethod
    def _of_file(header: file.Header, entries: Mapping[str, Floats]) -> "Checkpoint":
        # The arrays bypass the constructor, which would copy them.
        checkpoint = Checkpoint(*header, {})
        checkpoint._state = {
            name: entries[name] for name in entries if not name.startswith(RESERVED)
        }
        checkpoint._training_state_sizes = {
            name.removeprefix(RESERVED): values.size
            for name, values in entries.items()
            if name.startswith(RESERVED)
        }
        return checkpoint


def _header(epoch: int, loss: float, learning_rate: float, step: int) -> file.Header:
    return file.Header(
        scalars.integer("epoch", epoch, -file.INT32_MAX - 1, file.INT32_MAX),
        file.round_to_float32(scalars.number("loss", loss)),
        file.round_to_float32(scalars.non_negative("learning_rate", learning_rate)),
        scalars.integer("optimizer_step", step, 0, 2**63 - 1),
    )


def _check_types(module: Module, optimizer: Optimizer | None) -> None:
    scalars.instance("module", module, Module)
    if optimizer is not None:
        scalars.instance("optimizer", optimizer, Optimizer)


def _unreserved(name: str) -> str:
    scalars.instance("a tensor's name", name, str)
    if name.startswith(RESERVED):
        raise ValueError(f"a tensor's name must not start with {RESERVED!r}, got {name!r}")
    return name


def _first_not_finite(entries: Mapping[str, Floats]) -> str | None:
    return next((name for name, values in entries.items() if not np.isfinite(values).all()), None)
