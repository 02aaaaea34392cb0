"""Making tensors, reading and overwriting them, and exchange with NumPy and torch."""

import copy
import pickle

import ml_dtypes
import numpy as np
import pytest
import torch

from basalt_npu import core
from basalt_npu import runtime as rt
from basalt_npu.runtime import Tensor
from support import runtime_reference as ref

CLONES = [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))]


def test_factories():
    zeros, parameter = Tensor.zeros(2, 3), Tensor.parameter((4,))
    assert (zeros.shape, zeros.rank, zeros.size, zeros.requires_grad) == ((2, 3), 2, 6, False)
    assert (parameter.data().tolist(), parameter.requires_grad) == ([0] * 4, True)
    assert Tensor.of(range(6), (3, 2)).numpy().tolist() == [[0, 1], [2, 3], [4, 5]]
    assert (Tensor.scalar(2.5).shape, float(Tensor.scalar(2.5))) == ((1,), 2.5)
    assert Tensor.random((2, 2), 1, 0.5, requires_grad=True).requires_grad
    assert repr(zeros) == "Tensor[2, 3][requires_grad=False]"


@pytest.mark.parametrize(
    "data",
    [
        [[1, 0], [0, 0]],
        np.array([[True, False], [False, False]]),
        np.array([[0, 0], [0, 1]], ">f8")[::-1, ::-1],
        np.array([[1, 0], [0, 0]], ml_dtypes.bfloat16),
        torch.tensor([[1, 0], [0, 0]]),
        torch.tensor([[1.0, 0], [0, 0]], dtype=torch.bfloat16, requires_grad=True),
    ],
)
def test_of_converts_real_numbers(data):
    np.testing.assert_array_equal(Tensor.of(data), np.float32([[1, 0], [0, 0]]), strict=True)


def test_numpy_exchange_copies_both_ways():
    array = np.ones((2, 2), np.float32)
    tensor = Tensor.of(array, requires_grad=True)
    tensor.sum().backward()
    for view in (array, tensor.numpy(), tensor.data(), np.asarray(tensor), tensor.grad()):
        view.fill(5)
    tensor.detach_copy().fill(5)
    assert tensor.data().tolist() == tensor.grad().tolist() == [1] * 4
    assert not tensor.detach_copy().requires_grad


def test_torch_exchange_shares_memory_and_gradients():
    source = torch.tensor([1.0, 2.0], requires_grad=True)
    ours = Tensor.from_torch(source * 3)
    (ours * ours).to_torch().sum().backward()
    assert source.grad.tolist() == [18, 36]
    Tensor.from_torch(source).fill(7)
    assert source.tolist() == [7, 7]
    assert Tensor.from_torch(torch.tensor(1.0)).shape == (1,)


def test_torch_defaults_do_not_leak_in():
    torch.set_default_dtype(torch.float64)
    try:
        layer = rt.TransformerBlock(2, 2, causal=True, dropout_probability=0.5)
        layer(Tensor.zeros(1, 2, 2)).backward()
        rt.AdamW(layer.parameters(), 0.1).step()
    finally:
        torch.set_default_dtype(torch.float32)
    assert {tensor.handle.dtype for tensor in layer.parameters()} == {torch.float32}


def test_overwriting_keeps_a_parameter_trainable():
    tensor = Tensor.parameter(2, 2)
    tensor.set_data([1, 2, 3, 4])
    assert tensor.numpy().tolist() == [[1, 2], [3, 4]]
    tensor.randomize(5, 0.25)
    np.testing.assert_array_equal(tensor.data(), Tensor.random(4, 5, 0.25).data())
    tensor.fill(3)
    (tensor * tensor).backward()
    assert tensor.grad().tolist() == [6] * 4


def test_norms_are_summed_in_float64():
    tensor = Tensor.of([3 * 2.0**100, 4 * 2.0**100], requires_grad=True)
    assert (tensor.norm(), tensor.grad_norm()) == (5 * 2.0**100, 0)
    (tensor * tensor.detach_copy()).backward()
    assert tensor.grad_norm() == 5 * 2.0**100
    assert tensor.is_finite()
    assert not (tensor * tensor).is_finite()


def test_truth_is_that_of_the_only_element():
    assert [bool(Tensor.of([[value]])) for value in (0.0, -0.0, 2.0)] == [False, False, True]
    with pytest.raises(ValueError, match=r"a truth value needs .* one element, got shape \(2,\)"):
        bool(Tensor.zeros(2))
    with pytest.raises(TypeError):
        assert 0 in Tensor.zeros(2)


def test_a_loss_takes_a_number_format():
    loss = Tensor.of([0.12345])
    assert (f"{loss:.3f}", f"{loss}") == ("0.123", repr(loss))


def test_len_and_iteration_follow_the_first_axis():
    tensor = Tensor.of(range(6), (3, 2))
    assert len(tensor) == 3
    assert [row.data().tolist() for row in tensor] == [[0, 1], [2, 3], [4, 5]]
    assert [value.item() for value in reversed(tensor[0])] == [1, 0]


@pytest.mark.parametrize(
    "key",
    [
        np.s_[1],
        np.s_[-1, 2, 0],
        np.s_[np.int64(1), np.int32(0), np.uint8(1)],
        np.s_[:, 1:, ::2],
        np.s_[..., None, -1],
        np.s_[::-1, 2:0:-1],
        np.s_[[1, 0, 1]],
        np.s_[0, :, [3, 3]],
        np.s_[[[0], [1]], [2, 0]],
        np.s_[:, np.array([True, False, True])],
        np.s_[()],
    ],
    ids=str,
)
def test_indexing_follows_numpy_and_copies(key):
    array = ref.sample(2, 3, 4)
    tensor = Tensor.of(array, requires_grad=True)
    ref.assert_function(tensor[key], [tensor], lambda: np.atleast_1d(array[key]), [array])
    tensor[key].fill(0)
    np.testing.assert_array_equal(tensor, array)


def test_a_tensor_can_be_an_index():
    tensor = Tensor.of([10, 20, 30])
    for key in (Tensor.of([2, -3]), torch.tensor([2, -3])):
        assert tensor[key].data().tolist() == [30, 10]
    assert tensor[tensor.to_torch() > 15].data().tolist() == [20, 30]


def test_a_frame_with_mixed_columns_is_converted():
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame({"a": [0.5, 2], "b": [True, False], "c": pandas.array([3, 4])})
    assert Tensor.of(frame).numpy().tolist() == [[0.5, 1, 3], [2, 0, 4]]
    frame.loc[1, "c"] = None
    with pytest.raises(ValueError, match=r"data must have no missing values.* row 1, column c"):
        Tensor.of(frame)


@pytest.mark.parametrize("clone", CLONES)
def test_a_copy_keeps_its_own_adam_moments(clone):
    def step(tensor, gradient, count):
        tensor.zero_grad()
        (tensor * gradient).backward()
        tensor.adam(0.1, 0.9, 0.999, 1e-8, 0, count)
        return tensor.item()

    tensor = Tensor.parameter(1)
    step(tensor, 5, 1)
    twin = clone(tensor)
    assert step(tensor, -1, 2) == step(twin, -1, 2) < -0.1


@pytest.mark.parametrize("clone", CLONES)
def test_a_copy_of_a_frozen_layer_still_saves_its_weight(clone):
    layer = rt.Linear(1, 1)
    layer.weight.to_torch().requires_grad_(False)
    assert list(clone(layer).state_dict()) == ["weight", "bias"]


@pytest.mark.parametrize("clone", CLONES)
def test_a_copied_model_is_separate_and_keeps_its_ties(clone):
    layer = rt.Linear(2, 2)
    model = rt.Sequential.start().add(layer).add(rt.Activation(rt.Activation.Kind.ELU)).add(layer)
    twin, x = clone(model), Tensor.of([[1, 2]])
    want = model(x).numpy()
    layer.weight.fill(0)
    np.testing.assert_array_equal(twin(x).numpy(), want)
    assert len(twin.parameters()) == 2


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Tensor.zeros(), ValueError, r"one or more positive sizes, got \(\)"),
        (lambda: Tensor.zeros(2, 0), ValueError, "positive sizes"),
        (lambda: Tensor.zeros(2.0), TypeError, "shape must be an integer, got 2.0"),
        (lambda: Tensor.of([]), ValueError, "positive sizes"),
        (lambda: Tensor.of([1, 2, 3], (2, 2)), ValueError, "must have 4 values .* got 3"),
        (lambda: Tensor.of([1, np.nan]), ValueError, "finite in float32, got nan at flat index 1"),
        (lambda: Tensor.of([1e39]), ValueError, "finite in float32"),
        (lambda: Tensor.of(np.ma.array([1, 2], mask=[0, 1])), ValueError, "masked entries"),
        (lambda: Tensor.zeros(2) + torch.ones(2), TypeError, "got torch.Tensor, which Tensor.from"),
        (lambda: Tensor.zeros(2) + core.Tensor.zeros_bc(1, 2), TypeError, "got basalt_npu.core"),
        (lambda: Tensor.of(None), TypeError, "data must hold real numbers"),
        (lambda: Tensor.of(["1"]), TypeError, "real numbers"),
        (lambda: Tensor.of([1j]), TypeError, "real numbers"),
        (lambda: Tensor.random(2, 1, -1), ValueError, "scale must be non-negative"),
        (lambda: Tensor.random(2, 1.5), TypeError, "seed must be an integer"),
        (lambda: Tensor.zeros(2, context="cpu"), TypeError, "context must be of type"),
        (lambda: Tensor(np.zeros(2)), TypeError, "Tensor.of"),
        (lambda: Tensor.from_torch(torch.zeros(2).double()), TypeError, "got .*float64"),
        (lambda: Tensor.from_torch(torch.zeros(0)), ValueError, "positive sizes"),
        (lambda: Tensor.zeros(2).fill(np.inf), ValueError, "value must be finite"),
        (lambda: Tensor.zeros(2, 3).set_data(np.ones((3, 2))), ValueError, r"got shape \(3, 2\)"),
        (lambda: Tensor.zeros(2).item(), ValueError, "one element"),
        (lambda: Tensor.zeros(2)[2], IndexError, "index 2 is out of bounds"),
        (lambda: Tensor.zeros(2)[0, 0], IndexError, "too many indices"),
        (lambda: Tensor.zeros(2)[0.0], IndexError, "only integers"),
        (lambda: Tensor.zeros(2)[2:], IndexError, "at least one element"),
        (lambda: Tensor.zeros(2)[Tensor.of([0.5])], ValueError, "whole numbers, got 0.5"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
