"""Each example of the Java reference for ``basalt.torch``, in its Python form."""

import numpy as np
import pytest

from basalt_npu import runtime as rt

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def basalt():
    with rt.Basalt.create() as context:
        yield context


def test_bce_with_logits_loss(basalt):
    logits = basalt.randn(4, 1)
    loss = rt.BCEWithLogitsLoss().loss(logits, basalt.zeros(4, 1))
    loss.backward()
    assert loss.item() == pytest.approx(np.logaddexp(0, logits.data()).mean())


def test_checkpoint(basalt, tmp_path):
    model = rt.Linear(16, 4, context=basalt.context)
    optimizer = rt.AdamW(model.parameters(), 1e-3)
    rt.Checkpoint.save(tmp_path / "ckpt.bin", model, optimizer, 3, 0.42)
    assert rt.Checkpoint.restore(tmp_path / "ckpt.bin", model, optimizer).epoch == 3


def test_computation_graph(basalt):
    builder = rt.ComputationGraph.builder().add_inputs("x")
    builder.add_layer("conv", rt.Conv2d(3, 8, 3, padding=1), "x")
    builder.add_layer("block", rt.Conv2d(8, 8, 3, padding=1), "conv")
    with builder.add_add_vertex("res", "conv", "block").set_outputs("res").build() as graph:
        assert graph.forward(basalt.randn(2, 3, 16, 16)).shape == (2, 8, 16, 16)


def test_builder():
    builder = rt.ComputationGraph.builder().add_inputs("x", "skip")
    builder.add_add_vertex("res", "x", "skip").add_sub_vertex("diff", "x", "skip")
    graph = builder.set_outputs("res", "diff").build()
    outputs = graph.forward_many(rt.Tensor.scalar(5), rt.Tensor.scalar(2))
    assert [output.item() for output in outputs] == [7, 3]


def test_conv2d(basalt):
    with rt.Conv2d(3, 16, (3, 3), stride=(1, 1), padding=(1, 1), seed=42) as conv:
        assert conv.forward(basalt.randn(4, 3, 32, 32)).shape == (4, 16, 32, 32)


def test_cosine_annealing_lr(basalt):
    optimizer = rt.AdamW(rt.Linear(16, 4).parameters(), 1e-3)
    scheduler = rt.CosineAnnealingLR(optimizer, 100, 1e-5)
    for _ in range(100):
        optimizer.step()
        rate = scheduler.step()
    assert (rate, optimizer.step_count) == (1e-5, 100)


def test_depthwise_separable_conv2d(basalt):
    with rt.DepthwiseSeparableConv2d(32, 64, 3, stride=2, padding=1, seed=42) as block:
        assert block.forward(basalt.randn(1, 32, 56, 56)).shape == (1, 64, 28, 28)


def test_multihead_attention(basalt):
    with rt.MultiheadAttention(64, 8, causal=True, dropout_probability=0.1, seed=7) as attention:
        assert attention.train().forward(basalt.randn(2, 16, 64)).shape == (2, 16, 64)
        assert not attention.eval().is_training


def test_sequential(basalt):
    relu = basalt.activation(rt.Activation.Kind.RELU)
    model = rt.Sequential.start(rt.BC).add(basalt.linear(8, 16)).add(relu).add(basalt.linear(16, 4))
    features, targets = basalt.randn(32, 8), basalt.zeros(32, 4)
    optimizer, losses = rt.AdamW(model.parameters(), 0.01), []
    for _ in range(5):
        losses.append(basalt.mse().loss(model.forward(features), targets))
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
        basalt.clear_graph()
    assert losses[-1].item() < losses[0].item()


def test_tensor(basalt):
    weight = basalt.parameter(3, 1)
    loss = basalt.randn(4, 3).mat_mul(weight).mse(basalt.zeros(4, 1))
    loss.backward()
    assert (weight.grad().tolist(), basalt.graph().size) == ([0, 0, 0], 2)
    weight.sgd(0.1, 0.0)
    weight.zero_grad()
    basalt.clear_graph()
    assert (weight.norm(), basalt.graph().size) == (0, 0)
