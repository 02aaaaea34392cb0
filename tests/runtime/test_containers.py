"""``Module`` itself, ``Sequential`` and ``ComputationGraph``."""

import numpy as np
import pytest

from basalt_npu import runtime as rt
from basalt_npu.runtime import ComputationGraph, Linear, Sequential, Tensor
from support import runtime_reference as ref

RELU = rt.Activation(rt.Activation.Kind.RELU)


class Nested(rt.Module):
    def __init__(self):
        self.scale = Tensor.parameter(1)
        self.blocks = [rt.BatchNorm2d(1), {"drop": rt.Dropout(0.5)}]
        self.constant = Tensor.zeros(1)

    def forward(self, input):
        self.last = input * self.scale
        return self.last


def test_a_subclass_is_searched_for_parameters_and_children():
    module = Nested()
    module(Tensor.of([2])).backward()
    norm = module.blocks[0]
    assert module.parameters() == [module.scale, norm.gamma, norm.beta]
    inner = ["gamma", "beta", "running_mean", "running_var"]
    assert list(module.state_dict()) == ["scale", *(f"blocks.0.{name}" for name in inner)]
    assert module.scale.grad_norm() == 2
    module.zero_grad()
    assert module.scale.grad_norm() == 0


def test_a_subclass_that_lists_its_parameters_gets_names_by_position():
    class Listed(Nested):
        def parameters(self):
            return super().parameters()[::-1]

    module = Listed()
    assert [name for name, _ in module.named_parameters()] == ["param0", "param1", "param2"]
    assert module.named_parameters()[2][1] is module.scale


def test_modes_and_close_reach_every_module():
    nested = Nested()
    graph = ComputationGraph.builder().add_inputs("x").add_layer("n", nested, "x").set_outputs("n")
    with Sequential.start().add(graph.build()) as model:
        family = [model, nested, nested.blocks[0], nested.blocks[1]["drop"]]
        assert all(module.is_training for module in family)
        model.eval()
        assert not any(module.is_training for module in family)
        model.train()
        assert all(module.is_training for module in family)
    for tensor in (nested.scale, nested.blocks[0].running_var):
        with pytest.raises(RuntimeError, match="closed"):
            tensor.data()
    model.close()


def test_a_closed_tensor_is_never_left_out_of_the_state_in_silence():
    layer = Linear(2, 2)
    layer.bias.close()
    with pytest.raises(RuntimeError, match="closed"):
        layer.state_dict()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"bias": [1, 2, 3]}, r"state\['bias'\] must have shape \(1, 2\) or be 2 flat values"),
        ({"bias": [1, np.inf]}, r"state\['bias'\] must be finite"),
        ({}, r"lacks \['bias'\]"),
        ({"bias": [1, 2], "other": [0]}, r"has \['other'\]"),
    ],
)
def test_a_refused_state_changes_nothing(change, message):
    layer = Linear(1, 2)
    before = layer.state_dict()
    with pytest.raises(ValueError, match=message):
        layer.load_state_dict({"weight": [5, 6], **change}, strict=True)
    np.testing.assert_equal(layer.state_dict(), before)


def test_load_state_dict_ignores_unknown_names_only_if_told_to():
    layer, state = Linear(1, 2), {"weight": [[5, 6]], "bias": [1, 2], "other": None}
    with pytest.raises(ValueError, match=r"but has \['other'\]"):
        layer.load_state_dict(state)
    layer.load_state_dict(state, strict=False)
    assert layer(Tensor.of([1])).data().tolist() == [6, 8]


def test_sequential_runs_in_order_and_counts_every_layer_in_its_names():
    empty = Sequential.start(rt.BC)
    model = empty.add(Linear(3, 4, seed=1)).add(RELU).add(empty.add(Linear(4, 2)))
    state = {name: tensor.numpy().astype(np.float64) for name, tensor in model.named_parameters()}
    assert list(state) == [
        f"{a}.{b}" for a in ("layer0", "layer2.layer0") for b in ("weight", "bias")
    ]
    x = ref.sample(5, 3)
    want = ref.linear(np.maximum(ref.linear(x, state, "layer0"), 0), state, "layer2.layer0")
    input = Tensor.of(x)
    ref.assert_close(model(input).numpy(), want)
    assert (model.depth, model.modules[1], empty.depth, empty(input)) == (3, RELU, 0, input)


def test_sequential_is_a_sequence_of_its_modules():
    first, last = Linear(3, 4), Linear(4, 2)
    model, x = Sequential(first, RELU, last), Tensor.of(ref.sample(5, 3))
    assert list(model) == [first, RELU, last]
    assert (len(model), model[0], model[np.int64(-1)]) == (3, first, last)
    assert list(model[::2].state_dict()) == [
        f"layer{i}.{n}" for i in "01" for n in first.state_dict()
    ]
    np.testing.assert_array_equal(model[2:](model[:2](x)), last(first(x).relu()))
    assert Sequential()
    with pytest.raises(IndexError, match="one of the 3 modules, got -4"):
        model[-4]
    with pytest.raises(TypeError, match="index must be an integer, got 'layer0'"):
        model["layer0"]
    with pytest.raises(TypeError, match=r"modules\[0\] must be of type Module, got list"):
        Sequential([first, last])


def test_a_chain_in_inference_mode_stays_there_when_it_grows_or_is_cut():
    model = Sequential(rt.Dropout(0.5)).eval().add(Sequential(rt.Dropout(0.5)))
    assert not any(module.is_training for module in (model, *model, model[1][0], model[:1]))
    assert model(Tensor.of([1] * 8)).data().tolist() == [1] * 8


def test_adding_leaves_a_frozen_layer_in_inference_mode():
    model = Sequential.start().add(rt.BatchNorm2d(1).eval()).add(rt.Dropout(0.5))
    assert [module.is_training for module in (model, *model)] == [True, False, True]


def test_repr_shows_the_tree():
    builder = ComputationGraph.builder().add_inputs("x").add_layer("n", Nested(), "x")
    assert repr(Sequential(Linear(1, 1), builder.set_outputs("n").build())).splitlines() == [
        "Sequential()",
        "  layer0: Linear(1, 1)",
        "  layer1: ComputationGraph(inputs=('x',), outputs=('n',))",
        "    n: Nested()",
        "      scale: Tensor[1][requires_grad=True]",
        "      blocks.0: BatchNorm2d(1)",
        "      blocks.1.drop: Dropout(0.5)",
    ]


def test_a_shared_layer_has_two_names_and_one_set_of_parameters():
    layer = Linear(2, 2)
    model = Sequential.start().add(layer).add(layer)
    assert (model.parameters(), len(model.state_dict())) == (layer.parameters(), 4)


def test_a_wrong_shape_names_its_layer():
    model = Sequential.start().add(rt.Conv2d(1, 2, 3)).add(rt.Flatten()).add(Linear(7, 1))
    with pytest.raises(ValueError, match=r"^layer2 \(Linear\): .* is 7, got shape \(1, 8\)$"):
        model(Tensor.zeros(1, 1, 4, 4))


def two_inputs():
    return (
        ComputationGraph.builder()
        .add_mul_vertex("product", "sum", "b", "b")
        .add_layer("late", Linear(3, 3, seed=2), "b")
        .add_add_vertex("sum", "a", "early", "late")
        .add_sub_vertex("difference", "a", "b")
        .add_layer("early", Linear(3, 3, seed=4), "a")
        .add_inputs("a", "b")
        .set_outputs("sum")
        .set_outputs("product", "difference", "a", "product")
    )


def test_graph_values_and_gradients():
    graph = two_inputs().build()
    state = {name: tensor.numpy().astype(np.float64) for name, tensor in graph.named_parameters()}
    a, b = ref.sample(2, 3), ref.sample(3)
    tensors = Tensor.of(a, requires_grad=True), Tensor.of(b, requires_grad=True)
    product, difference, same, again = graph.forward_many(*tensors)
    assert (same, again) == (tensors[0], product)
    ref.assert_close(difference.numpy(), a - b)
    ref.assert_function(
        product,
        [*tensors, *graph.parameters()],
        lambda: (a + ref.linear(a, state, "early") + ref.linear(b, state, "late")) * b * b,
        [a, b, *state.values()],
    )
    by_name = graph({"b": tensors[1], "a": tensors[0], "unused": None})
    assert list(by_name) == ["product", "difference", "a"]
    np.testing.assert_array_equal(by_name["product"], product)


def test_graph_structure():
    builder = two_inputs()
    graph = builder.build()
    builder.add_inputs("c").add_layer("more", RELU, "c").set_outputs("more")
    assert graph.execution_order == ("early", "late", "difference", "sum", "product")
    assert list(graph.vertices) == ["product", "late", "sum", "difference", "early"]
    assert list(graph.state_dict()) == ["early.weight", "early.bias", "late.weight", "late.bias"]
    assert (graph.input_names, graph.output_names[1]) == (("a", "b"), "difference")
    want = ComputationGraph.Vertex("difference", ComputationGraph.VertexOp.SUB, None, ("a", "b"))
    assert graph.vertices["difference"] == want


def test_a_graph_with_one_input_is_an_ordinary_module():
    builder = ComputationGraph.builder().add_inputs("x").add_mul_vertex("square", "x", "x")
    model = Sequential.start().add(builder.set_outputs("square", "x").build())
    assert model(Tensor.of([3])).item() == 9


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda b: b.add_inputs("c", "c"), ValueError, "got 'c' again"),
        (lambda b: b.add_inputs("sum"), ValueError, "got 'sum' again"),
        (lambda b: b.add_layer("a", RELU, "b"), ValueError, "got 'a' again"),
        (lambda b: b.add_add_vertex("c", "a"), ValueError, "at least two inputs"),
        (lambda b: b.add_layer("c", None, "a"), TypeError, "module must be of type Module"),
        (lambda b: b.add_sub_vertex("c", "a", None), TypeError, "name must be of type str"),
        (lambda b: b.set_outputs().build(), ValueError, "needs an input and an output"),
        (lambda b: b.set_outputs("c").build(), ValueError, r"unknown \['c'\]"),
        (lambda b: b.add_layer("c", RELU, "d").build(), ValueError, r"unknown nodes \['d'\]"),
        (lambda b: b.add_add_vertex("c", "a", "c").build(), ValueError, "no cycle"),
        (lambda b: b.build()(Tensor.zeros(3)), RuntimeError, "call forward_many"),
        (lambda b: b.build().forward_many(Tensor.zeros(3)), ValueError, "one tensor for each"),
        (lambda b: b.build()({"a": Tensor.zeros(3)}), ValueError, r"lack \['b'\]"),
        (lambda b: b.build().forward_many(1, 2), TypeError, "input 'a' must be of type Tensor"),
        (
            lambda b: b.build().forward_many(Tensor.zeros(2, 3), Tensor.zeros(4, 3)),
            ValueError,
            "^difference: sub: shapes must broadcast",
        ),
    ],
)
def test_graph_errors(call, error, message):
    with pytest.raises(error, match=message):
        call(two_inputs())
