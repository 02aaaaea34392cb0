"""What torch's AdamW accepts as a tensor or as a mode."""

import contextlib
import copy

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import BaseTorchFunctionMode
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.flop_counter import FlopCounterMode

from basalt_npu import CAME
from support.came_cases import (
    assert_identical,
    give_gradients,
    parameters,
    random,
    snapshot,
    train,
    weights,
)
from support.wrapped_tensors import Narrow, Tagged, Wrapper

SHAPES = [(64, 72), (7,), (), (8, 4, 3, 3)]
EVERY_OPTION = {
    "bias_correction": True,
    "momentum_dtype": "int8",
    "factoring": "auto",
    "stochastic_rounding": True,
    "nonfinite": "raise",
    "weight_decay": 0.1,
}
options = pytest.mark.parametrize("options", [{}, EVERY_OPTION], ids=["defaults", "every option"])
backends = pytest.mark.parametrize("backend", ["auto", "torch"])


def values(tensor):
    return torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach())


@options
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("wrap_param", "wrap_grad", "engine"),
    [
        (Wrapper, torch.clone, "torch"),
        (Narrow, torch.clone, "torch"),
        (torch.clone, Wrapper, "torch"),
        (*2 * [lambda tensor: TwoTensor(tensor, tensor.clone())], "torch"),
        (*2 * [lambda tensor: tensor.as_subclass(Tagged)], "cpu"),
    ],
    ids=["float8", "int8", "gradient", "both", "tagged"],
)
def test_a_subclass_steps_and_resumes_as_its_values_do(
    wrap_param, wrap_grad, engine, dtype, options
):
    plain = CAME(weights(SHAPES, dtype, 0.1), 1e-2, backend=engine, **options)
    params = [nn.Parameter(wrap_param(param.detach().clone())) for param in parameters(plain)]
    optimizer = CAME(params, 1e-2, **options)
    for step in range(3):
        for param, twin in zip(params, parameters(train(plain, [step])), strict=True):
            param.grad = wrap_grad(twin.grad)
        optimizer.step()
        optimizer.load_state_dict(optimizer.state_dict())
    assert_identical([values(param) for param in params], parameters(plain))
    assert {type(state["exp_avg"]) for state in optimizer.state.values()} == {torch.Tensor}


def test_a_back_end_that_needs_plain_memory_says_so():
    param = nn.Parameter(Wrapper(torch.ones(4, 4)))
    with pytest.raises(ValueError, match=r"'cpu' needs plain tensors .* Wrapper"):
        train(CAME([param], 1e-3, backend="cpu"), 1)


@backends
@pytest.mark.parametrize(
    "gradient",
    [torch._efficientzerotensor, lambda shape: torch.tensor(2.0).expand(shape)],
    ids=["lazy zeros", "expanded"],
)
def test_a_gradient_without_memory_for_each_element(gradient, backend):
    def run(convert):
        optimizer = train(CAME(weights(SHAPES), 1e-3, backend=backend), 1)
        for param in parameters(optimizer):
            param.grad = convert(gradient(param.shape))
        optimizer.step()
        return snapshot(optimizer)

    assert_identical(run(lambda grad: grad), run(values))


@options
@pytest.mark.parametrize("steps_inside_the_mode", [True, False])
def test_fake_tensors_get_a_state_of_the_real_shapes(options, steps_inside_the_mode):
    def forms(optimizer):
        states = optimizer.state_dict()["state"].values()
        return [{k: v if k == "step" else (v.shape, v.dtype) for k, v in s.items()} for s in states]

    with FakeTensorMode() as mode:
        params = [torch.zeros(shape, dtype=torch.bfloat16, requires_grad=True) for shape in SHAPES]
        optimizer = CAME(params, 1e-3, **options)
        sum(param.sum() for param in params).backward()
    with mode if steps_inside_the_mode else contextlib.nullcontext():
        optimizer.step()
        optimizer.load_state_dict(optimizer.state_dict())
        optimizer.step()
    assert forms(optimizer) == forms(train(CAME(weights(SHAPES), 1e-3, **options), 2))
    assert all(isinstance(state["exp_avg"], FakeTensor) for state in optimizer.state.values())


@contextlib.contextmanager
def deterministic():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


MODES = {
    "inference": torch.inference_mode,
    "autocast": lambda: torch.autocast("cpu", torch.bfloat16),
    "default device": lambda: torch.device("meta"),
    "dispatch mode": lambda: FlopCounterMode(display=False),
    "function mode": BaseTorchFunctionMode,
    "deterministic": deterministic,
}


@options
@backends
@pytest.mark.parametrize("mode", MODES)
def test_a_mode_changes_no_bit_and_may_be_left(mode, backend, options):
    def run(mode):
        params = weights(SHAPES, torch.bfloat16, 0.1)
        with mode():
            optimizer = CAME(params, 1e-2, backend=backend, **options)
        for step in range(0, 4, 2):
            give_gradients(optimizer, step)
            with mode():
                optimizer.load_state_dict(optimizer.state_dict())
                optimizer.step()
            train(optimizer, [step + 1])
        return snapshot(optimizer)

    assert_identical(run(MODES[mode]), run(contextlib.nullcontext))


def test_lazy_modules_may_get_their_shapes_after_the_optimizer_is_made():
    model = nn.Sequential(nn.LazyConv1d(4, 3), nn.LazyBatchNorm1d(), nn.LazyLinear(5))
    optimizer = CAME(model.named_parameters(), 1e-3)
    optimizer.load_state_dict(optimizer.state_dict())
    optimizer.step()
    model(random((2, 3, 8), 0))
    twin = CAME(copy.deepcopy(model).parameters(), 1e-3)
    assert_identical(snapshot(train(optimizer, 2)), snapshot(train(twin, 2)))


def test_a_model_may_be_materialised_and_cast_after_the_optimizer_is_made():
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        model = nn.Linear(5, 4, device="meta")
        optimizer = CAME(model.parameters(), 1e-3)
        model.to_empty(device="cpu").reset_parameters()
        twin = CAME(copy.deepcopy(model).parameters(), 1e-3)
        assert_identical(snapshot(train(optimizer, 2)), snapshot(train(twin, 2)))
        model.bfloat16()
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    assert [state["step"] for state in train(optimizer, 1).state.values()] == [3, 3]


RECORDERS = {
    "make_fx": lambda step: make_fx(step)(torch.ones(1)),
    "make_fx before dispatch": lambda step: make_fx(step, pre_dispatch=True)(torch.ones(1)),
    "make_fx on fakes": lambda step: make_fx(
        step, tracing_mode="fake", _allow_non_fake_inputs=True
    )(torch.ones(1)),
    "jit.trace": lambda step: torch.jit.trace(step, torch.ones(1)),
    "vmap": lambda step: torch.vmap(step)(torch.ones(1)),
    "functionalize": lambda step: torch.func.functionalize(step)(torch.ones(1)),
}


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:`torch.jit")
@backends
@pytest.mark.parametrize("steps_before", [0, 1])
@pytest.mark.parametrize("recorder", RECORDERS)
def test_a_step_is_not_recorded_for_replay(recorder, steps_before, backend):
    optimizer = train(CAME(weights(SHAPES), 1e-3, backend=backend), steps_before)
    give_gradients(optimizer, 0)
    before = snapshot(optimizer)
    with pytest.raises(RuntimeError, match=r"cannot be recorded .* outside the graph"):
        RECORDERS[recorder](lambda x: (optimizer.step(), x + 1)[1])
    assert_identical(snapshot(optimizer), before)


def test_a_step_is_not_captured_in_a_devices_graph(monkeypatch):
    """The meta device stands in for one whose stream is being captured."""
    module = type("Module", (), {"is_current_stream_capturing": staticmethod(lambda: True)})
    param = torch.zeros(4, 4, device="meta", requires_grad=True)
    param.grad = torch.zeros_like(param)
    optimizer = CAME([param], 1e-3)
    optimizer.step()
    monkeypatch.setattr(torch, "meta", module, raising=False)
    with pytest.raises(RuntimeError, match="cannot be recorded by META graph capture"):
        optimizer.step()


def test_torch_compile_runs_the_step_outside_its_graph():
    def run(wrap):
        optimizer = CAME(weights(SHAPES), 1e-3, bias_correction=True)
        step = wrap(lambda: optimizer.step())
        for number in range(3):
            give_gradients(optimizer, number)
            optimizer.param_groups[0]["lr"] *= 2
            step()
        return snapshot(optimizer)

    assert_identical(run(torch.compile(backend="eager")), run(lambda step: step))
