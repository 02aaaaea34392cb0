"""What a subclass of a built-in class overrides or adds takes effect."""

from pathlib import Path

import numpy as np
import pytest

from basalt_npu import runtime as rt
from basalt_npu.runtime import Checkpoint, ComputationGraph, Linear, Sequential, Tensor
from support import runtime_reference as ref

DATA = Path(__file__).parent / "data"


class Doubled(ComputationGraph):
    def forward(self, input):
        output = super().forward(input)
        return {"square": output["square"] * 2} if isinstance(output, dict) else output * 2


def square(builder):
    return builder.add_inputs("x").add_mul_vertex("square", "x", "x").set_outputs("square")


def test_a_graphs_own_forward_runs_however_it_is_called():
    x = Tensor.of([3])
    for graph in (Doubled(square(ComputationGraph.builder())), square(Doubled.builder()).build()):
        by_name = [call({"x": x})["square"] for call in (graph, graph.apply)]
        outputs = [graph(x), graph.apply(x), Sequential(graph)(x), *by_name]
        assert [output.item() for output in outputs] == [18] * 5


class Residual(Sequential):
    def __init__(self, *modules):
        super().__init__(*modules)
        self.gain = Tensor.of([3], requires_grad=True)
        self.dropout = rt.Dropout(0.5)

    def forward(self, input):
        return input + self.gain * super().forward(input)


def test_a_chain_keeps_its_class_and_attributes_as_it_grows():
    model = Residual.start().add(rt.Activation("relu")).eval()
    assert model(Tensor.of([2, -2])).data().tolist() == [8, -2]
    assert (model.parameters(), model.dropout.is_training) == ([model.gain], False)


def test_a_shortcut_into_a_chain_gets_no_second_name():
    model = Residual(Sequential(Linear(1, 1)))
    model.head, model.head_weight = model[0][0], model[0][0].weight
    assert list(model.state_dict()) == ["layer0.layer0.weight", "layer0.layer0.bias", "gain"]


def test_a_state_of_the_layers_alone_still_loads_with_a_warning():
    model = Residual(Linear(1, 1))
    with pytest.warns(UserWarning, match=r"state lacks \['gain'\]") as caught:
        model.load_state_dict({"layer0.weight": [5], "layer0.bias": [6]})
    assert caught[0].filename == __file__
    assert [tensor.item() for tensor in model.parameters()] == [5, 6, 3]


def test_the_own_dropout_of_a_block_runs_in_inference_too():
    class Everything(rt.Dropout):
        def forward(self, input):
            return input * 0

    block, x = rt.TransformerBlock(2, 2), Tensor.of(ref.sample(1, 3, 2))
    block.dropout = block.attention.dropout = Everything(0.5)
    block.eval()
    np.testing.assert_array_equal(block(x), x)
    assert block.attention(x).norm() == 0


def test_a_restore_goes_through_a_modules_own_load_state_dict(tmp_path):
    class Counting(Linear):
        calls = 0

        def state_dict(self):
            return {**super().state_dict(), "calls": np.float32([self.calls])}

        def load_state_dict(self, state):
            super().load_state_dict(state)
            self.calls = state["calls"].item()

    saved, restored = Counting(1, 2, seed=99), Counting(1, 2)
    saved.calls = 5
    Checkpoint.save(tmp_path / "run.ckpt", saved)
    Checkpoint.restore(tmp_path / "run.ckpt", restored)
    np.testing.assert_equal(restored.state_dict(), saved.state_dict())


def test_operators_call_a_tensors_own_methods():
    class Saturating(Tensor):
        def add(self, other):
            return super().add(other).tanh()

    x = Saturating.of([100])
    assert (x + 1).item() == (1 + x).item() == 1


def without_first_parameter(layer_class):
    class Frozen(layer_class):
        def parameters(self):
            return super().parameters()[1:]

    return Frozen


@pytest.mark.parametrize(
    ("layer_class", "arguments"),
    [
        (rt.Linear, (2, 2)),
        (rt.Embedding, (2, 2)),
        (rt.Conv2d, (1, 2, 1)),
        (rt.DepthwiseSeparableConv2d, (1, 2, 1)),
        (rt.LayerNorm, (2,)),
        (rt.GroupNorm, (1, 2)),
        (rt.BatchNorm2d, (2,)),
        (rt.SelfAttention, (2,)),
        (rt.MultiheadAttention, (2, 1)),
        (rt.TransformerBlock, (2, 2)),
        (rt.Sequential, (rt.Linear(2, 2),)),
    ],
)
def test_a_layer_saves_what_its_parameters_leave_out(layer_class, arguments, tmp_path):
    frozen, plain = without_first_parameter(layer_class)(*arguments), layer_class(*arguments)
    assert len(frozen.parameters()) == len(plain.parameters()) - 1
    frozen.named_parameters()[0][1].fill(7)
    want = frozen.state_dict()
    Checkpoint.save(tmp_path / "run.ckpt", frozen)
    frozen.named_parameters()[0][1].fill(0)
    Checkpoint.restore(tmp_path / "run.ckpt", plain)
    np.testing.assert_equal(plain.state_dict(), want)


def test_a_tensor_that_only_parameters_knows_is_saved():
    outside = Tensor.parameter(1)

    class Extended(Linear):
        def parameters(self):
            return [*super().parameters(), outside]

    assert list(Extended(1, 1).state_dict()) == ["weight", "bias", "param2"]


def test_a_stored_file_with_names_by_position_still_resumes():
    """Release 0.1.0 saved this model after one step, without ``layer1.weight``."""

    def build():
        model = Sequential(Linear(2, 2, seed=0), without_first_parameter(Linear)(2, 2, seed=0))
        return model, rt.AdamW(model.parameters(), 0.1)

    def step(model, optimizer, *input):
        optimizer.zero_grad()
        model(Tensor.of([input])).backward()
        optimizer.step()
        return np.concatenate(list(model.state_dict().values()))

    straight, resumed = build(), build()
    step(*straight, 1, 2)
    with pytest.warns(UserWarning, match=r"state lacks \['layer1.weight'\]"):
        Checkpoint.restore(DATA / "version1-positional-names.ckpt", *resumed)
    ref.assert_close(step(*resumed, -3, 1), step(*straight, -3, 1))
    with pytest.raises(ValueError, match=r"lacks \['weight'\]"):
        resumed[0][1].load_state_dict({"bias": [0, 0]})
