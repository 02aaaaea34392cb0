"""SGD and AdamW."""

from collections.abc import Iterable, Sequence

from basalt_sim.common import scalars

from . import _updates
from ._optimizer_base import Optimizer
from ._tensor import Tensor
from ._training_state import Assignment, TrainingState


class SGD(Optimizer):
    """``p -= learning_rate * (gradient + weight_decay * p)``, with no momentum."""

    def __init__(
        self, parameters: Iterable[Tensor], learning_rate: float, weight_decay: float = 0.0
    ) -> None:
        super().__init__(parameters, learning_rate)
        self._weight_decay = scalars.non_negative("weight_decay", weight_decay)

    def step(self) -> None:
        _updates.sgd(self._values(), self.learning_rate, self._weight_decay)


class AdamW(Optimizer):
    """Adam with bias correction and decoupled weight decay. Each optimizer has its own moments."""

    _STATE_NAME = "adamw"
    # The step count at which the moments began. The bias correction counts from there. It is set
    # here because early pickles lack it.
    _first_step = 0

    def __init__(
        self,
        parameters: Iterable[Tensor],
        learning_rate: float,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        weight_decay: float = 0.01,
    ) -> None:
        super().__init__(parameters, learning_rate)
        self._options = _updates.AdamOptions(beta1, beta2, epsilon, weight_decay).checked()
        self._moments: list[_updates.Moments] = []
        self._step_count = 0

    @property
    def step_count(self) -> int:
        """The steps so far. Setting it changes the bias correction, and leaves the moments."""
        return self._step_count

    @step_count.setter
    def step_count(self, value: int) -> None:
        step_count = scalars.integer("step_count", value, 0)
        if step_count != self._step_count:
            self._step_count, self._first_step = step_count, 0

    def step(self) -> None:
        values = self._values()
        if not self._moments:
            self._moments = [_updates.Moments.zeros_like(value) for value in values]
        step = self._step_count - self._first_step + 1
        _updates.adamw(values, self._moments, self.learning_rate, self._options, step)
        self._step_count += 1

    def _save_moments(self, state: TrainingState, names: Sequence[str]) -> None:
        # A file with a step and no moments would otherwise look like one from Java.
        if self._first_step or (self._step_count and not self._moments):
            state.put_integer("first_step", self._first_step)
        for name, moments in zip(names, self._moments, strict=False):  # none before the first step
            moments.save(state, name)

    def _plan_moments(self, state: TrainingState, names: Sequence[str], step: int) -> Assignment:
        moments = []
        if state.section("exp_avg") or state.section("exp_avg_sq"):
            moments = [
                _updates.Moments.read(state, name, value)
                for name, value in zip(names, self._values(), strict=True)
            ]
        # Zero moments with the bias correction of a late step would take steps many times too long.
        first_step = 0 if moments else step
        if "first_step" in state and (first_step := state.count("first_step")) > step:
            raise state.corrupt("first_step", f"at most the step ({step}), got {first_step}")

        def assign() -> None:
            self._moments, self._step_count, self._first_step = moments, step, first_step

        return assign
