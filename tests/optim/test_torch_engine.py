"""What the torch engine costs on any device, and its paths for batches and for large tensors."""

import pytest
import torch

from basalt_npu import CAME
from basalt_npu.optim.engines import pieces
from dispatcher import Costs
from shapes import gpt2_small, lora, resnet18
from support.came_cases import (
    Float64Came,
    assert_identical,
    parameters,
    relative_error,
    seeded,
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
    assert costs(lora()).calls <= 400
    assert costs([shape for shape in resnet18() if len(shape) > 1]).calls <= 880
    assert costs([(size,) for size in range(1, 401)]).calls <= 150
    gpt2 = costs(gpt2_small())
    assert gpt2.calls <= 3000
    assert gpt2.bytes <= 96 * sum(torch.Size(shape).numel() for shape in gpt2_small())


@pytest.mark.parametrize(("mode", "waits"), [("propagate", 0), ("skip", 1), ("raise", 1)])
def test_waits(mode, waits):
    assert (
        costs(100 * [(4, 9), (9, 4), (5,), (2, 3, 3)], device="cpu", nonfinite=mode).waits == waits
    )


def test_a_rate_on_the_device_is_not_read():
    # Reading a meta tensor would raise.
    lr = torch.tensor([1e-3], device="meta")
    assert costs([(4, 9), (5,)], lr=lr, bias_correction=True).waits == 0


@pytest.mark.parametrize(
    "shapes",
    [
        [(2100, 2100)], [(8192, 8192)], [(16000, 257)], [(2**22,)], [(2**25,)], [(3, 4000, 4000)],
        [(2048, 2048, 1, 1)], [(2048, 1024, 3, 3)], 20 * [(1024, 1024)], 20 * [(2**20 - 1,)],
        20 * [(512, 512, 1, 1)], [(2**24, 1)], [(1, 2**24)], [(3, 2**23)], [(5, 2**22, 2)],
    ],
    ids=lambda shapes: f"{len(shapes)}x{shapes[0]}",
)  # fmt: skip
@pytest.mark.parametrize(("dtype", "options"), [(torch.float32, {}), (torch.float16, NARROW)])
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
    narrow = seeded(params, 1e-3, **NARROW, factoring="auto", backend="torch")
    wide = train(CAME(weights(IN_PIECES), 1e-3, factoring="auto"), 5)
    for got, want in zip(parameters(train(narrow, 5)), parameters(wide), strict=True):
        assert relative_error(got, want) < 0.03, got.shape


def test_a_tensor_rounds_alike_in_any_batch():
    def first_of(count):
        params = weights(count * [(64, 64)], torch.bfloat16, 1.0)
        return snapshot(train(seeded(params, 1e-3, **NARROW, backend="torch"), 2))[0]

    assert_identical(first_of(3), first_of(1))
