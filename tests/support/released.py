"""The model and the training behind the files in tests/optim/released.

Commit 0f496c2 wrote them after ``fit(model, optimizer, range(3))``: a pickle of the model and its
optimizer, and two ``torch.distributed.checkpoint`` folders from two ranks under ``fully_shard``.
``next.pt`` holds that commit's weights after ``fit(model, optimizer, range(3, 5))``.
"""

from pathlib import Path

import torch
from torch import nn

from basalt_npu import CAME

FOLDER = Path(__file__).parents[1] / "optim" / "released"


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 10), nn.Linear(10, 3))


def make_optimizer(model, lr=1e-3):
    second = {"params": model[1].parameters(), "weight_decay": 0.1, "stochastic_rounding": True}
    return CAME([{"params": model[0].parameters()}, second], lr)


def fit(model, optimizer, steps, place=lambda param, grad: grad):
    for step in steps:
        for index, param in enumerate(model.parameters()):
            # Small whole numbers, which every machine and every release of torch gives alike.
            grad = (torch.arange(param.numel()) * (2 * step + 3) + index) % 7 - 3.0
            param.grad = place(param, grad.view(param.shape))
        optimizer.step()
        optimizer.zero_grad()


# Commit de9d9a3 wrote the files in this folder in the same way, with the two functions below.
# sharded_state.pt holds the whole state that the two ranks had when they saved.
INT8_FOLDER = FOLDER.with_name("released_int8")


def make_wide_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(260, 16), nn.Linear(16, 3))


def make_int8_optimizer(model, lr=1e-3):
    return CAME(model.parameters(), lr, bias_correction=True, momentum_dtype="int8")
