"""The whole step's kernel on the emulator, at the edges of its own ways of cutting the work.

What every engine must do is in tests/optim and tests/distributed, which run this one too.
"""

import dataclasses
import math
import sys
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import basalt_sim
from basalt_npu import CAME
from basalt_npu._verify.trials import HOST, Trial
from basalt_npu.optim import engines
from basalt_npu.optim._options import Numbers
from basalt_npu.optim._phases import Phase
from basalt_npu.optim.engines._protocol import Gradients
from basalt_npu.optim.engines.ascend.emulated import EmulatedEngine
from basalt_npu.optim.engines.ascend.table import Spread
from basalt_npu.optim.engines.ascend.trials import KernelTrial
from basalt_sim.conformance.verdicts import judge
from basalt_sim.emulator import plan_step
from support.came_cases import (
    DTYPES,
    Float64Came,
    assert_identical,
    give_gradients,
    parameters,
    random,
    snapshot,
    train,
    weights,
)

# On either side of what fits one core, of one block, of one repeat, of the widest strided call and
# of one panel; with one block and several, with more than one chunk of rows or of columns, and
# with one stack and several.
EDGES = [
    (4096,), (4097,), (13_000,), (12, 1024), (13, 1024), (1, 1025), (768, 16), (769, 1), (191, 63),
    (96, 65), (260, 64), (2100, 17), (1030, 130), (110, 513), (5, 1984), (100, 2049), (7, 4096),
    (3, 4097), (97, 8300), (3, 150, 333), (2, 2, 4200), (70, 1, 9), (1025, 8), (900, 32), (700, 33),
    (501, 3, 3), (2500, 1, 1), (33, 16, 16), (9, 40, 24), (70, 9, 1), (3, 64, 64), (5, 20, 100),
]  # fmt: skip
# One for each path: a vector and a stack in one pass and in two, a matrix in blocks and in panels.
PATHS = [(50,), (9000,), (20, 70), (700, 3, 3), (2, 300, 130), (9, 4200)]
ALL_PHASES = (min(Phase), max(Phase))

pytestmark = pytest.mark.filterwarnings("ignore:CAME. skipped")


@pytest.fixture(params=["emulator", "emulator:a2"])
def backend(request):
    return request.param


@pytest.fixture
def programs(monkeypatch):
    """The programs that the emulated engines have made."""
    bind, made = EmulatedEngine.bind, []
    monkeypatch.setattr(EmulatedEngine, "bind", lambda *args: made.append(bind(*args)) or made[-1])
    return made


def assert_close_everywhere(got, want, name):
    error = np.abs(got.detach().double().numpy().ravel() - np.ravel(want)).max()
    assert error <= 1e-5 * np.abs(want).max(), name


def test_every_element_follows_float64(backend, programs):
    options = {"weight_decay": 0.1, "clip_threshold": 0.9}
    optimizer = CAME(weights(EDGES), 1e-3, **options, backend=backend)
    references = [Float64Came(param, 1e-3, **options) for param in parameters(optimizer)]
    for number in range(2):
        train(optimizer, [number])
        for param, reference in zip(parameters(optimizer), references, strict=True):
            reference.step(param.grad)
            assert_close_everywhere(param, reference.param, param.shape)
            for key, want in reference.means.items():
                assert_close_everywhere(optimizer.state[param][key], want, (param.shape, key))

    # All of them ran in the kernel, which did just what a plan without data counts.
    (program,) = programs
    assert program.device.stats == plan_step(EDGES, soc=engines.load(backend).soc).stats


sides = st.integers(1, 40) | st.sampled_from([8, 16, 32, 64, 65, 255, 256, 257, 600, 2049, 4200])
shapes = st.tuples(st.sampled_from([1, 2, 7, 300]), st.integers(1, 3), sides, sides).filter(
    lambda shape: math.prod(shape) < 100_000
)


@given(
    shape=shapes,
    dtype=st.sampled_from(DTYPES),
    momentum=st.sampled_from([torch.float32, torch.bfloat16, torch.int8]),
    factoring=st.sampled_from(["last_two", "matrix"]),
    as_shards=st.booleans(),
    channels_last=st.booleans(),
    cores=st.integers(1, 9),
)
def test_any_tensor_follows_the_torch_engine_however_it_is_spread(
    backend, shape, dtype, momentum, factoring, as_shards, channels_last, cores
):
    trial = KernelTrial(
        "any", dtype, {"momentum_dtype": momentum, "factoring": factoring}, (shape,),
        as_shards=as_shards, channels_last=channels_last and math.prod(shape[2:]) <= 512,
    )  # fmt: skip
    engine = engines.load(backend)
    got, want = trial.run(engine, HOST), trial.run(engines.load("torch"), HOST)
    assert judge(got, want, trial.error_bounds(want)).passed
    # Neither the cores nor the order in memory changes a bit.
    other = EmulatedEngine(engine.soc, Spread(cores, launched_cores=4))
    assert judge(dataclasses.replace(trial, channels_last=False).run(other, HOST), got, None).passed


def test_launches_that_are_replayed_take_the_steps_that_the_host_would(backend):
    """A graph repeats the launches. The gradients and the rate change in place, unseen by the host.

    The steps cross a flush, one is skipped, and each has its own noise and bias correction.
    """
    options = {"momentum_dtype": torch.bfloat16, "bias_correction": True}
    trial = KernelTrial("replay", torch.bfloat16, options, tuple(PATHS), first_count=60)

    def run(replays):
        slots, grads = trial.slots(HOST)
        program = engines.load(backend).bind(slots, len(slots) * [trial.first_count])
        for number in range(6):
            for grad in grads:
                grad.copy_(random(grad.shape, number))
            grads[number].view(-1)[0] = math.nan if number % 2 else 0
            rate = 0.01 * (number + 1)
            if replays and number:
                program.arrays.numbers[0, 0] = rate
                program.device.launch(program.plan.launches)
            else:
                program.load(Gradients.of(grads), [Numbers(rate, bias_correction=True)])
                program.run(*ALL_PHASES)
        return [(slot.param, slot.state) for slot in slots], program.counts(wait=True)

    got, want = run(replays=True), run(replays=False)
    assert_identical(got, want)
    assert got[1].steps.tolist() == 3 * [66, 65]
    assert got[1].skips.tolist() == 3 * [0, 1]


@pytest.mark.parametrize("steps", [0, 1, 999, 2**24 + 1, 2**62])
@pytest.mark.parametrize("shape", PATHS[::2], ids=str)
def test_the_kernel_corrects_the_bias_of_any_count(backend, shape, steps):
    moves = []
    for corrects in (False, True):
        optimizer = train(CAME(weights([shape]), 1e-3, backend=backend), 1)
        (param,), (state,) = parameters(optimizer), optimizer.state.values()
        state["step"], optimizer.param_groups[0]["bias_correction"] = steps, corrects
        param.data.zero_()
        moves.append(parameters(train(optimizer, [1]))[0].detach().double())
    factor = math.sqrt(1 - 0.9999 ** (steps + 1)) if len(shape) > 1 else 1
    want = moves[0] * factor / (1 - 0.9 ** (steps + 1))
    torch.testing.assert_close(moves[1], want, rtol=1e-6, atol=0)


def test_a_slot_without_a_gradient_is_not_touched(backend, programs):
    """The emulated device cannot reach such a slot's memory, so any access would be a fault."""
    optimizer = train(CAME(weights(2 * PATHS), 1e-3, backend=backend), 1)
    before = snapshot(optimizer)
    for param in parameters(optimizer)[: len(PATHS)]:
        param.grad = None
    optimizer.step()
    after = snapshot(optimizer)
    assert_identical(after[: len(PATHS)], before[: len(PATHS)])
    assert [state["step"] for _, state in after] == len(PATHS) * [1] + len(PATHS) * [2]
    assert len(programs) == 1


def test_a_later_step_enters_no_python_function_for_each_tensor():
    def calls(count):
        optimizer = train(CAME(weights(count * [(4, 4)]), 1e-3, backend="emulator"), 2)
        events = []
        sys.setprofile(lambda frame, event, argument: events.append(event))
        try:
            optimizer.step()
        finally:
            sys.setprofile(None)
        return events.count("call")

    assert calls(200) <= calls(100)


def test_groups_of_any_dtypes_and_options_share_their_launches(backend, programs):
    def groups():
        return [
            {"params": weights(PATHS, dtype, 0.1), "lr": lr, "betas": (beta1, 0.99, 0.999)}
            for dtype, lr, beta1 in zip(DTYPES, (1e-3, 1e-2, 3e-2), (0.9, 0.5, 0.7), strict=True)
        ]

    together, apart = CAME(groups(), 1.0, backend=backend), CAME(groups(), 1.0, backend=backend)
    give_gradients(apart, 0)
    train(together, 1)
    (program,) = programs
    assert len(program.plan.launches) == plan_step(PATHS).stats.launches
    for group, want in zip(apart.param_groups, together.param_groups, strict=True):
        CAME([group], 1.0, backend=backend).step()
        assert_identical(group["params"], want["params"])


@pytest.mark.parametrize("poison", ["gradient", "exp_avg_sq", "exp_avg_res_row", "exp_avg_res_col"])
def test_each_path_skips_before_it_writes(backend, poison):
    params = weights(2 * PATHS, scale=1.0)
    optimizer = train(CAME(params, 1e-3, weight_decay=0.1, nonfinite="skip", backend=backend), 1)
    give_gradients(optimizer, 1)
    victims = []
    for index, param in enumerate(params[: len(PATHS)]):
        tensors = {"gradient": param.grad, **optimizer.state[param]}
        if poison in tensors:
            tensors[poison].view(-1)[-1] = math.inf
            victims.append(index)
    before = snapshot(optimizer)
    optimizer.step()
    assert optimizer.nonfinite_count == len(victims) > 0
    for index, (got, old) in enumerate(zip(snapshot(optimizer), before, strict=True)):
        if index in victims:
            assert_identical(got, old)
        else:
            assert not torch.equal(got[0], old[0])


def test_a_row_that_overflows_only_across_panels_is_noticed(backend):
    (param,) = weights([(2, 8192)])
    param.grad = torch.ones_like(param)
    param.grad[0, [0, -1]] = 1.5e19
    optimizer = CAME([param], 1e-3, nonfinite="skip", backend=backend)
    optimizer.step()
    assert optimizer.nonfinite_count == 1


@pytest.mark.parametrize("shape", PATHS[2:], ids=str)
@pytest.mark.parametrize(("large", "small"), [(1e15, 0), (1e15, 1e-20), (1e5, 1e-15), (1e-20, 0)])
def test_blocks_and_panels_stay_exact_beside_idle_rows_and_columns(backend, shape, large, small):
    (param,) = weights([shape])
    param.grad = random(shape, 0, scale=large)
    param.grad[..., 3:, :] = param.grad[..., -1] = 0
    param.grad[..., -1, -1] = small
    reference = Float64Came(param, 1e-3)
    reference.step(param.grad)
    CAME([param], 1e-3, nonfinite="raise", backend=backend).step()
    assert_close_everywhere(param, reference.param, shape)


@pytest.mark.parametrize("factoring", ["last_two", "matrix"])
@pytest.mark.parametrize("which", ["weights", "gradients", "both"])
def test_channels_last_tensors_share_two_more_launches_and_change_no_bit(
    backend, programs, which, factoring
):
    sizes = 2 * [(40, 70, 3, 3), (2, 1001, 3, 3), (6, 3, 7, 7), (4, 5, 2, 3, 3), (9, 20, 5)]

    def run(moves_weights, moves_gradients):
        def laid_out(tensor, moves):
            return tensor.movedim(1, -1).contiguous().movedim(-1, 1) if moves else tensor

        params = [laid_out(random(shape, 0, torch.bfloat16), moves_weights) for shape in sizes]
        optimizer = CAME(params, 1e-2, factoring=factoring, backend=backend)
        for number in range(2):
            for param in params:
                param.grad = laid_out(random(param.shape, number, param.dtype), moves_gradients)
            with torch.profiler.profile() if number else nullcontext() as profile:
                optimizer.step()
        assert not [event for event in profile.events() if "foreach_copy" in event.name]
        return snapshot(optimizer)

    assert_identical(run(which != "gradients", which != "weights"), run(False, False))
    moved, plain = (len(program.plan.launches) for program in programs)
    assert moved <= plain + 2


@pytest.mark.parametrize(
    "param",
    [torch.zeros(9, 9, dtype=torch.float64), torch.zeros(9, 12).T, torch.zeros(2, 600, 3).mT],
    ids=["float64", "transposed", "channels-last with large filters"],
)
def test_other_tensors_step_in_the_kernel_as_copies(backend, programs, param):
    plain = torch.zeros(param.shape)
    (param,) = parameters(train(CAME([param.clone()], 1e-3, backend=backend), 1))
    assert len(programs) == 1
    train(CAME([plain], 1e-3, backend=backend), 1)
    assert_identical(param.float(), plain)


@pytest.mark.parametrize("factoring", ["last_two", "matrix", "auto"])
def test_plan_step_lays_out_a_model_as_the_optimizer_does(programs, factoring):
    sizes = [(64, 32, 3, 3), (3, 40, 50), (64, 64), (63, 64), (600, 7), (5000,)]
    options = {"factoring": factoring, "momentum_dtype": "int8", "stochastic_rounding": True}
    train(
        CAME(weights(sizes, torch.float16), 1e-3, weight_decay=0.1, **options, backend="emulator"),
        1,
    )
    assert programs[0].device.stats == plan_step(sizes, "float16", **options).stats


@pytest.mark.parametrize("ratio", [1e-3, -1e-4, 1e-5])
@pytest.mark.parametrize("shape", [(512, 256), (512, 16, 16)], ids=str)
def test_int8_entries_far_below_their_runs_largest_are_rounded_without_bias(shape, ratio):
    """Each step starts from the same momentum, so its codes are independent draws."""
    trial = Trial("bias", options={"momentum_dtype": torch.int8}, shapes=(shape,))
    (slot,), (grad,) = trial.slots(HOST)
    large = torch.arange(shape[-2])[:, None] % 16 == torch.arange(shape[-1]) % 16
    grad.copy_(torch.where(large, 1.0, ratio))
    program, steps, total = engines.load("emulator").bind([slot], [0]), 20, 0
    for _ in range(steps):
        program.load(Gradients.of([grad]), [Numbers(0.0, beta1=0.0, beta2=0.0)])
        program.run(*ALL_PHASES)
        total += slot.state["exp_avg"][..., ~large].sum().item()
    want = 127 * ratio * steps * grad[..., ~large].numel()
    assert abs(total - want) < 4.5 * math.sqrt(abs(want))


@pytest.mark.parametrize("payload", [0x7FFFFFFF, -1], ids=hex)
@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
@pytest.mark.parametrize("shape", PATHS[::2], ids=str)
def test_the_noise_does_not_carry_out_of_a_nan(backend, shape, dtype, payload):
    options = {"nonfinite": "propagate", "backend": backend}
    optimizer = train(CAME(weights([shape], dtype), 1e-3, **options), 1)
    (state,) = optimizer.state.values()
    state["exp_avg"].view(torch.int32).fill_(payload)
    assert parameters(train(optimizer, [1]))[0].isnan().all()


@pytest.mark.parametrize("lr", [1.0, 1e6])
@pytest.mark.parametrize("shape", PATHS, ids=str)
def test_a_float16_weight_stops_at_the_largest_finite_value(backend, shape, lr):
    sign = (torch.arange(math.prod(shape)) % 2 * 2 - 1).reshape(shape).half()
    param = 65504 * sign
    param.grad = -sign
    CAME([param], lr, backend=backend).step()
    assert torch.equal(param, 65504 * sign)


def test_the_last_sweep_gives_the_bits_of_apply_came_part4():
    """As a shard with no others, a matrix leaves the operator's sums in plain sight."""
    rows, cols, numbers = 130, 300, Numbers(1e-2, weight_decay=0.1)
    (slot,), grads = Trial("part4", shapes=((rows, cols),), as_shards=True).slots(HOST)
    tensors = (slot.param, slot.state["exp_avg_res_row"], slot.state["exp_avg_res_col"])
    old_param, old_r, old_c = (tensor.numpy().copy() for tensor in tensors)
    program = engines.load("emulator").bind([slot], [0])
    program.load(Gradients.of(grads), [numbers])
    program.run(*ALL_PHASES)

    sums = {name: tensor.numpy() for name, tensor in slot.shard.sums.items()}
    correction = np.float32(1 - numbers.beta3) / (1 - np.float32(numbers.beta3))
    finished = [
        (sums[name] + np.float32(count) * np.float32(numbers.residual_eps)) * correction
        for name, count in [("res_rows", cols), ("res_cols", rows), ("res_total", rows * cols)]
    ]
    want = basalt_sim.apply_came_part4(
        old_param, slot.state["exp_avg"].numpy(), old_r, old_c, numbers.weight_decay, numbers.lr,
        numbers.beta3, *finished, sums["res_row_total"],
    )  # fmt: skip
    for got, expected in zip(tensors, want, strict=True):
        np.testing.assert_array_equal(got, expected)
