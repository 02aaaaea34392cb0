"""The runs behind tests/runtime/data/de9d9a3-*.ckpt, which that commit saved after three steps.

They cannot change, and use only what that commit offers.
"""

import numpy as np

from basalt_npu import runtime as rt


class Ported(rt.Module):
    """A module as Java has it, which lists its parameters. Its dropouts have no seed."""

    def __init__(self):
        self.norm = rt.BatchNorm2d(2)
        self.dropouts = [rt.Dropout(0.5), rt.Dropout(0.5)]

    def forward(self, input):
        return self.dropouts[1](self.dropouts[0](self.norm(input)))

    def parameters(self):
        return self.norm.parameters()


class PortedRun:
    """Its optimizer also trains a gain outside the module."""

    def __init__(self):
        self.model, self.gain = Ported(), rt.Tensor.of([1.0], requires_grad=True)
        self.optimizer = rt.AdamW([*self.model.parameters(), self.gain], 0.1)

    def train(self, steps):
        for step in steps:
            images = 5 + rt.Tensor.random((4, 2, 2, 2), seed=12345 + 1000 * step)
            (self.model(images) * self.gain).mse(images).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
        return self


class Int8Run:
    def __init__(self, **options):
        self.model = rt.Linear(64, 64, seed=1)
        self.optimizer = rt.CAME(self.model.parameters(), 0.01, **options)

    def train(self, steps):
        for step in steps:
            rows = rt.Tensor.of(np.sin(np.arange(256.0) * (step + 1)), (4, 64))
            self.model(rows).mse(rows).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
        return self


INT8_OPTIONS = {"bias_correction": True, "stochastic_rounding": True, "momentum_dtype": "int8"}
