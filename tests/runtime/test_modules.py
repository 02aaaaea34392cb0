import numpy as np
import pytest

from basalt_npu import runtime as rt
from basalt_npu.runtime import Tensor
from support import runtime_reference as ref

Kind = rt.Activation.Kind
GEOMETRY = {"stride": (2, 1), "padding": (1, 2), "dilation": (1, 2)}
ATTENTION = [f"{a}.{b}" for a in ("query", "key", "value", "output") for b in ("weight", "bias")]


def in_nhwc_order(images):
    return images.transpose(0, 2, 3, 1).reshape(images.shape)


def separable(x, s, store=np.asarray):
    spatial = ref.conv2d(x, s["depthwise.weight"], **GEOMETRY, groups=2)
    return store(ref.conv2d(spatial, s["pointwise.weight"])) + s["pointwise.bias"]


# A module, its formula over the input and the named parameters, and the input's shape.
CASES = {
    **{
        f"Linear {shape}": (
            lambda: rt.Linear(3, 2),
            lambda x, s: x @ s["weight"] + s["bias"][0],
            shape,
        )
        for shape in [(3,), (4, 3), (2, 1, 2, 2, 3)]
    },
    "Linear without bias": (
        lambda: rt.Linear(3, 2, use_bias=False),
        lambda x, s: x @ s["weight"],
        (2, 4, 3),
    ),
    "Conv2d": (
        lambda: rt.Conv2d(2, 3, 2),
        lambda x, s: ref.conv2d(x, s["weight"]) + s["bias"],
        (2, 2, 3, 4),
    ),
    "Conv2d geometry": (
        lambda: rt.Conv2d(4, 2, (2, 3), **GEOMETRY, groups=2, use_bias=False),
        lambda x, s: ref.conv2d(x, s["weight"], **GEOMETRY, groups=2),
        (1, 4, 4, 3),
    ),
    "separable": (
        lambda: rt.DepthwiseSeparableConv2d(2, 3, 2, **GEOMETRY),
        separable,
        (1, 2, 4, 3),
    ),
    "Conv2d java_layout": (
        lambda: rt.Conv2d(2, 3, 2, stride=(2, 1), padding=(1, 0), java_layout=True),
        lambda x, s: in_nhwc_order(ref.conv2d(x, s["weight"], (2, 1), (1, 0))) + s["bias"],
        (2, 2, 3, 5),
    ),
    "Conv2d java_layout with groups": (
        lambda: rt.Conv2d(2, 4, 2, groups=2, java_layout=True),
        lambda x, s: ref.conv2d(x, s["weight"], groups=2) + s["bias"],
        (1, 2, 3, 4),
    ),
    "Conv2d java_layout with dilation": (
        lambda: rt.Conv2d(2, 3, 2, dilation=(1, 2), java_layout=True),
        lambda x, s: ref.conv2d(x, s["weight"], dilation=(1, 2)) + s["bias"],
        (1, 2, 3, 4),
    ),
    "separable java_layout": (
        lambda: rt.DepthwiseSeparableConv2d(2, 3, 2, **GEOMETRY, java_layout=True),
        lambda x, s: separable(x, s, in_nhwc_order),
        (1, 2, 4, 3),
    ),
    "MaxPool2d": (
        lambda: rt.MaxPool2d(2),
        lambda x, s: ref.windows(x, (2, 2), (2, 2)).max((4, 5)),
        (1, 2, 5, 4),
    ),
    "Flatten": (rt.Flatten, lambda x, s: x.reshape(2, 12), (2, 3, 2, 2)),
    "LayerNorm": (
        lambda: rt.LayerNorm(4, epsilon=0.1),
        lambda x, s: ref.standardise(x, -1, 0.1) * s["gamma"] + s["beta"],
        (2, 3, 4),
    ),
    "GroupNorm": (
        lambda: rt.GroupNorm(2, 4, epsilon=0.1),
        lambda x, s: ref.group_norm(x, s["gamma"], s["beta"], 2, 0.1),
        (2, 4, 1, 3),
    ),
    "BatchNorm2d": (
        lambda: rt.BatchNorm2d(2, epsilon=0.1),
        lambda x, s: ref.per_channel(ref.standardise(x, (0, 2, 3), 0.1), s["gamma"], s["beta"]),
        (3, 2, 2, 2),
    ),
    "Dropout": (
        lambda: rt.Dropout(0.25, seed=5, seed_step=1),
        lambda x, s: ref.dropout(x, 0.25, 5),
        (4, 4),
    ),
    **{
        f"SelfAttention {causal=}": (
            lambda causal=causal: rt.SelfAttention(3, causal=causal),
            lambda x, s, causal=causal: ref.attention(x, s, 1, causal),
            (2, 4, 3),
        )
        for causal in (False, True)
    },
    **{
        f"MultiheadAttention {causal=} {p=}": (
            lambda c=causal, p=p: rt.MultiheadAttention(
                4, 2, causal=c, dropout_probability=p, seed=8, seed_step=1
            ),
            lambda x, s, c=causal, p=p: ref.attention(x, s, 2, c, p, 8 + 503),
            (2, 3, 4),
        )
        for causal in (False, True)
        for p in (0, 0.25)
    },
    "TransformerBlock": (
        lambda: rt.TransformerBlock(
            4, 5, heads=2, causal=True, dropout_probability=0.25, seed=7, seed_step=2
        ),
        lambda x, s: ref.transformer_block(x, s, 2, True, 0.25, 7),
        (2, 3, 4),
    ),
    "TransformerBlock eval": (
        lambda: rt.TransformerBlock(4, 5, dropout_probability=0.25).eval(),
        lambda x, s: ref.transformer_block(x, s, 1, False, 0, 0),
        (2, 3, 4),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_values_and_gradients(case):
    make, formula, shape = CASES[case]
    module, x = make(), ref.sample(*shape)
    trainable = {name: t for name, t in module.named_parameters() if t.requires_grad}
    assert list(trainable.values()) == module.parameters()
    state = {}
    for index, (name, tensor) in enumerate(trainable.items()):
        state[name] = ref.sample(*tensor.shape, seed=index) / 2
        tensor.set_data(state[name])
    input = Tensor.of(x, requires_grad=True)
    tensors, arrays = [input, *trainable.values()], [x, *state.values()]
    ref.assert_function(module(input), tensors, lambda: formula(x, state), arrays)


@pytest.mark.parametrize(
    ("module", "formula"),
    [
        (rt.Activation(Kind.RELU, 5), lambda x: np.maximum(x, 0)),
        (rt.Activation(Kind.GELU), ref.gelu),
        (rt.Activation("leaky_relu"), lambda x: np.where(x > 0, x, 0.01 * x)),
        (rt.Basalt().activation("ReLU"), lambda x: np.maximum(x, 0)),
        (rt.Activation(Kind.SILU), lambda x: x * ref.sigmoid(x)),
        (rt.Activation(Kind.SIGMOID), ref.sigmoid),
        (rt.Activation(Kind.TANH), np.tanh),
        (rt.Activation(Kind.LEAKY_RELU), lambda x: np.where(x > 0, x, 0.01 * x)),
        (rt.Activation(Kind.ELU), lambda x: np.where(x > 0, x, np.expm1(x))),
        (rt.Activation(Kind.ELU, 3), lambda x: np.where(x > 0, x, 3 * np.expm1(x))),
    ],
)
def test_activations(module, formula):
    x = ref.sample(3, 4)
    ref.assert_close(module(Tensor.of(x)).numpy(), formula(x))
    assert module.parameters() == []


@pytest.mark.parametrize("seed", [6, 7])
def test_a_seed_step_of_one_gives_javas_masks_call_after_call(seed):
    options = {"dropout_probability": 0.25, "seed": seed, "seed_step": 1}
    attention, block = rt.MultiheadAttention(4, 2, **options), rt.TransformerBlock(4, 5, **options)
    x = ref.sample(2, 3, 4)
    for call in range(3):
        state = {name: tensor.numpy() for name, tensor in attention.named_parameters()}
        want = ref.attention(x, state, 2, False, 0.25, seed + 503 + call)
        ref.assert_close(attention(Tensor.of(x)).numpy(), want)
        state = {name: tensor.numpy() for name, tensor in block.named_parameters()}
        want = ref.transformer_block(x, state, 1, False, 0.25, seed, seed_step=1, call=call)
        ref.assert_close(block(Tensor.of(x)).numpy(), want)


def test_the_factories_pass_on_java_layout():
    with rt.Basalt() as basalt:
        conv = basalt.conv2d(1, 2, 1, java_layout=True)
        conv.load_state_dict({"weight": [1, 10], "bias": [0, 0]})
        assert conv(Tensor.of([1, 2], (1, 1, 1, 2))).data().tolist() == [1, 10, 2, 20]
        separable = basalt.depthwise_separable_conv2d(1, 2, 1, java_layout=True)
        assert repr(separable.pointwise) == repr(conv)


@pytest.mark.parametrize(
    "text",
    [
        "Linear(3, 2, use_bias=False)",
        "Embedding(5, 3)",
        "Conv2d(2, 4, (3, 1), stride=(2, 2), padding=(1, 0), dilation=(1, 2), groups=2)",
        "Conv2d(2, 4, (1, 1), use_bias=False, java_layout=True)",
        "MaxPool2d((2, 2))",
        "MaxPool2d((2, 2), stride=(1, 1))",
        "Flatten()",
        "LayerNorm(2, 3)",
        "GroupNorm(2, 4, epsilon=0.1)",
        "BatchNorm2d(2, momentum=0.5)",
        "Activation('relu')",
        "Activation('elu', 2.0)",
        "Dropout(0.5, seed_step=1)",
        "SelfAttention(4, causal=True)",
        "MultiheadAttention(4, 2)",
        "TransformerBlock(4, 8)",
    ],
)
def test_a_layers_repr_starts_with_the_call_that_makes_it(text):
    module = eval(text, vars(rt))
    assert repr(module).splitlines()[0] == text
    module.close()
    assert repr(module).startswith(type(module).__name__)


def test_embedding_appends_an_axis():
    table = rt.Embedding(5, 3)
    indices = np.array([[[4, 0], [4, 2]]])
    np.testing.assert_array_equal(table(Tensor.of(indices)), table.weight.numpy()[indices])


def test_batch_norm_tracks_unbiased_statistics_in_training_only():
    norm, x = rt.BatchNorm2d(2, momentum=0.25), ref.sample(3, 2, 2, 2)
    norm(Tensor.of(x))
    mean, variance = 0.25 * x.mean((0, 2, 3)), 0.75 + 0.25 * x.var((0, 2, 3), ddof=1)
    output = norm.eval()(Tensor.of(x)).numpy()
    ref.assert_close(norm.running_mean.data(), mean)
    ref.assert_close(norm.running_var.data(), variance)
    ref.assert_close(output, (x - mean[:, None, None]) / np.sqrt(variance + 1e-5)[:, None, None])


def test_batch_norm_of_one_value_a_channel_has_variance_zero():
    norm = rt.BatchNorm2d(1, momentum=0.25)
    norm(Tensor.of(8, (1, 1, 1, 1)))
    assert (norm.running_mean.item(), norm.running_var.item()) == (2, 0.75)


@pytest.mark.parametrize(
    ("module", "names"),
    [
        (rt.Linear(1, 1, use_bias=False), ["weight"]),
        (rt.Conv2d(1, 1, 1), ["weight", "bias"]),
        (rt.GroupNorm(1, 1), ["gamma", "beta"]),
        (rt.BatchNorm2d(1), ["gamma", "beta", "running_mean", "running_var"]),
        (
            rt.DepthwiseSeparableConv2d(1, 1, 1),
            ["depthwise.weight", "pointwise.weight", "pointwise.bias"],
        ),
        (rt.SelfAttention(1), ATTENTION),
        (rt.MultiheadAttention(1, 1), ATTENTION),
        (
            rt.TransformerBlock(1, 1),
            [
                *("norm1.gamma", "norm1.beta"),
                *(f"attention.{name}" for name in ATTENTION),
                *("norm2.gamma", "norm2.beta"),
                *("ffn1.weight", "ffn1.bias", "ffn2.weight", "ffn2.bias"),
            ],
        ),
    ],
)
def test_names_and_their_order(module, names):
    assert list(module.state_dict()) == names


def test_accessors():
    conv = rt.Conv2d(10, 15, (1, 2), stride=(3, 4), padding=(0, 6), dilation=(7, 8), groups=5)
    assert (conv.input_channels, conv.output_channels, conv.groups) == (10, 15, 5)
    sizes = [
        getattr(conv, f"{name}_{axis}")
        for name in ("kernel", "stride", "padding", "dilation")
        for axis in ("height", "width")
    ]
    assert sizes == [1, 2, 3, 4, 0, 6, 7, 8]
    assert (conv.bias.shape, rt.Linear(2, 3).bias.shape) == ((1, 15, 1, 1), (1, 3))
    pool, norm = rt.MaxPool2d((2, 3)), rt.GroupNorm(2, 6)
    assert (pool.stride_height, pool.stride_width) == (pool.kernel_height, pool.kernel_width)
    assert (norm.num_groups, norm.num_channels, norm.epsilon) == (2, 6, 1e-5)
    assert rt.LayerNorm(2, 3).gamma.shape == (2, 3)
    leaky = rt.Activation(Kind.LEAKY_RELU)
    assert (leaky.kind, leaky.alpha, rt.Activation(Kind.RELU).alpha) == (Kind.LEAKY_RELU, 0.01, 1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rt.Linear(0, 1), "input_size must be at least 1, got 0"),
        (lambda: rt.Embedding(1, -1), "dimension must be at least 1"),
        (lambda: rt.Conv2d(4, 6, 1, groups=4), "groups must divide"),
        (lambda: rt.Conv2d(1, 1, 1, padding=-1), "padding must be at least 0"),
        (lambda: rt.Conv2d(1, 1, (1, 1, 1)), "kernel_size must be an integer or a pair"),
        (lambda: rt.MaxPool2d(2, stride=0), "stride must be at least 1"),
        (lambda: rt.BatchNorm2d(1, momentum=1.5), r"momentum must be in \[0, 1\], got 1.5"),
        (lambda: rt.BatchNorm2d(1, epsilon=1e-50), "epsilon must be positive in float32"),
        (lambda: rt.LayerNorm(1, epsilon=1e-50), "epsilon must be positive in float32"),
        (lambda: rt.GroupNorm(1, 1, epsilon=1e-50), "epsilon must be positive in float32"),
        (lambda: rt.Activation("softmax"), r"kind must be one of \['relu', .* got 'softmax'"),
        (lambda: rt.TransformerBlock(1, 1, seed_step=0), "seed_step must be at least 1"),
        (lambda: rt.LayerNorm(), "normalized_shape must be one or more"),
        (lambda: rt.GroupNorm(2, 3), "num_groups must divide"),
        (lambda: rt.Dropout(np.nan), "probability must be in"),
        (lambda: rt.MultiheadAttention(4, 0), "heads must be at least 1"),
        (lambda: rt.TransformerBlock(4, 4, heads=3), r"heads must divide dimension \(4\), got 3"),
        (lambda: rt.Linear(3, 1)(Tensor.zeros(3, 2)), r"last dimension is 3, got shape \(3, 2\)"),
        (lambda: rt.Flatten()(Tensor.zeros(3, 2)), "Flatten expects NCHW input"),
        (lambda: rt.BatchNorm2d(3)(Tensor.zeros(2, 2, 2, 2)), r"per input channel \(2\)"),
        (lambda: rt.SelfAttention(2)(Tensor.zeros(3, 2)), r"expects input \[batch, time, 2\]"),
        (lambda: rt.TransformerBlock(2, 2)(Tensor.zeros(1, 2, 3)), "TransformerBlock expects"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_wrong_types_are_named():
    with pytest.raises(TypeError, match=r"kind must be an Activation\.Kind or its name, got 3"):
        rt.Activation(3)
    with pytest.raises(TypeError, match="input must be of type Tensor, got NoneType"):
        rt.Flatten().apply(None)
