"""Weights move between a module and its ``torch.nn`` twin, which then agree in their outputs."""

import copy
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import prune

from basalt_npu import runtime as rt
from basalt_npu.runtime import Tensor, copy_weights
from support import runtime_reference as ref


class Attention(nn.MultiheadAttention):
    def forward(self, x):
        return super().forward(x, x, x)[0]


class Ours(rt.Module):
    def __init__(self):
        self.first, self.second = rt.Linear(3, 3), rt.Linear(3, 3)
        self.blocks = [rt.Linear(3, 3), rt.Linear(3, 3)]
        self.head = rt.Linear(3, 3)
        self.gain = Tensor.parameter(1)

    def forward(self, x):
        x = self.blocks[0](self.second(self.first(x))).relu()
        return self.head(self.blocks[1](x)) * self.gain


class Theirs(nn.Module):
    """The same, with its attributes in another order, and two under other names."""

    def __init__(self):
        super().__init__()
        self.last = nn.Linear(3, 3)
        self.blocks = nn.Sequential(nn.Linear(3, 3), nn.ReLU(), nn.Linear(3, 3))
        self.second, self.first = nn.Linear(3, 3), nn.Linear(3, 3)
        self.scale = nn.Parameter(torch.tensor(1.0))

    def forward(self, x):
        return self.last(self.blocks(self.second(self.first(x)))) * self.scale


def cnns():
    ours = rt.Sequential(
        rt.Sequential(rt.Conv2d(2, 4, (1, 2)), rt.BatchNorm2d(4)),
        rt.DepthwiseSeparableConv2d(4, 4, 2),
        rt.GroupNorm(2, 4),
        rt.Flatten(),
        rt.Linear(16, 2),
    )
    twin = nn.Sequential(
        nn.Conv2d(2, 4, (1, 2)),
        nn.BatchNorm2d(4),
        nn.Conv2d(4, 4, 2, groups=4, bias=False),
        nn.Sequential(nn.Conv2d(4, 4, 1), nn.GroupNorm(2, 4), nn.Flatten()),
        nn.Linear(16, 2),
    )
    return ours, twin


def encoder(heads=2, **changes):
    options = {"activation": nn.GELU("tanh"), "batch_first": True, "norm_first": True} | changes
    return rt.TransformerBlock(4, 4, heads=2), nn.TransformerEncoderLayer(4, heads, 4, **options)


CASES = {
    "square": (lambda: (rt.Linear(3, 3), nn.Linear(3, 3)), ref.sample(2, 3)),
    "no bias": (lambda: (rt.Linear(3, 2, use_bias=False), nn.Linear(3, 2, False)), ref.sample(3)),
    "Embedding": (lambda: (rt.Embedding(3, 3), nn.Embedding(3, 3)), np.array([[2, 0]])),
    "LayerNorm": (lambda: (rt.LayerNorm(3), nn.LayerNorm(3)), ref.sample(2, 3)),
    "CNN": (cnns, ref.sample(2, 2, 3, 4)),
    "attention": (
        lambda: (rt.MultiheadAttention(4, 2), Attention(4, 2, batch_first=True)),
        ref.sample(2, 3, 4),
    ),
    "one head": (
        lambda: (rt.SelfAttention(4), Attention(4, 1, batch_first=True)),
        ref.sample(2, 3, 4),
    ),
    "TransformerBlock": (encoder, ref.sample(2, 3, 4)),
    "a function as activation": (
        lambda: encoder(activation=lambda x: nn.functional.gelu(x, approximate="tanh")),
        ref.sample(2, 3, 4),
    ),
    "settings in other words": (
        lambda: (
            rt.Sequential(rt.Conv2d(1, 2, 3, padding=1), rt.Activation("elu"), rt.MaxPool2d(2)),
            nn.Sequential(
                nn.Conv2d(1, 2, 3, padding="same"), nn.ELU(), nn.Dropout(), nn.MaxPool2d((2, 2))
            ),
        ),
        ref.sample(1, 1, 4, 4),
    ),
    "own classes": (lambda: (Ours(), Theirs()), ref.sample(2, 3)),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("to_torch", [False, True], ids=["from torch", "to torch"])
def test_the_twins_agree_after_a_copy(case, to_torch):
    make, x = CASES[case]
    ours, twin = make()
    twin.double()
    tensors = [tensor.to_torch() for _, tensor in ours.named_parameters()]
    for seed, tensor in enumerate([*tensors, *twin.state_dict().values()]):
        if tensor.is_floating_point():
            values = ref.sample(tensor.numel(), seed=seed).reshape(tensor.shape) / 2
            tensor.detach().copy_(torch.tensor(values if tensor.ndim > 1 else np.abs(values)))
    source, target = (ours, twin) if to_torch else (twin, ours)
    copy_weights(source, target)
    want = twin.eval()(torch.tensor(x)).detach().numpy()
    ref.assert_close(ours.eval()(Tensor.of(x)).numpy(), want)


def with_nan():
    layer = nn.Linear(2, 2)
    layer.bias.detach().fill_(np.nan)
    return layer


@pytest.mark.parametrize(
    ("last", "message"),
    [
        (nn.Linear(3, 2), r"Sequential.1.weight .* got \(2, 2\) here and \(3, 2\) in torch"),
        (nn.Linear(2, 2, bias=False), r"got \['weight', 'bias'\] here and \['weight'\] in torch"),
        (nn.Embedding(2, 2), "same kind of layer in both, got Linear here and Embedding in torch"),
        (nn.ReLU(), r"got \['0', '1'\] here and \['0'\] in torch"),
        (nn.utils.parametrizations.weight_norm(nn.Linear(2, 2)), "as many parts with weights"),
        (prune.identity(nn.Linear(2, 2), "weight"), r"got \['weight'\] computed from others"),
        (nn.utils.spectral_norm(nn.Linear(2, 2)), "remove the pruning or weight normalisation"),
        (with_nan(), "1.bias must be finite"),
    ],
)
def test_a_refused_copy_changes_nothing(last, message):
    ours = rt.Sequential(rt.Linear(2, 2), rt.Linear(2, 2))
    before = ours.state_dict()
    with pytest.raises(ValueError, match=message):
        copy_weights(nn.Sequential(nn.Linear(2, 2), last), ours)
    np.testing.assert_equal(ours.state_dict(), before)


def test_two_modules_of_one_side_are_refused():
    with pytest.raises(TypeError, match=r"the other a torch\.nn\.Module, got Linear and Linear"):
        copy_weights(rt.Linear(1, 1), rt.Linear(1, 1))


@pytest.mark.parametrize(
    "make",
    [
        lambda: (rt.Linear(3, 3), nn.Linear(3, 3)),
        lambda: (rt.Linear(3, 3, use_bias=False), nn.Linear(3, 3, bias=False)),
        lambda: (rt.Linear(3, 2), nn.Linear(3, 2)),
        cnns,
    ],
)
def test_a_state_dict_of_torch_is_refused_with_advice(make):
    ours, twin = make()
    with pytest.raises(ValueError, match="use copy_weights"):
        ours.load_state_dict(twin.state_dict())


@pytest.mark.parametrize(
    "convert",
    [lambda value: value, torch.Tensor.detach, lambda value: value.detach().numpy()],
    ids=["parameter", "tensor", "array"],
)
@pytest.mark.parametrize("bias", [True, False])
def test_a_square_weight_from_torch_is_refused_in_any_form(bias, convert):
    layer, twin = rt.Linear(3, 3, use_bias=bias), nn.Linear(3, 3, bias)
    before = layer.state_dict()
    state = {name: convert(value) for name, value in twin.named_parameters()}
    for one in (layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        with pytest.raises(ValueError, match=r"may be torch's .* use copy_weights"):
            one.load_state_dict(state)
        with pytest.raises(ValueError, match=r"may be torch's .* use copy_weights"):
            one.weight.set_data(state["weight"])
        np.testing.assert_equal(one.state_dict(), before)


def test_arrays_from_a_file_are_recognised_by_their_bias():
    with pytest.raises(ValueError, match="may be torch's"):
        rt.Linear(2, 2).load_state_dict(
            {"weight": np.float32([[1, 2], [3, 4]]), "bias": np.ones(2)}
        )


def test_set_data_takes_what_cannot_be_transposed():
    twin, layer, table = nn.Linear(3, 3), rt.Linear(3, 3), rt.Embedding(3, 3)
    table.weight.set_data(twin.weight)
    np.testing.assert_array_equal(table.weight, twin.weight.detach())
    other = rt.Linear(3, 3).weight
    for values in (twin.weight.T, twin.weight.flatten(), torch.eye(3), other.to_torch()):
        layer.weight.set_data(values)
        np.testing.assert_array_equal(layer.weight.data(), values.detach().flatten())


def chains(ours, theirs):
    return rt.Sequential(rt.Linear(2, 2), *ours), nn.Sequential(nn.Linear(2, 2), *theirs)


def with_other_activation():
    ours, twin = Ours(), Theirs()
    ours.blocks = rt.Sequential(rt.Linear(3, 3), rt.Activation("tanh"), rt.Linear(3, 3))
    return ours, twin


@pytest.mark.parametrize(
    ("pair", "message"),
    [
        (encoder(norm_first=False), "norm_first=True, got False"),
        (encoder(activation="relu"), "activation=GELU"),
        (encoder(activation="gelu"), "activation=GELU"),
        (encoder(batch_first=False), "batch_first=True, got False"),
        (encoder(layer_norm_eps=1e-12), "eps=1e-05, got 1e-12"),
        (encoder(heads=1), "num_heads=2, got 1"),
        ((rt.SelfAttention(2), Attention(2, 1, add_zero_attn=True)), "add_zero_attn=False"),
        ((rt.Conv2d(1, 2, 2), nn.Conv2d(1, 2, 2, stride=2)), r"stride=\(1, 1\), got \(2, 2\)"),
        ((rt.Conv2d(1, 2, 3), nn.Conv2d(1, 2, 3, padding="same")), r"padding=\(0, 0\)"),
        (
            (rt.Conv2d(1, 2, 3, padding=1), nn.Conv2d(1, 2, 3, 1, 1, padding_mode="reflect")),
            "zeros",
        ),
        ((rt.Conv2d(1, 2, 2, java_layout=True), nn.Conv2d(1, 2, 2)), "java_layout"),
        ((rt.GroupNorm(1, 4), nn.GroupNorm(2, 4)), "num_groups=1, got 2"),
        ((rt.Embedding(2, 2), nn.Embedding(2, 2, max_norm=1)), "max_norm=None"),
        (chains([rt.Activation("relu")], [nn.Tanh()]), "layers=.*relu.*got.*tanh"),
        (chains([rt.Activation("gelu")], [nn.GELU()]), "approximate='none'"),
        (chains([rt.MaxPool2d(2)], [nn.MaxPool2d(2, ceil_mode=True)]), "ceil_mode=True"),
        (chains([rt.Activation("relu")], []), "layers="),
        (with_other_activation(), r"blocks\.layers="),
    ],
)
def test_a_twin_of_another_form_is_refused_unless_told_otherwise(pair, message):
    ours, twin = pair
    before = np.concatenate(list(ours.state_dict().values()))
    for source, target in ((twin, ours), (ours, twin)):
        with pytest.raises(ValueError, match=f"{message}.*strict=False"):
            copy_weights(source, target)
    assert np.array_equal(np.concatenate(list(ours.state_dict().values())), before)
    for parameter in twin.parameters():
        parameter.detach().fill_(7)
    copy_weights(twin, ours, strict=False)
    assert {value for tensor in ours.parameters() for value in tensor.data()} == {7}


@pytest.mark.filterwarnings("error")
def test_arrays_that_are_not_in_torchs_layout_load_quietly():
    weight, bias = np.arange(9.0).reshape(3, 3), np.zeros(3)
    rt.Linear(3, 3, use_bias=False).load_state_dict({"weight": weight})
    for state in ((weight, bias[None]), (weight.T, bias), (np.eye(3), bias)):
        layer = rt.Linear(3, 3)
        layer.load_state_dict(dict(zip(("weight", "bias"), state, strict=True)))
        np.testing.assert_array_equal(layer.weight, state[0])


@pytest.mark.filterwarnings("error")
def test_torch_tensors_in_the_runtimes_layout_still_load():
    layer, other, state = rt.Linear(3, 3), rt.Linear(3, 3, seed=8), nn.Linear(3, 3).state_dict()
    layer.load_state_dict({name: tensor.to_torch() for name, tensor in other.named_parameters()})
    np.testing.assert_equal(layer.state_dict(), other.state_dict())
    state["weight"] = state["weight"].T
    layer.load_state_dict(state)
    np.testing.assert_array_equal(layer.weight, state["weight"])
