"""Each operator against a float64 formula, and its gradients against finite differences."""

import numpy as np
import pytest

from basalt_npu import runtime as rt
from basalt_npu.runtime import Tensor
from support import runtime_reference as ref

LABELS = np.array([2, 0, 3])
INDICES = np.array([[1, 3, 1], [0, 1, 4]])
CHANCES = np.array([[0, 1, 0.25], [1, 0, 0.5]])
GEOMETRY = {"stride": (2, 1), "padding": (1, 2), "dilation": (1, 2), "groups": 2}


def both(function, *shapes):
    """A case whose Python expression means the same to NumPy."""
    return function, function, *shapes


def mean(x):
    return np.mean(x).reshape(1)


def smooth_l1(d, beta):
    return mean(np.where(abs(d) < beta, d * d / (2 * beta), abs(d) - beta / 2))


def batch_norm(x, gamma, beta, training):
    running = Tensor.of([0.5, -1, 0]), Tensor.of([2, 0.25, 1])
    return x.batch_norm2d(gamma, beta, *running, 0.01, 0.1, training)


def batch_norm_eval(x, gamma, beta):
    scale = 1 / np.sqrt(np.array([2, 0.25, 1]) + 0.01)
    return ref.per_channel(ref.per_channel(x, scale, -scale * [0.5, -1, 0]), gamma, beta)


CASES = {
    "add": (Tensor.add, np.add, (2, 1, 3), (4, 1)),
    "sub": (Tensor.sub, np.subtract, (3,), (2, 3)),
    "mul": (Tensor.mul, np.multiply, (2, 1), (1, 3)),
    "arithmetic": both(lambda a, b: (a + b) * (a - b) / b - a**2 + abs(-b) ** a, (2, 3), (3,)),
    "numbers": both(lambda a: (1 + a) * 2 - (3 - a) / 4 + 5 / a + 2**a + 3 * (a - 1), (2, 3)),
    "numpy scalars": both(lambda a: np.float32(2) * a + np.int64(1) - a / np.float64(4), (3,)),
    "mat_mul": (Tensor.mat_mul, np.matmul, (2, 3), (3, 4)),
    "mat_mul broadcast": both(lambda a, b: a @ b, (2, 1, 2, 3), (3, 3, 2)),
    "mat_mul vectors": (Tensor.mat_mul, lambda a, b: (a @ b).reshape(1), (3,), (3,)),
    "batched_mat_mul": (Tensor.batched_mat_mul, np.matmul, (2, 3, 4), (2, 4, 5)),
    "relu": (Tensor.relu, lambda x: np.maximum(x, 0), (2, 5)),
    "sigmoid": (Tensor.sigmoid, ref.sigmoid, (2, 5)),
    "tanh": (Tensor.tanh, np.tanh, (2, 5)),
    "gelu": (Tensor.gelu, ref.gelu, (2, 5)),
    "silu": (Tensor.silu, lambda x: x * ref.sigmoid(x), (2, 5)),
    "leaky_relu": (lambda x: x.leaky_relu(0.2), lambda x: np.where(x > 0, x, 0.2 * x), (9,)),
    "elu": (lambda x: x.elu(1.5), lambda x: np.where(x > 0, x, 1.5 * np.expm1(x)), (9,)),
    "softmax": (Tensor.softmax, ref.softmax, (2, 3, 4)),
    "softmax first axis": (lambda x: x.softmax(0), lambda x: ref.softmax(x, 0), (3, 4)),
    "sum": (Tensor.sum, lambda x: x.sum().reshape(1), (2, 3)),
    "mean": (Tensor.mean, mean, (2, 3)),
    "along an axis": both(lambda x: x.sum(0) * x.mean(-1), (3, 3)),
    "permute": (
        lambda x: x.permute(4, 0, -2, 1, 2),
        lambda x: x.transpose(4, 0, 3, 1, 2),
        (2, 3, 1, 2, 4),
    ),
    "reshape": both(lambda x: x.reshape(1, 3, -1, 2, 1), (2, 3, 2)),
    "mse": (rt.MSELoss(), lambda p, t: mean((p - t) ** 2), (2, 3), (2, 3)),
    "l1": (rt.L1Loss(), lambda p, t: mean(abs(p - t)), (2, 3), (2, 3)),
    "smooth_l1": (rt.SmoothL1Loss(0.7), lambda p, t: smooth_l1(p - t, 0.7), (3, 4), (3, 4)),
    "smooth_l1 default": (rt.SmoothL1Loss(), lambda p, t: smooth_l1(p - t, 1), (3, 4), (3, 4)),
    "smooth_l1 as l1": (
        lambda p, t: p.smooth_l1_loss(t, -1),
        lambda p, t: mean(abs(p - t)),
        (4,),
        (4,),
    ),
    "bce": (
        lambda x: rt.BCEWithLogitsLoss()(x, Tensor.of(CHANCES)),
        lambda x: -mean(CHANCES * np.log(ref.sigmoid(x)) + (1 - CHANCES) * np.log(ref.sigmoid(-x))),
        (2, 3),
    ),
    "cross_entropy": (
        lambda x: rt.CrossEntropyLoss()(x, Tensor.of(LABELS, (3, 1))),
        lambda x: -mean(np.log(ref.softmax(x)[range(3), LABELS])),
        (3, 4),
    ),
    "layer_norm": (
        lambda x, gamma, beta: x.layer_norm(gamma, beta, 0.01),
        lambda x, gamma, beta: ref.standardise(x, -1, 0.01) * gamma.ravel() + beta,
        (2, 3, 4),
        (2, 2),
        (4,),
    ),
    **{
        f"group_norm {shape}": (
            lambda *tensors: Tensor.group_norm(*tensors, 2, 0.01),
            lambda *arrays: ref.group_norm(*arrays, 2, 0.01),
            shape,
            (6,),
            (6,),
        )
        for shape in [(1, 6), (2, 6, 3), (2, 6, 2, 2)]
    },
    **{
        f"batch_norm2d {shape}": (
            lambda *tensors: batch_norm(*tensors, training=True),
            lambda x, *affine: ref.per_channel(ref.standardise(x, (0, 2, 3), 0.01), *affine),
            shape,
            (3,),
            (3,),
        )
        for shape in [(2, 3, 2, 3), (1, 3, 1, 1)]
    },
    "batch_norm2d eval": (
        lambda *tensors: batch_norm(*tensors, training=False),
        batch_norm_eval,
        (2, 3, 2, 2),
        (3,),
        (3,),
    ),
    "conv2d": (Tensor.conv2d, ref.conv2d, (2, 2, 4, 5), (3, 2, 2, 3)),
    "conv2d geometry": (
        lambda x, weight: x.conv2d(weight, **GEOMETRY),
        lambda x, weight: ref.conv2d(x, weight, **GEOMETRY),
        (1, 4, 5, 4),
        (6, 2, 2, 3),
    ),
    "max_pool2d": (
        lambda x: x.max_pool2d((3, 2), stride=(1, 2)),
        lambda x: ref.windows(x, (3, 2), (1, 2)).max((4, 5)),
        (2, 2, 4, 5),
    ),
    "dropout": (lambda x: x.dropout(0.3, True, 77), lambda x: ref.dropout(x, 0.3, 77), (4, 5)),
    "dropout eval": (lambda x: x.dropout(0.3, False, 77), np.copy, (4, 5)),
    "embedding": (lambda table: Tensor.of(INDICES).embedding(table), lambda t: t[INDICES], (5, 3)),
}


def prepare(case):
    operator, formula, *shapes = CASES[case]
    arrays = [ref.sample(*shape, seed=index) for index, shape in enumerate(shapes)]
    return operator, formula, arrays, [Tensor.of(array, requires_grad=True) for array in arrays]


@pytest.mark.parametrize("case", CASES)
def test_values_and_gradients(case):
    operator, formula, arrays, tensors = prepare(case)
    ref.assert_function(operator(*tensors), tensors, lambda: formula(*arrays), arrays)


@pytest.mark.parametrize("case", CASES)
def test_a_result_shares_no_memory_with_its_inputs(case):
    operator, _, arrays, tensors = prepare(case)
    operator(*tensors).fill(9)
    for tensor, array in zip(tensors, arrays, strict=True):
        np.testing.assert_array_equal(tensor.numpy(), array)


def test_slopes_at_zero():
    for function, slope in [
        (Tensor.relu, 0),
        (lambda x: x.elu(1.5), 1.5),
        (lambda x: x.leaky_relu(0.25), 0.25),
        (lambda x: x.l1_loss(Tensor.zeros(1)), 0),
    ]:
        x = Tensor.parameter(1)
        function(x).backward()
        assert x.grad().tolist() == [slope]


def test_large_logits_do_not_overflow():
    x = Tensor.of([[1e4, -1e4]], requires_grad=True)
    assert x.softmax().data().tolist() == x.sigmoid().data().tolist() == [1, 0]
    assert x.cross_entropy(Tensor.of([1])).item() == 2e4
    loss = x.bce_with_logits_loss(Tensor.of([[0, 1]]))
    loss.backward()
    assert (loss.item(), x.grad().tolist()) == (1e4, [0.5, -0.5])


def test_targets_of_bce_get_no_gradient():
    target = Tensor.of([0.5], requires_grad=True)
    Tensor.of([2.0], requires_grad=True).bce_with_logits_loss(target).backward()
    assert target.grad().tolist() == [0]


def z(*shape):
    return Tensor.zeros(*shape)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: z(2, 3) + z(2), r"add: shapes must broadcast, got \(2, 3\) and \(2,\)"),
        (lambda: z(2, 3) @ z(2, 3), r"mat_mul: .* got \(2, 3\) and \(2, 3\)"),
        (lambda: z(2, 1, 1) @ z(3, 1, 1), "mat_mul: shapes must be"),
        (lambda: z(2, 3, 4).batched_mat_mul(z(1, 4, 5)), r"\[B, M, K\] and \[B, K, N\]"),
        (lambda: z(3, 3).batched_mat_mul(z(3, 3)), "batched_mat_mul"),
        (lambda: z(2, 3).softmax(2), "dimension must be from -2 to 1, got 2"),
        (lambda: z(2, 3).permute(0, 0), r"each of the 2 axes once, got \(0, 0\)"),
        (lambda: z(2, 3).permute(0, 2), "permutation must"),
        (lambda: z(2, 3).reshape(4), "must hold the 6 elements .* holds 4"),
        (lambda: z(2, 3).reshape(4, -1), "holds a multiple of 4"),
        (lambda: z(2, 3).reshape(-1, -1), "at most one -1"),
        (lambda: z(1).reshape(), "shape must be positive sizes"),
        (lambda: z(2, 1).mse(z(2)), r"MSE expects equal shapes, got \(2, 1\) and \(2,\)"),
        (lambda: z(2, 1).l1_loss(z(2)), "L1Loss expects equal shapes"),
        (lambda: z(2, 1).smooth_l1_loss(z(2), 0), "SmoothL1Loss expects equal shapes"),
        (lambda: z(2, 1).bce_with_logits_loss(z(2)), "BCEWithLogitsLoss expects equal shapes"),
        (lambda: z(2, 3).cross_entropy(z(3)), "N targets"),
        (lambda: z(2, 3, 4).cross_entropy(z(2)), r"logits \[N, C\]"),
        (lambda: z(1, 3).cross_entropy(Tensor.of(0.5)), "targets must be whole numbers, got 0.5"),
        (lambda: (z(1) / 0).embedding(z(3, 2)), "indices must be whole numbers, got nan"),
        (lambda: z(1).embedding(z(3)), "embedding weight must be rank 2"),
        (lambda: z(2).leaky_relu(np.nan), "negative_slope must be finite"),
        (lambda: z(2).elu(np.inf), "alpha must be finite"),
        (lambda: z(2).dropout(1, True, 0), r"probability must be in \[0, 1\), got 1"),
        (lambda: z(2).dropout(1 - 1e-9, True, 0), "probability must be"),
        (lambda: z(2, 3).layer_norm(z(2), z(3)), r"gamma must have one value per .*\(3\)"),
        (lambda: z(2, 3).layer_norm(z(3), z(3), -1), "epsilon must be non-negative"),
        (lambda: z(2, 3).group_norm(z(3), z(3), 2), "C a multiple of groups"),
        (lambda: z(2, 3).group_norm(z(3), z(3), 0), "groups must be at least 1, got 0"),
        (lambda: z(2, 3).batch_norm2d(*[z(3)] * 4), "batch_norm2d expects NCHW input"),
        (lambda: z(2, 3, 1, 1).batch_norm2d(*[z(3)] * 3, z(2)), "running_var must have"),
        (lambda: z(1, 2, 3, 3).conv2d(z(1, 3, 1, 1)), "expects input with 3 channels"),
        (lambda: z(1, 2, 3, 3).conv2d(z(3, 1, 1, 1), groups=2), "O a multiple of groups"),
        (lambda: z(1, 1, 3, 3).conv2d(z(1, 1, 2, 2), dilation=3), "conv2d output would be empty"),
        (lambda: z(1, 1, 3, 3).conv2d(z(1, 1, 2, 2), stride=0), "stride must be at least 1"),
        (lambda: z(1, 1, 3, 3).conv2d(z(1, 1, 2, 2), padding=-1), "padding must be at least 0"),
        (lambda: z(1, 1, 3, 3).max_pool2d((2, 4)), "max_pool2d output would be empty"),
        (lambda: z(1, 3, 3).max_pool2d(2), "max_pool2d expects NCHW input"),
        (lambda: rt.SmoothL1Loss(-1), "beta must be non-negative"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("index", [-1, 3, -100])
def test_indices_out_of_range_are_refused(index):
    """-100 is the target that torch would skip."""
    with pytest.raises(IndexError, match=rf"targets must be in \[0, 3\), got {index}"):
        z(2, 3).cross_entropy(Tensor.of([0, index]))
    with pytest.raises(IndexError, match=r"indices must be in \[0, 3\)"):
        Tensor.of([0, index]).embedding(z(3, 2))


@pytest.mark.parametrize(
    "call",
    [
        lambda: z(2) + np.zeros(2),
        lambda: np.zeros(2) + z(2),
        lambda: z(2).mse(None),
        lambda: z(2).conv2d(z(2).to_torch()),
        lambda: rt.MSELoss()(np.zeros(2), z(2)),
    ],
)
def test_operands_must_be_tensors(call):
    with pytest.raises(TypeError, match="must be of type Tensor, got"):
        call()


def test_a_smooth_l1_beta_that_rounds_to_zero_gives_l1():
    prediction = Tensor.of([0, 2], requires_grad=True)
    loss = prediction.smooth_l1_loss(Tensor.zeros(2), 1e-50)
    loss.backward()
    assert (loss.item(), prediction.grad().tolist()) == (1, [0, 0.5])
