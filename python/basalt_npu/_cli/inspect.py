"""``basalt-npu inspect``: what a model file or a checkpoint holds."""

import argparse
import itertools
import os
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import numpy.typing as npt

from basalt_npu._common.magic import CHECKPOINT_MAGIC, MODEL_MAGIC
from basalt_npu.core import OpaqueModel, Trees, load_model

_PRINTED_VALUES = 8  # Of an array or a list of labels. A larger one is summarised.


def register(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    """Add this command to the program's parser."""
    parser = commands.add_parser("inspect", help="print what a model file or a checkpoint holds")
    parser.add_argument("file", metavar="FILE", help="a .bsl model or a runtime checkpoint")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    """Load the whole file, with every check, and describe it."""
    with open(options.file, "rb") as file:
        magic = file.read(len(MODEL_MAGIC))
    if magic == MODEL_MAGIC:
        model = load_model(options.file)
        title, lines = f"{model.kind.name} model", _model(model)
    elif magic == CHECKPOINT_MAGIC:
        title, lines = "checkpoint", _checkpoint(options.file)
    else:
        raise ValueError(
            f"{options.file} must start with {MODEL_MAGIC!r} (a .bsl model) or "
            f"{CHECKPOINT_MAGIC!r} (a checkpoint of basalt_npu.runtime), got {magic!r}"
        )
    heading = f"{options.file}: {title}, {os.path.getsize(options.file):,} bytes"
    print("\n".join(_section(heading, lines)))
    return 0


def _checkpoint(path: str) -> Iterator[str]:
    from basalt_npu.runtime import Checkpoint  # Here, to spare the other commands its import.

    checkpoint = Checkpoint.load(path)
    for name in ("epoch", "loss", "learning_rate", "optimizer_step"):
        value = getattr(checkpoint, name)
        yield f"{name}: {np.float32(value) if isinstance(value, float) else value!s}"
    entries = checkpoint.state_dict
    lines = (f"{_printable(name)}: {_array(values)}" for name, values in entries.items())
    yield from _section(f"weights: {sum(values.size for values in entries.values()):,}", lines)
    sizes = checkpoint.training_state_sizes
    lines = (f"{_printable(name)}: shape ({size},)" for name, size in sizes.items())
    yield from _section(f"training state: {len(sizes) or 'no'} entries", lines)


def _model(model: Any) -> Iterator[str]:
    """A model's or a layer's public attributes, so that a new kind needs nothing here."""
    if type(model) is OpaqueModel:
        yield f"not decoded: {model.reason}"
        return
    for name, value in vars(model).items():
        if name.startswith("_") or value is None:
            continue
        if name == "layers":
            for index, layer in enumerate(value):
                yield from _section(f"layer {index}: {type(layer).__name__}", _model(layer))
        elif name == "head":
            yield from _section(f"head: {type(value).__name__}", _model(value))
        elif name in ("steps", "final"):
            role, steps = ("step", value) if name == "steps" else (name, [value])
            for step in steps:
                yield from _section(f"{role} {step.name!r}: {step.kind.name}", _model(step.model))
        else:
            yield f"{name}: {_value(value)}"


def _value(value: object) -> str:
    if isinstance(value, np.ndarray):
        return _array(value)
    if isinstance(value, Trees):
        return f"{len(value):,} with {value.feature.size:,} nodes"
    if type(value) is tuple:
        more = [f"and {len(value) - _PRINTED_VALUES:,} more"] * (len(value) > _PRINTED_VALUES)
        return f"({', '.join([*map(_value, value[:_PRINTED_VALUES]), *more])})"
    return repr(value)


def _array(values: npt.NDArray[Any]) -> str:
    if values.ndim == 1 and values.size <= _PRINTED_VALUES:
        return f"[{', '.join(f'{value:.7g}' for value in values)}]"
    return f"shape {values.shape}, from {values.min():.7g} to {values.max():.7g}"


def _printable(name: str) -> str:
    return name if name.isprintable() else repr(name)


def _section(heading: str, lines: Iterable[str]) -> Iterator[str]:
    return itertools.chain([heading], (f"  {line}" for line in lines))
