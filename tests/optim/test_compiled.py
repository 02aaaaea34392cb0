"""backend="compiled" on generated code, and when it compiles."""

import pytest
import torch
from torch._dynamo.utils import counters
from torch.testing._internal.two_tensor import TwoTensor

from basalt_npu import CAME
from basalt_npu.optim import engines
from support.came_cases import Float64Came, parameters, relative_error, seeded, train, weights
from support.engines import without_code_generation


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


@pytest.mark.parametrize("shape", [(3, 40, 50), pytest.param((3, 9, 700), marks=pytest.mark.long)])
def test_generated_code_reaches_the_columns_after_the_last_whole_run_of_int8(shape):
    (param,) = weights([shape], scale=0.0)
    optimizer = CAME([param], 1e-3, momentum_dtype="int8", backend="compiled")
    reference = Float64Came(param, 1e-3)
    for step in range(3):
        train(optimizer, [step])
        reference.step(param.grad)
    assert relative_error(param, reference.param) < 0.02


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
