"""Bytes of optimizer state for each weight, counted after a step on meta tensors."""

import math
import warnings
from collections import Counter
from collections.abc import Callable
from functools import partial
from itertools import product

import torch
from torch.optim import AdamW, Optimizer

import shapes
from basalt_npu import CAME
from basalt_npu._demo.training import state_bytes

MODELS = {"GPT-2 small": shapes.gpt2_small(), "ResNet-18": shapes.resnet18(), "LoRA": shapes.lora()}
WEIGHTS = {"float32": torch.float32, "bf16": torch.bfloat16}


def bytes_per_weight(
    make: Callable[..., Optimizer], model: shapes.Shapes, dtype: torch.dtype
) -> float:
    """The size of the state that one step leaves, over the number of weights."""
    # Meta tensors step slowly, so each shape is stepped once.
    total = 0
    for shape, count in Counter(model).items():
        param = torch.empty(shape, dtype=dtype, device="meta", requires_grad=True)
        param.grad = torch.empty_like(param)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "CAME: the state will take")
            optimizer = make([param], lr=1e-3)
        optimizer.step()
        total += count * state_bytes(optimizer)
    return total / sum(map(math.prod, model))


def table() -> str:
    """A row for AdamW and for each choice of CAME's, and a column for each model and dtype."""
    optimizers: dict[str, Callable[..., Optimizer]] = {"AdamW | ": AdamW}
    for momentum, factoring in product(
        ("float32", "bfloat16", "int8"), ("last_two", "matrix", "auto")
    ):
        make = partial(CAME, momentum_dtype=momentum, factoring=factoring)
        optimizers[f"CAME, {momentum} | `{factoring}`"] = make
    columns = list(product(MODELS, WEIGHTS))
    heads = " | ".join(f"{model}, {dtype}" for model, dtype in columns)
    lines = [f"| Optimizer, momentum | Factoring | {heads} |", "|---" * (2 + len(columns)) + "|"]
    for name, make in optimizers.items():
        sizes = (bytes_per_weight(make, MODELS[model], WEIGHTS[dtype]) for model, dtype in columns)
        lines.append(f"| {name} | " + " | ".join(f"{size:.2f}" for size in sizes) + " |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(table())
