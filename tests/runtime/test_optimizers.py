import copy

import came_pytorch
import numpy as np
import pytest
import torch

import basalt_npu
from basalt_npu import runtime as rt
from basalt_npu.runtime import Tensor
from support import runtime_reference as ref

SHAPES = [(5,), (1, 4), (3, 4), (2, 3, 2, 2)]


def give_gradient(tensor, gradient):
    (tensor * Tensor.of(gradient)).backward()


def with_gradient(*gradient):
    tensor = Tensor.parameter(len(gradient))
    give_gradient(tensor, gradient)
    return tensor


def sgd_formula(p, g, state, rate, step):
    return p - rate * (g + 0.1 * p)


def adamw_formula(beta1, beta2, epsilon, decay):
    def formula(p, g, state, rate, step):
        m = state["m"] = beta1 * state.get("m", 0) + (1 - beta1) * g
        v = state["v"] = beta2 * state.get("v", 0) + (1 - beta2) * g * g
        ratio = m / (1 - beta1**step) / (np.sqrt(v / (1 - beta2**step)) + epsilon)
        return p - rate * (ratio + decay * p)

    return formula


class ByTensor(rt.Optimizer):
    """An optimizer as a user would write one, on a tensor's own update."""

    def __init__(self, parameters, update):
        super().__init__(parameters, 1)
        self.update, self.steps = update, 0

    def step(self):
        self.steps += 1
        for tensor in self.parameters:
            self.update(tensor, self.learning_rate, self.steps)


@pytest.mark.parametrize(
    ("make", "formula"),
    [
        (lambda p: rt.SGD(p, 1, weight_decay=0.1), sgd_formula),
        (lambda p: rt.SGD(p + p, 1, weight_decay=0.1), sgd_formula),
        (lambda p: ByTensor(p, lambda t, rate, step: t.sgd(rate, 0.1)), sgd_formula),
        (lambda p: rt.AdamW(p, 1), adamw_formula(0.9, 0.999, 1e-8, 0.01)),
        (lambda p: rt.AdamW(p, 1, 0.5, 0.8, 0.1, 0.3), adamw_formula(0.5, 0.8, 0.1, 0.3)),
        (lambda p: rt.Basalt().optimizer("adam", p, 1), adamw_formula(0.9, 0.999, 1e-8, 0)),
        (
            lambda p: ByTensor(p, lambda t, rate, step: t.adam(rate, 0.5, 0.8, 0.1, 0.3, step)),
            adamw_formula(0.5, 0.8, 0.1, 0.3),
        ),
    ],
)
def test_steps_follow_the_formula(make, formula):
    """Step 3 has no backward, which counts as a zero gradient."""
    arrays, states = [ref.sample(*shape) for shape in SHAPES], [{} for _ in SHAPES]
    tensors = [Tensor.of(array, requires_grad=True) for array in arrays]
    optimizer = make(tensors)
    for step in range(1, 6):
        optimizer.learning_rate = 0.1 / step
        for index, shape in enumerate(SHAPES):
            gradient = ref.sample(*shape, seed=step) * (step != 3)
            if step != 3:
                give_gradient(tensors[index], gradient)
            arrays[index] = formula(arrays[index], gradient, states[index], 0.1 / step, step)
        optimizer.step()
        np.testing.assert_array_equal(tensors[-1].grad(), gradient.ravel())
        optimizer.zero_grad()
    for tensor, array in zip(tensors, arrays, strict=True):
        ref.assert_close(tensor.numpy(), array)


def run_came(make_peer, dtype, **options):
    tensors = [Tensor.of(ref.sample(*shape), requires_grad=True) for shape in SHAPES]
    twins = [torch.tensor(ref.sample(*shape), dtype=dtype) for shape in SHAPES]
    ours, peer = rt.CAME(tensors, 1, **options), make_peer(twins, 1, **options)
    for step in range(1, 6):
        ours.learning_rate = peer.param_groups[0]["lr"] = 0.01 / step
        for tensor, twin in zip(tensors, twins, strict=True):
            twin.grad = torch.tensor(ref.sample(*twin.shape, seed=step) * (step != 3), dtype=dtype)
            if step != 3:
                give_gradient(tensor, twin.grad)
        ours.step()
        ours.zero_grad()
        peer.step()
    return [tensor.numpy() for tensor in tensors], [twin.numpy() for twin in twins]


@pytest.mark.filterwarnings("ignore:CAME. the state will take")
def test_came_follows_came_pytorch_in_float64():
    for got, want in zip(*run_came(came_pytorch.CAME, torch.float64), strict=True):
        ref.assert_close(got, want)


def test_came_is_the_torch_optimizer_bit_for_bit():
    options = {
        "eps": (1e-3, 1e-2),
        "clip_threshold": 0.5,
        "betas": (0.5, 0.6, 0.7),
        "weight_decay": 0.1,
        "momentum_dtype": torch.bfloat16,
        "factoring": "matrix",
        "maximize": True,
    }
    np.testing.assert_equal(*run_came(basalt_npu.CAME, torch.float32, **options))


def test_came_can_skip_a_gradient_that_is_not_finite():
    tensor = Tensor.parameter(2, 2)
    optimizer = rt.CAME([tensor], 0.1, nonfinite="skip")
    (tensor / 0).backward()
    optimizer.step()
    assert (tensor.norm(), optimizer.nonfinite_count) == (0, 1)


@pytest.mark.parametrize("kind", [rt.AdamW, rt.CAME])
def test_a_copied_optimizer_steps_the_copied_parameters(kind):
    optimizer = kind([with_gradient(1, 2)], 0.1)
    optimizer.step()
    twin = copy.deepcopy(optimizer)
    optimizer.step()
    twin.step()
    np.testing.assert_array_equal(twin.parameters[0], optimizer.parameters[0])


def test_step_count_sets_the_bias_correction():
    tensor = with_gradient(2)
    optimizer = rt.AdamW([tensor], 0.1)
    optimizer.step_count = 9
    optimizer.step()
    want = adamw_formula(0.9, 0.999, 1e-8, 0.01)(np.zeros(1), 2, {}, 0.1, 10)
    ref.assert_close(tensor.data(), want)
    assert optimizer.step_count == 10


def test_the_smallest_epsilon_leaves_a_parameter_without_gradient_finite():
    tensor = Tensor.parameter(40)
    rt.AdamW([tensor], 0.1, epsilon=np.nextafter(2.0**-150, 1)).step()
    assert tensor.norm() == 0


def test_adam_at_step_zero_does_nothing():
    tensor = with_gradient(2)
    tensor.adam(0.1, 0.9, 0.999, 1e-8, 0, step=0)
    assert tensor.item() == 0


@pytest.mark.parametrize("kind", ["sgd", "adamw", "came"])
def test_a_graph_from_before_the_step_is_refused(kind):
    tensor = Tensor.of([[1, 2]], requires_grad=True)
    square = tensor * tensor
    square.backward()
    rt.Basalt().optimizer(kind, [tensor], 0.1).step()
    with pytest.raises(RuntimeError, match="after the forward pass, such as an optimizer's step"):
        square.backward()


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.weight.fill(1),
        lambda layer: layer.weight.set_data([1]),
        lambda layer: layer.weight.randomize(1),
        lambda layer: layer.weight.sgd(0.1),
        lambda layer: layer.weight.adam(0.1, 0.9, 0.9, 1e-8, 0, 1),
        lambda layer: layer.load_state_dict(layer.state_dict()),
        lambda layer: rt.copy_weights(torch.nn.Linear(1, 1), layer),
    ],
)
def test_a_graph_from_before_any_other_change_is_refused(change):
    layer = rt.Linear(1, 1)
    output = layer(Tensor.parameter(1, 1))
    change(layer)
    with pytest.raises(
        RuntimeError, match="backward cannot finish, because a tensor that it needs"
    ):
        rt.Graph().backward(output)


def test_a_torch_parameter_that_is_wrapped_twice_is_updated_once():
    source = torch.ones(1, requires_grad=True)
    source.backward()
    rt.SGD([Tensor.from_torch(source), Tensor.from_torch(source)], 0.25).step()
    assert source.item() == 0.75


def test_one_tensor_is_no_list_of_parameters():
    with pytest.raises(TypeError, match="a list of tensors, got one Tensor"):
        rt.SGD(Tensor.zeros(2, 2), 1)


@pytest.mark.parametrize("kind", [rt.SGD, rt.AdamW, rt.CAME])
def test_a_closed_parameter_stops_the_step_before_any_change(kind):
    tensors = [with_gradient(1), with_gradient(1)]
    optimizer = kind(tensors, 0.1)
    tensors[1].close()
    with pytest.raises(RuntimeError, match="closed"):
        optimizer.step()
    assert tensors[0].item() == 0


@pytest.mark.parametrize("method", ["clip_grad_norm", "clip_grad_value"])
@pytest.mark.parametrize("unit", [1, 2.0**-20, 2.0**100])
def test_clipping_scales_by_the_joint_norm(method, unit):
    tensors = [with_gradient(3 * unit, -4 * unit), with_gradient(12 * unit), Tensor.parameter(1)]
    clip = getattr(rt.SGD(tensors, 1), method)
    assert clip(13 * unit) == clip(2 * unit) == 13 * unit
    got = np.concatenate([tensor.grad() for tensor in tensors])
    want = np.array([3, -4, 12, 0]) * unit * 2 * unit / (13 * unit + 1e-6)
    np.testing.assert_allclose(got, want, rtol=2e-7)


def test_clipping_reports_an_infinite_norm_and_spreads_no_nan():
    sound, broken = with_gradient(3), Tensor.parameter(1)
    (broken / 0).backward()
    assert rt.SGD([sound, broken], 1).clip_grad_norm(1) == np.inf
    assert sound.grad().tolist() == [3]


def test_clamp_grad_acts_on_each_element():
    tensor = with_gradient(-3, 0.5, 3)
    rt.SGD([tensor], 1).clamp_grad(1)
    assert tensor.grad().tolist() == [-1, 0.5, 1]


def test_accumulation_sums_then_steps_and_zeroes():
    tensor = Tensor.parameter(1)
    optimizer, seen = rt.SGD([tensor], 1), []
    for gradient, steps in [(1, 3), (2, 3), (4, 3), (8, 3), (16, 1)]:
        give_gradient(tensor, [gradient])
        seen.append((optimizer.step_accumulated(steps), tensor.item()))
    assert seen == [(False, 0), (False, 0), (True, -7), (False, -7), (True, -31)]


def sgd():
    return rt.SGD([Tensor.parameter(1)], 1)


def test_step_lr_ignores_later_changes_to_the_rate():
    optimizer = sgd()
    scheduler = rt.StepLR(optimizer, 2, 0.5)
    optimizer.learning_rate = 7
    assert (scheduler.current_learning_rate, scheduler.current_step) == (7, 0)
    assert [scheduler.step() for _ in range(5)] == [1, 0.5, 0.5, 0.25, 0.25]
    assert (optimizer.learning_rate, scheduler.current_step) == (0.25, 5)


@pytest.mark.parametrize("floor", [0, 0.2, 3])
def test_cosine_stays_at_its_floor(floor):
    scheduler = rt.CosineAnnealingLR(sgd(), 3, floor)
    rates = [scheduler.step() for _ in range(5)]
    assert rates[:2] == pytest.approx([0.75 + 0.25 * floor, 0.25 + 0.75 * floor])
    assert (rates[2:], scheduler.current_step) == ([floor] * 3, 5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p: rt.SGD([], 1), "at least one tensor"),
        (lambda p: rt.SGD(p, 0), "learning_rate must be positive, got 0"),
        (lambda p: rt.CAME(p, np.nan), "learning_rate must be finite"),
        (lambda p: rt.CAME(p, 1, betas=(1, 0, 0)), r"betas\[0\]"),
        (lambda p: rt.SGD(p, 1, -1), "weight_decay must be non-negative"),
        (lambda p: rt.SGD([p[0].relu()], 1), r"parameters\[0\] must be a parameter"),
        (lambda p: rt.AdamW([Tensor.from_torch(torch.zeros(4)[::2])], 1), "must be contiguous"),
        (lambda p: rt.AdamW(p, 1, beta2=1), r"beta2 must be in \[0, 1\)"),
        (lambda p: rt.AdamW(p, 1, epsilon=0), "epsilon must be positive"),
        (lambda p: rt.AdamW(p, 1, epsilon=1e-50), "epsilon must be positive in float32"),
        (lambda p: p[0].adam(1, 0.9, 0.9, 2.0**-150, 0, 1), "which rounds to 0"),
        (lambda p: rt.SGD(p, 1e-50), "learning_rate must be positive in float32"),
        (lambda p: setattr(rt.AdamW(p, 1), "step_count", -1), "step_count must be at least 0"),
        (lambda p: setattr(sgd(), "learning_rate", -1), "learning_rate must be non-negative"),
        (lambda p: p[0].adam(1, 0.9, 0.9, 1, 0, -1), "step must be at least 0"),
        (lambda p: sgd().step_accumulated(0), "accumulation_steps must be at least 1"),
        (lambda p: sgd().clip_grad_norm(-1), "max_norm must be non-negative"),
        (lambda p: sgd().clip_grad_value(0), "clip_value must be positive"),
        (lambda p: rt.StepLR(sgd(), 0, 1), "step_size must be at least 1"),
        (lambda p: rt.StepLR(sgd(), 1, 0), "gamma must be positive"),
        (lambda p: rt.CosineAnnealingLR(sgd(), 0), "t_max must be at least 1"),
        (lambda p: rt.CosineAnnealingLR(sgd(), 1, -1), "eta_min must be non-negative"),
        (lambda p: rt.Basalt().optimizer("lion", p, 1), "kind must be"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call([Tensor.parameter(1)])
