"""The optimizers' base class."""

import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from functools import partial
from typing import ClassVar

import torch

from basalt_sim.common import scalars

from . import _updates
from ._tensor import Tensor, require_tensor
from ._training_state import Assignment, TrainingState


class Optimizer(ABC):
    """Updates tensors in place from their gradients. A subclass defines ``step``.

    A parameter that ``backward`` has not reached has a gradient of zero, so weight decay and
    momentum still move it.

    Args:
        parameters: At least one tensor, all of one context. A repeated one is updated once.
        learning_rate: Positive. It may be set to 0 later.
    """

    # Where a checkpoint keeps the state of this kind of optimizer, if it has any.
    _STATE_NAME: ClassVar[str | None] = None

    def __init__(self, parameters: Iterable[Tensor], learning_rate: float) -> None:
        scalars.instance("parameters", parameters, Iterable)
        if isinstance(parameters, Tensor):
            raise TypeError("parameters must be a list of tensors, got one Tensor")
        tensors = list(parameters)
        if not tensors:
            raise ValueError("parameters must hold at least one tensor, got none")
        for index, tensor in enumerate(tensors):
            name = f"parameters[{index}]"
            require_tensor(name, tensor)
            _updates.require_updatable(name, tensor.handle)
            if tensor.context is not tensors[0].context:
                raise ValueError(f"{name} must be in the context of the first, but is from another")
        # By the torch tensor, since ``from_torch`` may have wrapped one twice.
        unique: dict[torch.Tensor, Tensor] = {}
        for tensor in tensors:
            unique.setdefault(tensor.handle, tensor)
        self._parameters = tuple(unique.values())
        self._learning_rate = scalars.positive("learning_rate", learning_rate)
        self._accumulated = 0

    @property
    def parameters(self) -> tuple[Tensor, ...]:
        """The tensors that ``step`` updates."""
        return self._parameters

    @property
    def learning_rate(self) -> float:
        """The rate of the next step. It can be set."""
        return self._learning_rate

    @learning_rate.setter
    def learning_rate(self, value: float) -> None:
        self._learning_rate = scalars.non_negative("learning_rate", value)

    @abstractmethod
    def step(self) -> None:
        """Update every parameter once. Gradients stay as they are."""

    def zero_grad(self) -> None:
        """Discard the gradient of every parameter."""
        for parameter in self._parameters:
            parameter.zero_grad()

    def step_accumulated(self, accumulation_steps: int) -> bool:
        """On every ``accumulation_steps``-th call, step, zero the gradients and return True.

        The gradients of those calls are summed, not averaged.
        """
        if self._accumulated + 1 < scalars.count("accumulation_steps", accumulation_steps):
            self._accumulated += 1
            return False
        self.step()
        self.zero_grad()
        self._accumulated = 0
        return True

    def clip_grad_norm(self, max_norm: float) -> float:
        """Scale all gradients so that their joint L2 norm is at most ``max_norm``.

        Returns:
            The norm before. If that is not finite, the gradients are left as they are.
        """
        max_norm = scalars.non_negative("max_norm", max_norm)
        gradients = self._gradients()
        norm = _updates.norm(gradients)
        if max_norm < norm < math.inf:
            for gradient in gradients:
                gradient.mul_(max_norm / (norm + 1e-6))
        return norm

    def clip_grad_value(self, clip_value: float) -> float:
        """``clip_grad_norm``, despite the name. ``clamp_grad`` is the element-wise one."""
        return self.clip_grad_norm(scalars.positive("clip_value", clip_value))

    def clamp_grad(self, limit: float) -> None:
        """Clamp each element of each gradient to [-limit, limit]."""
        limit = scalars.non_negative("limit", limit)
        for gradient in self._gradients():
            gradient.clamp_(-limit, limit)

    def _values(self) -> list[torch.Tensor]:
        return [parameter.handle for parameter in self._parameters]

    def _gradients(self) -> list[torch.Tensor]:
        return [value.grad for value in self._values() if value.grad is not None]

    def _save_training_state(self, state: TrainingState, names: Sequence[str]) -> None:
        """Put into ``state`` what an exact resume needs. ``names`` are those of the parameters."""
        state.put_float("learning_rate", self.learning_rate)
        if self._accumulated:
            state.put_integer("accumulated", self._accumulated)
            for name, value in zip(names, self._values(), strict=True):
                if value.grad is not None:
                    state.put_tensor(f"gradient/{name}", value.grad)
        if self._STATE_NAME:
            self._save_moments(state.section(f"optimizer/{self._STATE_NAME}"), names)

    def _plan_restore(
        self, state: TrainingState, names: Sequence[str], learning_rate: float, step: int
    ) -> list[Assignment]:
        """``learning_rate`` and ``step`` are from the file's header, which is all that Java has."""
        plan: list[Assignment] = []
        if "learning_rate" in state:
            plan.append(partial(setattr, self, "learning_rate", state.rate("learning_rate")))
        elif learning_rate > 0:
            plan.append(partial(setattr, self, "learning_rate", learning_rate))

        accumulated = state.count("accumulated") if "accumulated" in state else 0
        plan.append(partial(setattr, self, "_accumulated", accumulated))
        for name, value in zip(names, self._values(), strict=True):
            key = f"gradient/{name}"
            gradient = state.tensor(key, value.shape) if key in state else None
            plan.append(partial(setattr, value, "grad", gradient))

        if self._STATE_NAME:
            moments = state.section(f"optimizer/{self._STATE_NAME}")
            if not moments and (step or state.section("optimizer")):
                holds = (
                    "holds the state of another kind of optimizer"
                    if state.section("optimizer")
                    else f"is at step {step} but holds no optimizer state (Java saves none)"
                )
                warnings.warn(
                    f"the checkpoint {holds}, so this {type(self).__name__}'s moments start afresh",
                    stacklevel=4,
                )
            plan.append(self._plan_moments(moments, names, step))
        return plan

    def _save_moments(self, state: TrainingState, names: Sequence[str]) -> None:
        """Save what this kind of optimizer keeps between steps."""
        return

    def _plan_moments(self, state: TrainingState, names: Sequence[str], step: int) -> Assignment:
        """Check what ``_save_moments`` saved. If ``state`` is empty, the moments start afresh."""
        return lambda: None
