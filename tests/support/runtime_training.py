"""A tiny training run with every kind of state that a checkpoint holds."""

import numpy as np
import torch

from basalt_npu import runtime as rt

OPTIMIZERS = {
    "sgd": rt.SGD,
    "adamw": rt.AdamW,
    "came": rt.CAME,
    "came-bfloat16": lambda parameters, rate: rt.CAME(
        parameters, rate, momentum_dtype=torch.bfloat16, factoring="matrix"
    ),
}


class Run:
    """tests/runtime/data holds checkpoints of this model, so its layers cannot change.

    They were trained with the masks of ``seed_step=2``.
    """

    def __init__(self, kind, seed=0, rate=0.01, order=1, seed_step=None):
        self.model = (
            rt.Sequential.start()
            .add(rt.Conv2d(1, 2, 2, use_bias=False, seed=seed))
            .add(rt.BatchNorm2d(2))
            .add(rt.Flatten())
            .add(rt.Dropout(0.25, seed=seed + 2**63, seed_step=seed_step))
            .add(rt.Linear(4, 2, seed=seed))
        )
        self.optimizer = OPTIMIZERS[kind](self.model.parameters()[::order], rate)
        self.scheduler = rt.CosineAnnealingLR(self.optimizer, 5)

    def train(self, batches):
        """Two batches make a step."""
        for batch in batches:
            images = rt.Tensor.random((4, 1, 2, 3), seed=1000 * batch + 12345)
            self.model(images).cross_entropy(rt.Tensor.of([0, 1, 1, 0])).backward()
            if self.optimizer.step_accumulated(2):
                self.scheduler.step()
        return self

    def save(self, path):
        rt.Checkpoint.save(path, self.model, self.optimizer, 3, 0.5, scheduler=self.scheduler)
        return path.read_bytes()

    def restore(self, path):
        return rt.Checkpoint.restore(path, self.model, self.optimizer, scheduler=self.scheduler)

    def values(self):
        return np.concatenate(list(self.model.state_dict().values()))


def without_noise(kind, batches):
    """A stored run taken again with float32 momentum, whose result no rounding noise moves."""
    run = Run(kind, seed_step=2)
    if kind == "came-bfloat16":
        run.optimizer = rt.CAME(run.model.parameters(), 0.01, factoring="matrix")
        run.scheduler = rt.CosineAnnealingLR(run.optimizer, 5)
    return run.train(batches)
