"""What the torch engine costs on any device, and its paths for batches and for large tensors."""

from unittest import mock

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from basalt_npu import CAME
from basalt_npu.optim.engines.eager import pieces
from dispatcher import Costs
from shapes import gpt2_small, lora, resnet18
from support.came_cases import (
    Float64Came,
    assert_identical,
    parameters,
    relative_error,
    snapshot,
    train,
    weights,
)

NARROW = {"momentum_dtype": "int8", "stochastic_rounding": True, "nonfinite": "skip"}


def second_axis_last(tensor):
    """The same values, transposed in memory if a matrix, and channels-last if a convolution."""
    if tensor.dim() < 2:
        return tensor
    axis = min(1, tensor.dim() - 2)
    return tensor.detach().movedim(axis, -1).contiguous().movedim(-1, axis).requires_grad_()


def costs(shapes, dtype=torch.float32, device="meta", lr=1e-3, arrange=torch.detach, **options):
    params = [arrange(torch.zeros(s, dtype=dtype, device=device)).requires_grad_() for s in shapes]
    for param in params:
        param.grad = torch.ones_like(param)
    optimizer = CAME(params, lr, weight_decay=0.1, backend="torch", **options)
    optimizer.step()
    with Costs() as counted:
        optimizer.step()
    return counted


def test_calls_and_bytes():
    """These include finding the tensors to skip. came-pytorch makes 4,400 calls on GPT-2."""
    assert costs(lora()).calls <= 400
    assert costs([shape for shape in resnet18() if len(shape) > 1]).calls <= 1200
    assert costs([(size,) for size in range(1, 401)]).calls <= 200
    gpt2 = costs(gpt2_small())
    assert gpt2.calls <= 4400
    assert gpt2.bytes <= 102 * sum(torch.Size(shape).numel() for shape in gpt2_small())


@pytest.mark.parametrize(("mode", "waits"), [("propagate", 0), ("skip", 1), ("raise", 1)])
def test_waits(mode, waits):
    assert (
        costs(100 * [(4, 9), (9, 4), (5,), (2, 3, 3)], device="cpu", nonfinite=mode).waits == waits
    )


def test_a_rate_on_the_device_is_not_read():
    # Reading a meta tensor would raise.
    lr = torch.tensor([1e-3], device="meta")
    assert costs([(4, 9), (5,)], lr=lr, bias_correction=True).waits == 0


def test_a_float64_weight_decays_by_a_devices_rate_in_float64():
    (param,) = weights([(4, 9)], torch.float64, 1.0)
    want, param.grad = param.detach() * (1 - 2.0**-30), torch.zeros_like(param)
    optimizer = CAME([param], torch.tensor(2.0**-10), weight_decay=2.0**-20, backend="torch")
    # A rate that cannot be read stays a tensor, as one on a device does.
    with mock.patch("basalt_npu.optim._options.has_values", return_value=False):
        optimizer.step()
    assert_identical(param, want)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_nothing_waits_for_a_gpu_if_nan_is_let_in():
    params = [torch.ones(shape, device="cuda") for shape in [(4, 9), (5,)]]
    optimizer = CAME(params, 1e-3, nonfinite="propagate", backend="torch")
    for param in params:
        param.grad = torch.ones_like(param)
    torch.cuda.set_sync_debug_mode("error")
    try:
        optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all((param < 1).all() for param in params)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_rounding_uses_no_operator_that_leaves_an_npus_ai_cores(dtype):
    names = set()

    class Names(Costs):
        def __torch_dispatch__(self, function, *rest, **more):
            names.add(function.__name__)
            return super().__torch_dispatch__(function, *rest, **more)

    with Names():
        train(CAME(weights([(64, 300), (9,)], dtype), 1e-3, **NARROW, backend="torch"), 1)
    assert any("bitwise_and" in name for name in names)
    assert not [name for name in names if "shift" in name or "copysign" in name]


def test_fake_tensors_may_name_a_device_that_is_not_there():
    with FakeTensorMode():
        param = torch.empty(4, 9, device="cuda")
        param.grad = torch.empty_like(param)
        (route,) = CAME([param], 1e-3).explain()
    assert route.engine == "torch"


class CostsOfWriting(Costs):
    """Also notes the peak at the first write to any of some tensors."""

    def __init__(self, tensors):
        super().__init__()
        self.storages, self.peak_before = [t.untyped_storage() for t in tensors], None

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if self.peak_before is None and function._schema.is_mutable:
            targets = args[0] if isinstance(args[0], list) else args[:1]
            if any(target.untyped_storage() in self.storages for target in targets):
                self.peak_before = self.peak
        return super().__torch_dispatch__(function, types, args, kwargs)


@pytest.mark.parametrize("shape", [(50257, 768), (65, 700, 700), (2**25 + 1,)], ids=str)
@pytest.mark.parametrize(("dtype", "options"), [(torch.float32, {}), (torch.float16, NARROW)])
def test_a_tensor_in_pieces_needs_no_more_memory_once_it_is_written(shape, dtype, options):
    param = torch.empty(shape, dtype=dtype, device="meta")
    param.grad = torch.empty_like(param)
    optimizer = CAME([param], 1e-3, weight_decay=0.1, **options)
    optimizer.step()
    with CostsOfWriting([param, *filter(torch.is_tensor, optimizer.state[param].values())]) as seen:
        optimizer.step()
    assert seen.peak == seen.peak_before


LARGE = [
    [(2100, 2100)], [(16000, 257)], [(2**22,)], [(2048, 2048, 1, 1)], [(8192, 8192)], [(2**25,)],
    [(3, 4000, 4000)], [(2048, 1024, 3, 3)], 20 * [(1024, 1024)], 20 * [(2**20 - 1,)],
    20 * [(512, 512, 1, 1)], [(2**24, 1)], [(1, 2**24)], [(3, 2**23)], [(5, 2**22, 2)],
]  # fmt: skip


@pytest.mark.parametrize(
    ("shapes", "dtype", "options"),
    [(shapes, torch.float32, {}) for shapes in LARGE]
    + [(shapes, torch.float16, NARROW) for shapes in LARGE[:4]]
    + [pytest.param(shapes, torch.float16, NARROW, marks=pytest.mark.long) for shapes in LARGE[4:]],
    ids=lambda value: f"{len(value)}x{value[0]}" if isinstance(value, list) else None,
)
def test_temporaries(shapes, dtype, options):
    for arrange in (torch.detach, second_axis_last):
        peak = costs(shapes, dtype, arrange=arrange, **options).peak
        assert 0 < peak <= max(2**27, 8 * torch.Size(shapes[0]).numel())


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(pieces, "MOST_FLOATS", 1000)


IN_PIECES = [
    (67, 300),
    (2, 50, 90),
    (9, 30, 20),
    (1, 5000),
    (3001,),
    (3, 2000),
    (2000, 1),
    (70, 8, 3, 3),
]


@pytest.mark.usefixtures("small_pieces")
@pytest.mark.parametrize("arrange", [lambda tensor: tensor, second_axis_last])
def test_tensors_in_pieces_follow_float64(arrange):
    options = {"lr": 1e-2, "weight_decay": 0.1, "clip_threshold": 0.5}
    params = map(arrange, weights(IN_PIECES, scale=0.1))
    optimizer = CAME(params, **options, nonfinite="raise", backend="torch")
    references = [Float64Came(param, **options) for param in parameters(optimizer)]
    for step in range(3):
        for param, reference in zip(parameters(train(optimizer, [step])), references, strict=True):
            reference.step(param.grad)
            assert relative_error(param, reference.param) < 1e-6, param.shape


@pytest.mark.usefixtures("small_pieces")
@pytest.mark.parametrize("arrange", [lambda tensor: tensor, second_axis_last])
def test_tensors_in_pieces_take_narrow_formats(arrange):
    params = map(arrange, weights(IN_PIECES, torch.bfloat16))
    narrow = CAME(params, 1e-3, **NARROW, factoring="auto", backend="torch")
    wide = train(CAME(weights(IN_PIECES), 1e-3, factoring="auto"), 5)
    for got, want in zip(parameters(train(narrow, 5)), parameters(wide), strict=True):
        assert relative_error(got, want) < 0.03, got.shape


def test_a_tensor_rounds_alike_in_any_batch():
    def first_of(count):
        params = weights(count * [(64, 64)], torch.bfloat16, 1.0)
        return snapshot(train(CAME(params, 1e-3, **NARROW, backend="torch"), 2))[0]

    assert_identical(first_of(3), first_of(1))
