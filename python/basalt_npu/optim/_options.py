"""The table of a parameter group's options, which are read at each step."""

import math
import operator
from collections.abc import Callable, Mapping, Set
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from basalt_npu._common.torch_private import has_values
from basalt_npu.optim import _keywords

Group = dict[str, Any]

_SMALLEST_NORMAL = 2.0**-126
_LARGEST = float(torch.finfo(torch.float32).max)
MOMENTUM_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "int8": torch.int8}
NONFINITE_MODES = ("propagate", "skip", "raise")  # From the laxest to the strictest.
# The longer that momentum remembers, the more rounding noise it gathers in a narrow format.
_MOST_NARROW_BETA1 = 0.995


class Settings(NamedTuple):
    """The options that a plan is made for. A change of one makes a new plan."""

    stochastic_rounding: bool = True
    momentum_dtype: torch.dtype = torch.float32
    factoring: str = "last_two"
    nonfinite: str = "skip"
    capturable: bool = False
    backend: str = "auto"

    @property
    def skips_nonfinite(self) -> bool:
        return self.nonfinite != "propagate"


class Numbers(NamedTuple):
    """The options that each step brings anew. ``lr`` is a tensor only if it lies on a device."""

    lr: float | Tensor
    weight_decay: float = 0.0
    clip_threshold: float = 1.0
    beta1: float = 0.9
    beta2: float = 0.999
    beta3: float = 0.9999
    grad_eps: float = 1e-30
    residual_eps: float = 1e-16
    bias_correction: bool = False
    maximize: bool = False

    @property
    def can_step_matrices(self) -> bool:
        """A matrix's step is divided by about the root of this sum, so it must not vanish."""
        return self.beta1**2 + self.residual_eps >= 1e-8


class Options(NamedTuple):
    """A group's options, checked and split by how long they last."""

    settings: Settings
    numbers: Numbers


def _number(name: str, value: Any) -> float:
    if type(value) is float:
        return value
    if isinstance(value, Tensor):
        value = _one_element(name, value).tolist()
    elif isinstance(value, (np.ndarray, np.generic)):
        value = value.item() if value.size == 1 else value.tolist()
    if isinstance(value, bool) or not hasattr(value, "__float__"):
        raise TypeError(f"CAME: {name} must be a number, got {value!r}")
    return float(value)


def _one_element(name: str, value: Tensor) -> Tensor:
    if value.numel() != 1:
        raise ValueError(f"CAME: Tensor {name} must be 1-element, got shape {tuple(value.shape)}")
    return value.detach().reshape(())


def _not_negative(name: str, value: Any) -> float:
    number = _number(name, value)
    if not 0 <= number < math.inf:
        raise ValueError(f"CAME: {name} must be finite and at least 0, got {number}")
    return number


def _learning_rate(name: str, value: Any) -> float | Tensor:
    if value is None:
        raise TypeError(
            "CAME: lr is required, got None. Pass CAME(params, lr=...). The Hugging Face Trainer "
            "does not pass its learning_rate on to a class of yours: write "
            "optimizer_cls_and_kwargs=basalt_npu.came_for_trainer(args)"
        )
    if isinstance(value, Tensor) and not (value.is_cpu and has_values(value)):
        return _one_element(name, value)  # Reading it would wait for the device.
    return _not_negative(name, value)


def _positive(name: str, value: Any) -> float:
    number = _number(name, value)
    if not number > 0:
        raise ValueError(f"CAME: {name} must be positive, got {number}")
    return number


def _numbers(name: str, values: Any, count: int, advice: str) -> tuple[float, ...]:
    try:
        is_ordered = type(values) is tuple or not isinstance(values, (str, bytes, Set, Mapping))
        length = len(values) if is_ordered else None
    except TypeError:
        length = None
    if length is None:
        raise TypeError(
            f"CAME: {name} must be a sequence of {count} numbers, got {values!r}. {advice}"
        )
    if length != count:
        raise ValueError(f"CAME: {name} must have {count} entries, got {values!r}. {advice}")
    return tuple([_number(f"{name}[{index}]", value) for index, value in enumerate(values)])


def _betas(name: str, values: Any) -> tuple[float, ...]:
    advice = "To Adam's two, add the decay of the instability, as in betas=(0.9, 0.999, 0.9999)"
    betas = _numbers(name, values, 3, advice)
    for index, beta in enumerate(betas):
        if not 0 <= beta < 1 - 2.0**-25:
            raise ValueError(
                f"CAME: betas[{index}] must be at least 0 and, in float32, below 1; got {beta}"
            )
    return betas


def _eps(name: str, values: Any) -> tuple[float, ...]:
    advice = "Adam's eps does not carry over: leave it out, or write eps=(1e-30, 1e-16)"
    return _numbers(name, values, 2, advice)


def _one_of(allowed: tuple[Any, ...], name: str, value: Any) -> Any:
    if value not in allowed:
        raise ValueError(f"CAME: {name} must be one of {allowed}, got {value!r}")
    return allowed[allowed.index(value)]


def _momentum_dtype(name: str, value: Any) -> torch.dtype:
    key = (value if isinstance(value, str) else repr(value)).removeprefix("torch.")
    if key not in MOMENTUM_DTYPES:
        raise ValueError(
            f"CAME: {name} must be torch.float32, torch.bfloat16 or torch.int8, or the name of "
            f"one of them, got {value!r}"
        )
    return MOMENTUM_DTYPES[key]


def _text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError(f"CAME: {name} must be a name, got {value!r}")
    return str.__str__(value)  # An enum's own str() would give the member's name.


class Option(NamedTuple):
    """An option's default, and the check that gives its plain value.

    ``torch.distributed.checkpoint`` asks a checkpoint for every key that the live group has. So an
    option that older checkpoints lack must not be stored in a group while it has its default.
    """

    default: Any
    check: Callable[[str, Any], Any]
    stored_at_default: bool = True


_flag = partial(_one_of, (False, True))
OPTIONS = {
    "lr": Option(None, _learning_rate),
    "eps": Option((1e-30, 1e-16), _eps),
    "clip_threshold": Option(1.0, _positive),
    "betas": Option((0.9, 0.999, 0.9999), _betas),
    "weight_decay": Option(0.0, _not_negative),
    "bias_correction": Option(False, _flag, stored_at_default=False),
    "stochastic_rounding": Option(True, _flag),
    "momentum_dtype": Option(torch.float32, _momentum_dtype),
    "factoring": Option("last_two", partial(_one_of, ("last_two", "matrix", "auto"))),
    "nonfinite": Option("skip", partial(_one_of, NONFINITE_MODES)),
    "maximize": Option(False, _flag),
    "capturable": Option(False, _flag, stored_at_default=False),
    "backend": Option("auto", _text),
}


def _plain_value(group: Mapping[str, Any], name: str) -> Any:
    option = OPTIONS[name]
    try:
        return option.check(name, group.get(name, option.default))
    except ValueError:
        if name in ("lr", "weight_decay") and _is_rounding_error(group, name):
            return 0.0
        raise


def plain_values(group: Mapping[str, Any]) -> dict[str, Any]:
    """Each option's plain value. Raise ValueError or TypeError for any that cannot train."""
    values = {name: _plain_value(group, name) for name in OPTIONS}
    betas = values["betas"]
    for index, (eps, beta) in enumerate(zip(values["eps"], betas[1:], strict=True)):
        # A zero gradient leaves (1 - beta) * eps in a factor, and the step divides by its root.
        least = _SMALLEST_NORMAL / (1 - beta)
        if not least <= eps <= _LARGEST:
            raise ValueError(
                f"CAME: eps[{index}] must be finite and at least {least:.2g} "
                f"beside betas[{index + 1}] = {beta}, got {eps}"
            )
    if values["momentum_dtype"] != torch.float32 and betas[0] > _MOST_NARROW_BETA1:
        raise ValueError(
            f"CAME: betas[0] must be at most {_MOST_NARROW_BETA1} for a momentum_dtype of "
            f"{values['momentum_dtype']} to decay faithfully, got {betas[0]}"
        )
    return values


def read_options(group: Mapping[str, Any]) -> Options:
    """Check a group, other optimizers' keywords included, and return its options."""
    values = plain_values(_keywords.translated(group))
    values |= zip(("beta1", "beta2", "beta3"), values["betas"], strict=True)
    values |= zip(("grad_eps", "residual_eps"), values["eps"], strict=True)
    return Options(
        Settings._make(values[name] for name in Settings._fields),
        Numbers._make(values[name] for name in Numbers._fields),
    )


def read_settings(group: Mapping[str, Any]) -> Settings:
    """Like :func:`read_options`, for a group whose rate does not matter and may be missing."""
    return read_options({**group, "lr": 0.0}).settings


class OptionsReader:
    """Reads one group's options at every step, and checks them only when the group has changed."""

    def __init__(self) -> None:
        self._keys_and_values: list[Any] = []
        self._options: Options | None = None

    def read(self, group: Mapping[str, Any]) -> Options:
        others = {**group, "lr": None, "params": None}
        now, before = [*others, *others.values()], self._keys_and_values
        if self._options and len(now) == len(before) and all(map(operator.is_, now, before)):
            settings, numbers = self._options
            lr = group.get("lr")  # A schedule changes only this.
            if type(lr) is not float or not 0 <= lr < math.inf:
                lr = _plain_value(group, "lr")
            return Options(settings, Numbers(lr, *numbers[1:]))
        options = read_options(group)
        can_change_in_place = not all(
            _is_immutable(others.get(name)) for name in (*OPTIONS, "eps1", "eps2")
        )
        self._keys_and_values, self._options = now, None if can_change_in_place else options
        return options


def _is_immutable(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_immutable, value))
    return value is None or type(value) in (bool, int, float, str, torch.dtype)


def _is_rounding_error(group: Mapping[str, Any], name: str) -> bool:
    """Whether a value is a schedule's 0, such as the -3e-21 at which ``LinearLR`` can end."""
    start = _number(name, group.get(f"initial_{name}", 0.0))
    return -max(1e-15, 2.0**-22 * start) <= _number(name, group[name]) < 0


def drop_unstored_defaults(group: dict[str, Any]) -> None:
    """Take out the options that are not stored at their default. The group must be valid."""
    for name, option in OPTIONS.items():
        if not option.stored_at_default and group.get(name) == option.default:
            del group[name]
