"""CAME for the runtime's tensors."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal

import torch

from .. import optim
from ..optim.state import initial_state
from ._optimizer_base import Optimizer
from ._tensor import Tensor
from ._training_state import Assignment, TrainingState


class CAME(Optimizer):
    """``basalt_npu.CAME``, which describes the options, behind the runtime's interface.

    Whatever has two or more axes is factored as a matrix, and that includes the layers' biases.
    There is no stochastic rounding, since the tensors are float32.
    """

    _STATE_NAME = "came"

    def __init__(
        self,
        parameters: Iterable[Tensor],
        learning_rate: float,
        eps: Sequence[float] = (1e-30, 1e-16),
        clip_threshold: float = 1.0,
        betas: Sequence[float] = (0.9, 0.999, 0.9999),
        weight_decay: float = 0.0,
        *,
        momentum_dtype: torch.dtype = torch.float32,
        factoring: Literal["last_two", "matrix"] = "last_two",
        nonfinite: Literal["propagate", "skip", "raise"] = "propagate",
        maximize: bool = False,
        backend: Literal["auto", "cpu", "torch"] = "auto",
    ) -> None:
        super().__init__(parameters, learning_rate)
        self._inner = optim.CAME(
            self._values(),
            self._learning_rate,
            eps,
            clip_threshold,
            betas,
            weight_decay,
            momentum_dtype=momentum_dtype,
            factoring=factoring,
            nonfinite=nonfinite,
            maximize=maximize,
            backend=backend,
        )

    @property
    def nonfinite_count(self) -> int:
        """How often a parameter has been left out of a step for its non-finite gradient."""
        return self._inner.nonfinite_count

    def step(self) -> None:
        for value in self._values():
            if value.grad is None:
                value.grad = torch.zeros_like(value)
        self._inner.param_groups[0]["lr"] = self._learning_rate
        self._inner.step()

    def _save_moments(self, state: TrainingState, names: Sequence[str]) -> None:
        state.put_integer("nonfinite_count", self.nonfinite_count)
        for name, value in zip(names, self._values(), strict=True):
            for key, entry in (self._inner.state.get(value) or self._new_state(value)).items():
                if key == "step":
                    state.put_integer(f"{key}/{name}", entry)
                else:
                    state.put_tensor(f"{key}/{name}", entry)

    def _plan_moments(self, state: TrainingState, names: Sequence[str], step: int) -> Assignment:
        group = {**self._inner.state_dict()["param_groups"][0], "nonfinite_count": 0}
        entries: dict[int, dict[str, Any]] = {}
        if state:
            group["nonfinite_count"] = state.count("nonfinite_count")
            for index, (name, value) in enumerate(zip(names, self._values(), strict=True)):
                entries[index] = {
                    key: state.count(f"{key}/{name}")
                    if key == "step"
                    else state.tensor(f"{key}/{name}", blank.shape, non_negative=key != "exp_avg")
                    for key, blank in self._new_state(value).items()
                }
        # Into a second optimizer, so that this one stays as it is until the whole file has passed.
        restored = optim.CAME(self._values(), self._learning_rate)
        restored.param_groups[0]["backend"] = group["backend"]
        restored.load_state_dict({"state": entries, "param_groups": [group]})

        def assign() -> None:
            self._inner = restored

        return assign

    def _new_state(self, value: torch.Tensor) -> dict[str, Any]:
        return initial_state(value, self._inner.param_groups[0])
