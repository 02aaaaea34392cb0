"""The objects whose pickles, as release 0.1.0 made them, are in tests/runtime/data.

``build`` must therefore keep making the same ones, and spells out that release's defaults.
"""

import numpy as np

from basalt_npu import runtime as rt
from support.runtime_training import Run

KINDS = ("sgd", "adamw", "came", "came-bfloat16")


def build():
    builder = (
        rt.ComputationGraph.builder()
        .add_inputs("x")
        .add_layer("branch", rt.Linear(2, 2, seed=0), "x")
        .add_add_vertex("sum", "x", "branch")
        .set_outputs("sum")
    )
    images = (
        rt.Sequential.start()
        .add(rt.DepthwiseSeparableConv2d(2, 4, 2, seed=0))
        .add(rt.GroupNorm(2, 4))
        .add(rt.Activation(rt.Activation.Kind.LEAKY_RELU, 0.25))
        .add(rt.MaxPool2d(2))
    )
    tokens = (
        rt.Sequential.start()
        .add(rt.Embedding(3, 4, seed=0))
        .add(rt.SelfAttention(4, causal=True, seed=0))
        .add(rt.TransformerBlock(4, 2, heads=2, dropout_probability=0.25, seed=5, seed_step=2))
    )
    return {
        "runs": {kind: Run(kind, seed_step=2).train(range(4)) for kind in KINDS},
        "builder": builder,
        "graph": builder.build(),
        "images": images,
        "tokens": tokens,
        "loss": rt.SmoothL1Loss(0.5),
        "checkpoint": rt.Checkpoint(3, 0.5, 0.25, 7, {"w": np.float32([1, -2])}),
        "context": rt.Basalt(),
        "stats": rt.Basalt().stats(),
        "event": rt.OperatorExecutionEvent("relu", 1, 4, 9),
    }
