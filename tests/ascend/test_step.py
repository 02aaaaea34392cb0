"""The whole step's kernel on the emulator, at the edges of its own ways of cutting the work.

What every engine must do is in tests/optim and tests/distributed, which run this one too.
"""

import math
from unittest import mock

import numpy as np
import pytest
import torch

import basalt_sim
from basalt_npu import CAME
from basalt_npu.optim import _options
from basalt_npu.optim.engines import ascend_emulator
from basalt_sim.emulator import plan_step, step
from support.came_cases import (
    DTYPES,
    Float64Came,
    assert_identical,
    give_gradients,
    parameters,
    random,
    seeded,
    snapshot,
    train,
    weights,
)

ENGINES = {"emulator": ascend_emulator.ASCEND_950, "emulator:a2": ascend_emulator.ASCEND_A2}

# On either side of what fits one core, of one repeat, of the widest strided call and of one panel;
# with one block and several, and with more than one chunk of rows or of columns.
EDGES = [
    (4096,), (4097,), (13_000,), (12, 1024), (13, 1024), (1, 1025), (768, 16), (769, 1), (191, 63),
    (96, 65), (260, 64), (2100, 17), (1030, 130), (110, 513), (5, 1984), (100, 2049), (7, 4096),
    (3, 4097), (97, 8300), (3, 150, 333), (2, 2, 4200), (70, 1, 9),
]  # fmt: skip
# One for each path: a vector in one pass and in two, a matrix in one core, in blocks, in panels.
PATHS = [(50,), (9000,), (20, 70), (2, 300, 130), (9, 4200)]


@pytest.fixture(params=ENGINES)
def backend(request):
    return request.param


@pytest.fixture
def devices(backend, monkeypatch):
    """The emulated devices that steps have run on, one for each batch."""
    launcher, made = ENGINES[backend].launcher, []
    load = launcher.load
    monkeypatch.setattr(launcher, "load", lambda *args: made.append(load(*args)) or made[-1])
    return made


def assert_close_everywhere(got, want, name):
    error = np.abs(got.detach().double().numpy().ravel() - np.ravel(want)).max()
    assert error <= 1e-5 * np.abs(want).max(), name


def test_every_element_follows_float64(backend, devices):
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
    planned = plan_step(EDGES, soc=ENGINES[backend].launcher.soc).stats
    assert [device.stats for device in devices] == 2 * [planned]


def test_the_number_of_cores_changes_no_bit(backend, monkeypatch):
    def run(cores):
        monkeypatch.setattr(ENGINES[backend].launcher, "cores", cores)
        params = weights([*PATHS, (1100, 90)], torch.bfloat16, 0.1)
        options = {"stochastic_rounding": True, "momentum_dtype": torch.bfloat16}
        return snapshot(train(seeded(params, 1e-3, **options, backend=backend), 2))

    want = run(1)
    for cores in (5, 72):
        assert_identical(run(cores), want)


def test_groups_of_any_dtypes_and_options_share_their_launches(backend, devices):
    def groups():
        return [
            {"params": weights(PATHS, dtype, 0.1), "lr": lr, "betas": (beta1, 0.99, 0.999)}
            for dtype, lr, beta1 in zip(DTYPES, (1e-3, 1e-2, 3e-2), (0.9, 0.5, 0.7), strict=True)
        ]

    together, apart = CAME(groups(), 1.0, backend=backend), CAME(groups(), 1.0, backend=backend)
    give_gradients(apart, 0)
    train(together, 1)
    (device,) = devices
    assert device.stats.launches == plan_step(PATHS).stats.launches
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


@pytest.mark.parametrize("shape", PATHS[3:], ids=str)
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


def test_overlapping_weights_step_one_after_the_other(backend):
    def run(grouped):
        memory = random(90_000, 0)
        spans = [(0, (200, 200)), (40_000, (50,)), (39_990, (200, 200)), (70_000, (9000,))]
        params = [memory[at : at + math.prod(shape)].view(shape) for at, shape in spans]
        for index, param in enumerate(params):
            param.grad = random(param.shape, index)
        for some in [params] if grouped else [[param] for param in params]:
            CAME(some, 1e-2, weight_decay=1.0, backend=backend).step()
        return memory

    assert_identical(run(grouped=True), run(grouped=False))


@pytest.mark.parametrize(
    ("param", "options"),
    [
        (random((5, 4, 3, 3), 0), {}),
        (random((64, 64), 0), {"momentum_dtype": torch.int8}),
    ],
    ids=["filters", "int8 momentum"],
)
def test_what_the_kernel_declines_goes_to_the_torch_engine(backend, devices, param, options):
    def run(name):
        return snapshot(train(seeded([param.clone()], 1e-3, **options, backend=name), 2))

    assert_identical(run(backend), run("torch"))
    assert not devices


@pytest.mark.parametrize(
    "param",
    [torch.zeros(9, 9, dtype=torch.float64), torch.zeros(9, 12).T],
    ids=["float64", "strided"],
)
def test_other_tensors_step_in_the_kernel_as_copies(backend, devices, param):
    copy = torch.zeros(param.shape)
    param = train(CAME([param.clone()], 1e-3, backend=backend), 1).param_groups[0]["params"][0]
    assert len(devices) == 1
    train(CAME([copy], 1e-3, backend=backend), 1)
    assert_identical(param.float(), copy)


def test_a_rate_on_the_device_is_read_once_for_all_parameters(monkeypatch):
    """Each reading would wait for all work before it."""
    rate, read = mock.MagicMock(), _options.read_options
    rate.__float__.return_value = 1e-3
    want = snapshot(train(CAME(weights(9 * [(4, 4)]), 1e-3, backend="emulator"), 1))
    monkeypatch.setattr(_options, "read_options", lambda group: read(group)._replace(lr=rate))
    got = snapshot(train(CAME(weights(9 * [(4, 4)]), 0.5, backend="emulator"), 1))
    assert_identical(got, want)
    assert rate.__float__.call_count == 1


def test_the_last_sweep_gives_the_bits_of_apply_came_part4():
    """As a shard with no others, a matrix leaves the operator's sums in plain sight."""
    rows, cols, lr, decay, beta3, eps = 130, 300, 1e-2, 0.1, 0.9999, 1e-16
    rng = np.random.default_rng(0)
    param, grad, m = rng.standard_normal((3, rows, cols), np.float32)
    sq_row, sq_col, r, c = (rng.random(n, np.float32) for n in 2 * (rows, cols))
    sums = step.Sums(*(np.zeros(n, np.float32) for n in (2, rows, cols, 1, rows, cols, 1, 1)))
    arrays = step.Addresses(param, grad, m, sq_row, sq_col, r, c)
    old_param, old_r, old_c = param.copy(), r.copy(), c.copy()

    shape = step.Shape(True, 1, rows, cols, rows, cols, rows * cols, *3 * ["float32"])
    addresses = [each._make(array.ctypes.data for array in each) for each in (arrays, sums)]
    plan = step.Plan([step.StepTensor(shape, step.Options(lr, decay), *addresses)], 64)
    workspace = np.empty(plan.workspace_bytes, np.uint8)
    *written, room = [(array.ctypes.data, array.nbytes) for array in (*arrays, *sums, workspace)]
    step.Device("950", 64, plan.table(room[0]), [], written, room).launch(plan.launches)

    correction = np.float32((1 - beta3) / float(np.float32(1) - np.float32(beta3)))
    terms = [(sums.res_rows, cols), (sums.res_cols, rows), (sums.res_total, rows * cols)]
    finished = [(each + np.float32(count * eps)) * correction for each, count in terms]
    want = basalt_sim.apply_came_part4(
        old_param, m, old_r, old_c, decay, lr, beta3, *finished, sums.res_row_total
    )
    for got, expected in zip((param, r, c), want, strict=True):
        np.testing.assert_array_equal(got, expected)
