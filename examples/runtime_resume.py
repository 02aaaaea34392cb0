"""Stop a small transformer halfway, restore it into new objects, and continue bit for bit.

The model learns to predict the next character of one sentence, with dropout, CAME and a cosine
schedule. The checkpoint carries the state of all three.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np

from basalt_npu.runtime import (
    BC,
    BSF,
    CAME,
    Checkpoint,
    CosineAnnealingLR,
    Embedding,
    LayerNorm,
    Linear,
    Module,
    Sequential,
    Tensor,
    TransformerBlock,
)

TEXT = "the quick brown fox jumps over the lazy dog. " * 2
ALPHABET, CODES = np.unique(list(TEXT), return_inverse=True)
WIDTH, TOKENS, BATCH, STEPS = 32, 16, 8, 60


class Positions(Module[BSF, BSF]):
    """Adds a learned vector to each position."""

    def __init__(self) -> None:
        self.table = Tensor.random((TOKENS, WIDTH), seed=7, scale=0.02, requires_grad=True)

    def forward(self, input: Tensor) -> Tensor:
        return input + self.table


class Run:
    def __init__(self) -> None:
        # Seeds make every Run of this process start alike.
        model = Sequential.start(BC).add(Embedding(len(ALPHABET), WIDTH, seed=0)).add(Positions())
        for seed in (10_000, 20_000):
            model = model.add(
                TransformerBlock(
                    WIDTH, 2 * WIDTH, heads=4, causal=True, dropout_probability=0.1, seed=seed
                )
            )
        self.model = model.add(LayerNorm(WIDTH)).add(Linear(WIDTH, len(ALPHABET), seed=0))
        self.optimizer = CAME(self.model.parameters(), 1e-3)
        self.scheduler = CosineAnnealingLR(self.optimizer, STEPS)

    def step(self, number: int) -> float:
        # The batch follows from the step's number, so the data needs no saved state.
        starts = np.random.default_rng(number).integers(len(CODES) - TOKENS, size=(BATCH, 1))
        windows = CODES[starts + np.arange(TOKENS + 1)]
        logits = self.model(Tensor.of(windows[:, :-1])).reshape(BATCH * TOKENS, -1)
        loss = logits.cross_entropy(Tensor.of(windows[:, 1:]))
        loss.backward()
        self.optimizer.clip_grad_norm(1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.scheduler.step()
        return loss.item()

    def bits(self) -> list[bytes]:
        return [values.tobytes() for values in self.model.state_dict().values()]


def main() -> None:
    straight = Run()
    losses = [straight.step(number) for number in range(STEPS)]
    print(f"without a stop: loss {losses[0]:.4f} to {losses[-1]:.4f}")

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "transformer.ckpt")
        stopped = Run()
        for number in range(STEPS // 2):
            loss = stopped.step(number)
        Checkpoint.save(
            path, stopped.model, stopped.optimizer, STEPS // 2, loss, scheduler=stopped.scheduler
        )

        resumed = Run()
        saved = Checkpoint.restore(
            path, resumed.model, resumed.optimizer, scheduler=resumed.scheduler
        )
    print(f"restored after step {saved.epoch}: loss {saved.loss:.4f}")
    later = [resumed.step(number) for number in range(saved.epoch, STEPS)]

    if later != losses[saved.epoch :] or resumed.bits() != straight.bits():
        sys.exit("the resumed run differs")
    print(f"all {len(later)} later losses and the final weights are the same, bit for bit")


if __name__ == "__main__":
    main()
