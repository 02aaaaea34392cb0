"""What only a real GPU can show. Each of these is skipped on a machine without one."""

import copy
import math
from unittest import mock

import pytest
import torch

from basalt_npu import CAME
from support.came_cases import (
    assert_identical,
    give_gradients,
    parameters,
    random,
    relative_error,
    snapshot,
    train,
    weights,
)

pytestmark = pytest.mark.usefixtures("card")
SHAPES = [(600, 2100), (512, 768), (16, 768), (5000,), (64, 32, 3, 3)]
OPTIONS = {"weight_decay": 0.1, "bias_correction": True, "momentum_dtype": "int8"}


def optimizer_of(lr=1e-3, **options):
    return CAME(weights(SHAPES, torch.bfloat16, 0.02), lr, **OPTIONS, **options)


def test_auto_takes_the_engine():
    assert {row.engine for row in optimizer_of().explain()} == {"triton"}


def test_results_repeat_bit_for_bit():
    want = snapshot(train(optimizer_of(), 5))
    for _ in range(20):  # A missing barrier would show only now and then.
        assert_identical(snapshot(train(optimizer_of(), 5)), want)


def test_a_later_step_never_waits():
    optimizer = train(optimizer_of(torch.tensor(1e-3)), 1)
    for step in range(1, 4):
        give_gradients(optimizer, step, scale=math.nan if step == 2 else 1.0)
        torch.cuda.set_sync_debug_mode("error")
        try:
            optimizer.step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert optimizer.nonfinite_count == len(SHAPES)


def test_a_host_that_runs_ahead_overwrites_no_steps_inputs():
    def run(is_busy):
        optimizer = train(optimizer_of(), 1)
        grads = [[random(shape, step, torch.bfloat16) for shape in SHAPES] for step in range(9)]
        if is_busy:
            torch.cuda._sleep(10**9)
        for step, each in enumerate(grads):
            optimizer.param_groups[0]["lr"] = 1e-3 * step
            for param, grad in zip(parameters(optimizer), each, strict=True):
                param.grad = grad
            optimizer.step()
        return snapshot(optimizer)

    assert_identical(run(True), run(False))


def test_a_new_size_rate_or_address_compiles_nothing():
    import triton

    train(optimizer_of(), 1)
    with mock.patch.object(triton.knobs.runtime, "jit_post_compile_hook") as compiled:
        shapes = [(4097, 17), (33, 5001), (7,), (9, 5, 5)]
        train(CAME(weights(shapes, torch.bfloat16), 0.5, **OPTIONS), 2)
    compiled.assert_not_called()


def test_a_step_runs_on_the_current_stream():
    optimizer, side = train(optimizer_of(), 1), torch.cuda.Stream()
    grads = [random(shape, 1000 + at, torch.bfloat16) for at, shape in enumerate(SHAPES)]
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.cuda._sleep(10**9)  # On another stream, the step would find the old gradients.
        for param, grad in zip(parameters(optimizer), grads, strict=True):
            param.grad.copy_(grad)
        optimizer.step()
    side.synchronize()
    assert_identical(snapshot(train(optimizer, [2])), snapshot(train(optimizer_of(), 3)))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_one_optimizer_steps_two_gpus():
    params = weights(SHAPES, torch.bfloat16, 0.02)
    params = [p.detach().to(f"cuda:{at % 2}").requires_grad_() for at, p in enumerate(params)]
    optimizer = CAME(params, 1e-3, **OPTIONS)
    for step in range(3):
        for at, param in enumerate(params):
            param.grad = random(param.shape, 1000 * step + at, param.dtype).to(param.device)
        optimizer.step()
    want = parameters(train(optimizer_of(), 3))
    assert_identical([param.cpu() for param in params], [param.cpu() for param in want])


def test_the_state_may_leave_the_device_and_come_back(card):
    optimizer = train(optimizer_of(), 2)
    for place in ("cpu", card):
        for state in optimizer.state.values():
            state.update({key: t.to(place) for key, t in state.items() if torch.is_tensor(t)})
        torch.cuda.empty_cache()
    assert_identical(snapshot(train(optimizer, [2])), snapshot(train(optimizer_of(), 3)))


def captured(optimizer):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        optimizer.step()
    return graph


@pytest.mark.filterwarnings("ignore:CAME.*finite")
def test_replays_equal_eager_steps_and_their_state_resumes():
    replayed, eager = (
        train(optimizer_of(torch.tensor(1e-3), capturable=True), 1) for _ in range(2)
    )
    graph = captured(replayed)
    for step in range(1, 70):  # Past the step that flushes subnormal momentum.
        give_gradients(eager, step)
        if step == 3:
            parameters(eager)[0].grad[0, 0] = math.inf
        for mine, theirs in zip(parameters(replayed), parameters(eager), strict=True):
            mine.grad.copy_(theirs.grad)
        for each in (replayed, eager):
            each.param_groups[0]["lr"].fill_(1e-3 / step)
        graph.replay()
        eager.step()
    assert_identical(snapshot(replayed), snapshot(eager))
    assert replayed.nonfinite_count == 1

    params = [param.detach().clone().requires_grad_() for param in parameters(replayed)]
    resumed = CAME(params, torch.tensor(1.0), capturable=True)
    resumed.load_state_dict(copy.deepcopy(replayed.state_dict()))
    assert_identical(snapshot(train(resumed, [70])), snapshot(train(eager, [70])))


@pytest.mark.parametrize(
    ("options", "steps", "reason"),
    [
        ({"capturable": False}, 1, "capturable=True"),
        ({}, 0, "must come just before it"),
        ({"lr": 1e-3}, 1, "lr must be a tensor"),
        ({"nonfinite": "raise"}, 1, "a replay cannot raise"),
        ({"backend": "torch"}, 1, "the host takes part"),
    ],
)
def test_what_cannot_be_captured_is_refused_with_the_reason(options, steps, reason):
    optimizer = train(
        optimizer_of(**{"lr": torch.tensor(1e-3), "capturable": True} | options), steps
    )
    give_gradients(optimizer, 9)
    with pytest.raises(RuntimeError, match=reason):
        captured(optimizer)


@pytest.mark.parametrize("shape", [(2**31 + 8,), (2**19 + 8, 4096), (2**23 + 8, 16, 16)], ids=str)
def test_a_tensor_past_2_to_the_31_elements(shape):
    """Its gradient repeats a small one's, so it must take that one's step in every part."""
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 36 * 2**30:
        pytest.skip("needs 36 GiB on the GPU")
    small, large = (
        torch.zeros(each, dtype=torch.float16, requires_grad=True)
        for each in ((8, *shape[1:]), shape)
    )
    small.grad = random(small.shape, 0, torch.float16)
    large.grad = small.grad.expand(shape[0] // 8, *small.shape).reshape(shape)
    for param, backend in ((small, "torch"), (large, "triton")):
        CAME([param], 1e-2, stochastic_rounding=False, backend=backend).step()
    for start in (0, shape[0] // 16 * 8, shape[0] - 8):
        assert relative_error(large[start : start + 8], small) < 1e-3
