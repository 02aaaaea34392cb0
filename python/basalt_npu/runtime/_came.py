"""CAME for the runtime's tensors."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

import torch

from .. import optim
from ..optim._state import initial_state
from ._optimizer_base import Optimizer
from ._tensor import Tensor
from ._training_state import Assignment, TrainingState

# The options that a checkpoint carries. It stores each as its value's index here, so only append.
_CARRIED: dict[str, tuple[object, ...]] = {
    "bias_correction": (False, True),
    "stochastic_rounding": (False, True),
    "momentum_dtype": (torch.float32, torch.bfloat16, torch.int8),
    "factoring": ("last_two", "matrix", "auto"),
}


class CAME(Optimizer):
    """``basalt_npu.CAME``, which describes the options, behind the runtime's interface.

    Whatever has two or more axes is factored as a matrix, and that includes the layers' biases.
    The weights are float32, so ``stochastic_rounding`` changes nothing.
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
        bias_correction: bool = False,
        stochastic_rounding: bool = True,
        momentum_dtype: torch.dtype | str = torch.float32,
        factoring: Literal["last_two", "matrix", "auto"] = "last_two",
        nonfinite: Literal["propagate", "skip", "raise"] = "skip",
        maximize: bool = False,
        backend: str = "auto",
    ) -> None:
        super().__init__(parameters, learning_rate)
        self._inner = optim.CAME(
            self._values(),
            self._learning_rate,
            eps,
            clip_threshold,
            betas,
            weight_decay,
            bias_correction=bias_correction,
            stochastic_rounding=stochastic_rounding,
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
        self._inner.param_groups[0]["lr"] = self.learning_rate
        self._inner.step()

    def _save_moments(self, state: TrainingState, names: Sequence[str]) -> None:
        saved, group = self._inner.state_dict()["state"], self._inner.param_groups[0]
        state.put_integer("nonfinite_count", self.nonfinite_count)
        for option, choices in _CARRIED.items():
            state.put_integer(f"options/{option}", choices.index(group.get(option, False)))
        for index, (name, value) in enumerate(zip(names, group["params"], strict=True)):
            for key, entry in (saved.get(index) or initial_state(value, group)).items():
                if key == "step":
                    state.put_integer(f"{key}/{name}", entry)
                else:
                    state.put_tensor(f"{key}/{name}", entry)

    def _plan_moments(self, state: TrainingState, names: Sequence[str], step: int) -> Assignment:
        live, values = self._inner.param_groups[0], self._values()
        group = {**live, **_read_options(state.section("options"))}
        group["nonfinite_count"] = state.count("nonfinite_count") if state else 0
        momentum_dtype = group["momentum_dtype"]
        if momentum_dtype == torch.int8 and not state.section("options"):
            # A checkpoint of 0.1.0 without options has no int8. The next step converts it.
            group["momentum_dtype"] = torch.float32

        entries = {
            index: _read_state(state, name, initial_state(value, group))
            for index, (name, value) in enumerate(zip(names, values, strict=True) if state else ())
        }
        group["params"] = list(range(len(values)))

        # Into a second optimizer, so that this one stays as it is until the whole file has passed.
        # Loading keeps its back end and safeguards, and "auto" never warns of the state's size.
        restored = optim.CAME(
            values,
            0.0,
            bias_correction=group.get("bias_correction", False),
            factoring="auto",
            stochastic_rounding=live["stochastic_rounding"],
            nonfinite=live["nonfinite"],
            backend=live["backend"],
        )
        # The version says whether the state has bias correction, so it must agree with the option.
        group["state_version"] = restored.param_groups[0]["state_version"]
        restored.load_state_dict({"state": entries, "param_groups": [group]})
        restored.param_groups[0]["momentum_dtype"] = momentum_dtype

        def assign() -> None:
            self._inner = restored

        return assign


def _read_options(state: TrainingState) -> dict[str, Any]:
    """A checkpoint of 0.1.0 can have none, or also a ``rounding_seed``, which nothing needs."""
    if not state:
        return {}
    options: dict[str, Any] = {}
    for option, choices in _CARRIED.items():
        if (index := state.integer(option)) >= len(choices):
            raise state.corrupt(option, f"below {len(choices)}, got {index}")
        options[option] = choices[index]
    return options


def _read_state(state: TrainingState, name: str, initial: Mapping[str, Any]) -> dict[str, Any]:
    """One parameter's state, with the keys, shapes and dtypes of ``initial``."""
    result: dict[str, Any] = {"step": state.count(f"step/{name}")}
    for key, zeros in initial.items():
        if key == "step":
            continue
        values = state.tensor(f"{key}/{name}", zeros.shape, non_negative=key != "exp_avg")
        if zeros.dtype == torch.int8 and not torch.equal(values, values.round().clamp(-127, 127)):
            raise state.corrupt(f"{key}/{name}", "whole numbers from -127 to 127")
        result[key] = values.to(zeros.dtype)
    return result
