"""CAME for the Hugging Face Trainer. This module does not import transformers."""

import ast
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from basalt_npu.optim._came import CAME
from basalt_npu.optim._options import OPTIONS

# The options that TrainingArguments must hold, and their names there.
_FROM_ARGUMENTS = {"lr": "learning_rate", "weight_decay": "weight_decay"}


def came_for_trainer(args: Any, **options: Any) -> tuple[type[CAME], Mapping[str, Any]]:
    """Give the ``optimizer_cls_and_kwargs`` with which a Trainer uses CAME in place of AdamW.

    The rate and the first two betas come from ``args``, and ``bias_correction`` is on, so that a
    rate that suits AdamW suits CAME. The Trainer applies ``args.weight_decay`` itself.
    ``args.adam_epsilon`` has no counterpart in CAME.

    If ``args`` has a DeepSpeed configuration, ``zero_force_ds_cpu_optimizer`` is switched off in
    it. Otherwise accelerate replaces an offloaded optimizer with DeepSpeed's Adam.

    Args:
        args: The Trainer's ``TrainingArguments``. Its ``optim_args`` may hold options of CAME, as
            in ``"momentum_dtype=int8,factoring=auto"``.
        options: Further options of :class:`CAME`. They override those from ``args``.

    Raises:
        ValueError: ``lr`` or ``weight_decay`` is given outside ``args``, ``optim_args`` cannot be
            read, or the DeepSpeed configuration names an optimizer of its own.
    """
    if not hasattr(args, "learning_rate"):
        raise TypeError(
            f"came_for_trainer: args must be a TrainingArguments, got {type(args).__name__}"
        )
    options = _read_optim_args(args.optim_args or "") | options
    for option, argument in _FROM_ARGUMENTS.items():
        if option in options:
            raise ValueError(
                f"came_for_trainer: {option} must come from TrainingArguments, got "
                f"{option}={options[option]!r} beside it. Write TrainingArguments({argument}=...)"
            )
    if args.deepspeed_plugin is not None:
        _keep_came_under_deepspeed(args.deepspeed_plugin.deepspeed_config)
    return CAME, _Keywords(args, options)


class _Keywords(Mapping[str, Any]):
    """CAME's keywords, read when the Trainer asks: a hyperparameter search changes ``args``."""

    def __init__(self, args: Any, options: dict[str, Any]) -> None:
        self._args, self._options = args, options

    def _current(self) -> dict[str, Any]:
        args = self._args
        betas = (args.adam_beta1, args.adam_beta2, OPTIONS["betas"].default[2])
        return {"lr": args.learning_rate, "betas": betas, "bias_correction": True} | self._options

    def __getitem__(self, key: str) -> Any:
        return self._current()[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._current())

    def __len__(self) -> int:
        return len(self._current())


def _read_optim_args(text: str) -> dict[str, Any]:
    options: dict[str, Any] = {}
    # A comma inside brackets belongs to a value, as in betas=(0.9,0.99,0.999).
    for entry in filter(str.strip, re.split(r",(?![^()\[\]]*[)\]])", text)):
        name, _, value = map(str.strip, entry.partition("="))
        if not (name.isidentifier() and value):
            raise ValueError(
                "came_for_trainer: optim_args must look like 'momentum_dtype=int8,factoring=auto', "
                f"got {text!r}"
            )
        options[name] = {"true": True, "false": False}.get(value, value)
        with suppress(ValueError, SyntaxError):  # A bare word is a string.
            options[name] = ast.literal_eval(value)
    return options


def _keep_came_under_deepspeed(config: dict[str, Any]) -> None:
    if "optimizer" in config:
        raise ValueError(
            "came_for_trainer: the DeepSpeed configuration must have no 'optimizer' section, which "
            f"the Trainer would use in place of CAME, got {config['optimizer']!r}. Delete it"
        )
    config["zero_force_ds_cpu_optimizer"] = False
