"""Trains copies of one model side by side, with the same batches, learning rate and schedule."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn
from torch.optim import AdamW, Optimizer
from tqdm import tqdm

from basalt_npu import CAME
from basalt_npu._demo.model import CONTEXT, ByteTransformer

BATCH = 16
HELD_OUT_WINDOWS = 512
# AdamW's best rate on the default text: see docs/optimizer/learning-rate.md.
LEARNING_RATE = 4e-3
WEIGHT_DECAY = 0.01
OPTIMIZERS: dict[str, Callable[..., Optimizer]] = {
    "CAME": partial(CAME, bias_correction=True),
    "CAME int8": partial(CAME, bias_correction=True, momentum_dtype="int8"),
    "AdamW": partial(AdamW, fused=True),
}


@dataclass
class Run:
    """One optimizer's training of a model that maps a batch to its loss."""

    name: str
    model: nn.Module
    optimizer: Optimizer
    steps: int
    losses: list[float] = field(default_factory=list)
    optimizer_seconds: float = 0.0
    held_out_loss: float = math.nan

    def step(self, batch: Tensor) -> None:
        """Take the next step of the schedule, and record its loss and the optimizer's time."""
        share = warm_up_then_decay(len(self.losses), self.steps)
        self.optimizer.param_groups[0]["lr"] = self.optimizer.defaults["lr"] * share
        self.optimizer.zero_grad()
        loss = self.model(batch)
        loss.backward()
        start = time.perf_counter()
        self.optimizer.step()
        self.optimizer_seconds += time.perf_counter() - start
        self.losses.append(loss.item())

    @torch.no_grad()
    def evaluate(self, held_out: Tensor) -> None:
        """Record the loss on examples that the model was not trained on."""
        self.held_out_loss = self.model.eval()(held_out).item()

    @property
    def bytes_per_weight(self) -> float:
        """The size of the state for each weight that is trained."""
        return state_bytes(self.optimizer) / sum(param.numel() for param in self.optimizer.state)


def state_bytes(optimizer: Optimizer) -> int:
    """The size of the tensors in an optimizer's state."""
    values = (value for state in optimizer.state.values() for value in state.values())
    return sum(value.nbytes for value in values if isinstance(value, Tensor))


def compare(text: bytes, steps: int, seed: int) -> list[Run]:
    """Train and evaluate one model for each of ``OPTIMIZERS``, showing the progress."""
    training, held_out = split(byte_tokens(text))
    runs = []
    for name, make in OPTIMIZERS.items():
        torch.manual_seed(seed)
        model = ByteTransformer()
        optimizer = make(model.parameters(), LEARNING_RATE, weight_decay=WEIGHT_DECAY)
        runs.append(Run(name, model, optimizer, steps))
    with tqdm(batches(training, BATCH, steps, seed), total=steps, unit="step") as progress:
        for batch in progress:
            for run in runs:
                run.step(batch)
            progress.set_postfix({run.name: f"{run.losses[-1]:.2f}" for run in runs}, refresh=False)
    for run in runs:
        run.evaluate(held_out)
    return runs


def byte_tokens(text: bytes) -> Tensor:
    """One token for each byte."""
    return torch.frombuffer(bytearray(text), dtype=torch.uint8)


def split(tokens: Tensor, most_held_out: int = HELD_OUT_WINDOWS) -> tuple[Tensor, Tensor]:
    """Every window of the first nine tenths, and evenly spread windows of the last tenth."""
    boundary = len(tokens) * 9 // 10
    training = tokens[:boundary].unfold(0, CONTEXT + 1, 1)
    held_out = tokens[boundary:].unfold(0, CONTEXT + 1, CONTEXT)
    return training, held_out[:: math.ceil(len(held_out) / most_held_out)]


def batches(examples: Tensor, size: int, steps: int, seed: int) -> Iterator[Tensor]:
    """Random batches, from a generator of their own so that every optimizer gets the same."""
    generator = torch.Generator().manual_seed(seed)
    for _ in range(steps):
        yield examples[torch.randint(len(examples), (size,), generator=generator)]


def warm_up_then_decay(step: int, steps: int) -> float:
    """The share of the peak rate: it rises for a tenth of the run, and falls for the last half."""
    return min((step + 1) / (0.1 * steps + 1), (steps - step) / (0.5 * steps), 1)
