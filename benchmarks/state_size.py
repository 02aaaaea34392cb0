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
    """A row for AdamW and for each choice of CAME's, and a column for each model."""
    rows = {
        f"AdamW, {name} weights": (AdamW, dtype)
        for name, dtype in (("float32", torch.float32), ("bf16", torch.bfloat16))
    }
    for momentum, factoring in product(("float32", "bfloat16", "int8"), ("last_two", "auto")):
        make = partial(CAME, momentum_dtype=momentum, factoring=factoring)
        rows[f"CAME, {momentum} momentum, `{factoring}`"] = (make, torch.float32)
    lines = [f"| Optimizer | {' | '.join(MODELS)} |", "|---" * (1 + len(MODELS)) + "|"]
    for name, (make, dtype) in rows.items():
        sizes = (bytes_per_weight(make, model, dtype) for model in MODELS.values())
        lines.append(f"| {name} | " + " | ".join(f"{size:.2f}" for size in sizes) + " |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(table())
