"""Learning-rate schedules."""

import math
from abc import ABC, abstractmethod
from functools import partial

from basalt_sim.common import scalars

from ._optimizer_base import Optimizer
from ._training_state import Assignment, TrainingState


class LRScheduler(ABC):
    """Sets one optimizer's learning rate, a step at a time."""

    @abstractmethod
    def step(self) -> float:
        """Advance by one step, then set the new learning rate and return it."""

    @property
    @abstractmethod
    def current_learning_rate(self) -> float:
        """The optimizer's learning rate, whoever set it."""

    @property
    @abstractmethod
    def current_step(self) -> int:
        """The number of calls to ``step`` so far."""


class Schedule(LRScheduler):
    """A rate that follows from the step and from the optimizer's rate at construction."""

    def __init__(self, optimizer: Optimizer) -> None:
        scalars.instance("optimizer", optimizer, Optimizer)
        self._optimizer = optimizer
        self._base = optimizer.learning_rate
        self._step = 0

    @abstractmethod
    def _rate(self, step: int) -> float: ...

    def step(self) -> float:
        self._optimizer.learning_rate = self._rate(self._step + 1)
        self._step += 1
        return self.current_learning_rate

    @property
    def current_learning_rate(self) -> float:
        return self._optimizer.learning_rate

    @property
    def current_step(self) -> int:
        return self._step

    def _save_training_state(self, state: TrainingState) -> None:
        state.put_integer("scheduler/step", self._step)
        state.put_float("scheduler/base", self._base)

    def _plan_restore(self, state: TrainingState) -> list[Assignment]:
        return [
            partial(setattr, self, "_step", state.count("scheduler/step")),
            partial(setattr, self, "_base", state.rate("scheduler/base")),
        ]


class StepLR(Schedule):
    """``base * gamma ** (step // step_size)``, where base is the rate at construction."""

    def __init__(self, optimizer: Optimizer, step_size: int, gamma: float) -> None:
        super().__init__(optimizer)
        self._step_size = scalars.count("step_size", step_size)
        self._gamma = scalars.positive("gamma", gamma)

    def _rate(self, step: int) -> float:
        return self._base * self._gamma ** (step // self._step_size)


class CosineAnnealingLR(Schedule):
    """Half a cosine from the rate at construction to ``eta_min``, kept from ``t_max`` on."""

    def __init__(self, optimizer: Optimizer, t_max: int, eta_min: float = 0.0) -> None:
        super().__init__(optimizer)
        self._t_max = scalars.count("t_max", t_max)
        self._eta_min = scalars.non_negative("eta_min", eta_min)

    def _rate(self, step: int) -> float:
        phase = math.pi * (min(step, self._t_max) / self._t_max)
        return self._eta_min + 0.5 * (self._base - self._eta_min) * (1 + math.cos(phase))
