"""backend="compiled" on generated code, and when it compiles."""

import itertools

import pytest
import torch
from torch._dynamo.utils import counters
from torch.testing._internal.two_tensor import TwoTensor

from basalt_npu import CAME
from basalt_npu.optim import engines
from support.came_cases import Float64Came, parameters, relative_error, seeded, train, weights
from support.engines import without_code_generation

# Each kind gets code of its own in each format, and the compiler's faults differ between them.
KINDS = {
    "matrix": [(70, 300)],
    "matrices": 3 * [(40, 300)],
    "short rows": 3 * [(90, 50)],
    "filters": [(12, 10, 3, 3)],
    "stacks": 2 * [(3, 40, 50)],
    "columns": 2 * [(5000, 1)],
    "vector": [(300,)],
    "vectors": [(700,), (1000,), (600,)],
    "pieces": [(2100, 2100)],
    "pieces of a vector": [(2**23 + 5,)],
}
F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
EVERY_KIND_AND_FORMAT = [
    pytest.param(*case, marks=[] if case == ("vectors", BF16, BF16) else [pytest.mark.long])
    for case in itertools.product(KINDS, [F32, F16, BF16], [F32, BF16, torch.int8])
]


def test_generated_code_follows_float64():
    options = {"lr": 1e-2, "weight_decay": 0.1, "bias_correction": True}
    optimizer = CAME(
        weights([(70, 300), (33, 33), (50,)], scale=0.1), **options, backend="compiled"
    )
    references = [Float64Came(param, **options) for param in parameters(optimizer)]
    for step in range(3):
        for param, reference in zip(parameters(train(optimizer, [step])), references, strict=True):
            reference.step(param.grad)
            assert relative_error(param, reference.param) < 1e-6


def test_generated_code_reaches_the_columns_after_the_last_whole_run_of_int8():
    (param,) = weights([(3, 40, 50)], scale=0.0)
    optimizer = CAME([param], 1e-3, momentum_dtype="int8", backend="compiled")
    reference = Float64Came(param, 1e-3)
    for step in range(3):
        train(optimizer, [step])
        reference.step(param.grad)
    assert relative_error(param, reference.param) < 0.02


@pytest.mark.parametrize(("kind", "dtype", "momentum_dtype"), EVERY_KIND_AND_FORMAT, ids=str)
def test_generated_code_steps_as_the_eager_engine_does(kind, dtype, momentum_dtype):
    def run(backend):
        options = {"stochastic_rounding": True, "momentum_dtype": momentum_dtype}
        params = weights(KINDS[kind], dtype, scale=0.0)
        return parameters(train(seeded(params, 1e-2, backend=backend, **options), 3))

    for got, want in zip(run("compiled"), run("torch"), strict=True):
        assert relative_error(got, want) < (1e-5 if dtype == momentum_dtype == F32 else 1e-3)


@pytest.mark.long
def test_generated_code_rounds_as_the_eager_engine_does():
    def run(backend):
        options = {"stochastic_rounding": True, "momentum_dtype": "int8", "backend": backend}
        optimizer = seeded(weights([(70, 300)], torch.bfloat16, 1.0), 1e-3, **options)
        (param,) = parameters(train(optimizer, 2))
        return param, optimizer.state[param]["exp_avg"]

    for got, want in zip(run("compiled"), run("torch"), strict=True):
        # Their sums differ in the last bits, which tips the rounding of a few elements.
        assert (got != want).float().mean() < 0.002


def test_no_schedule_step_count_address_or_size_recompiles():
    def graphs_after(shapes, steps, **options):
        optimizer = CAME(weights(shapes), 1e-3, bias_correction=True, backend="compiled", **options)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=100)
        for step in range(steps):
            train(optimizer, [step])
            schedule.step()
        return counters["stats"]["unique_graphs"]

    with without_code_generation():
        first = graphs_after([(20, 20), (9,)], 1)
        assert first > 0
        assert graphs_after([(20, 20), (9,)], 70, weight_decay=0.1, maximize=True) == first
        shapes = [(3 + 7 * n, 400 - 9 * n) for n in range(40)] + [(100,), (1000,), (10_000,)]
        assert graphs_after(shapes, 2) == first


@pytest.mark.parametrize(("subclassed", "engine"), [(False, "cpu"), (True, "compiled")])
def test_fused_asks_for_it_where_no_native_engine_serves(monkeypatch, subclassed, engine):
    offered, load = [], engines.load
    monkeypatch.setattr(
        engines,
        "load",
        lambda name: offered.append(name) or load(name.replace("compiled", "torch")),
    )
    param = TwoTensor(torch.zeros(4, 4), torch.zeros(4, 4)) if subclassed else torch.zeros(4, 4)
    train(CAME([param.requires_grad_()], 1e-3, fused=True), 1)
    assert offered[-1] == engine
