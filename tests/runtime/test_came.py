"""The options of the runtime's CAME, and how checkpoints carry them."""

from pathlib import Path

import numpy as np
import pytest
import torch

import basalt_npu
from basalt_npu import runtime as rt
from basalt_npu.runtime import Checkpoint, ModelFormatException, Tensor
from support import runtime_reference as ref
from support.runtime_released import INT8_OPTIONS, Int8Run

OPTIONS = {
    "defaults": {},
    "matrix": {"momentum_dtype": "bfloat16", "factoring": "matrix"},
    "bias_correction": {"bias_correction": True},
    "auto": {"factoring": "auto"},
    "bfloat16 by name": {"momentum_dtype": "bfloat16", "factoring": "auto"},
    "int8": {"momentum_dtype": torch.int8},
    "all": {
        "bias_correction": True,
        "momentum_dtype": "int8",
        "factoring": "auto",
    },
}
PREFIX = "__basalt__/optimizer/came/"
# The first two are large enough for int8 momentum, and the second has two scales in each row.
SHAPES = [(64, 64), (16, 260), (4, 2, 3, 3), (5,)]


class Run(rt.Module):
    def __init__(self, order=1, **options):
        self.tensors = [Tensor.of(ref.sample(*shape), requires_grad=True) for shape in SHAPES]
        self.optimizer = rt.CAME(self.tensors[::order], 0.01, weight_decay=0.1, **options)

    def forward(self, input):
        return input

    def take_steps(self, steps):
        for step in steps:
            for tensor in self.tensors:
                tensor.handle.grad = torch.tensor(ref.sample(*tensor.shape, seed=step)).float()
            self.optimizer.step()
        return self

    def save(self, path):
        Checkpoint.save(path, self, self.optimizer)
        return path.read_bytes()

    def restore(self, path):
        Checkpoint.restore(path, self, self.optimizer)
        return self


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.ckpt"


@pytest.mark.parametrize(
    "options", [*OPTIONS.values(), {"backend": "torch"}], ids=[*OPTIONS, "backend"]
)
def test_each_option_gives_the_torch_optimizers_bits(options):
    twins = [torch.tensor(ref.sample(*shape)).float() for shape in SHAPES]
    peer = basalt_npu.CAME(twins, 0.01, weight_decay=0.1, **options)
    run = Run(**options)
    for step in range(3):
        run.take_steps([step])
        for twin, tensor in zip(twins, run.tensors, strict=True):
            twin.grad = tensor.handle.grad
        peer.step()
    np.testing.assert_equal([t.numpy() for t in run.tensors], [twin.numpy() for twin in twins])


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
@pytest.mark.parametrize("stop", [0, 3])
@pytest.mark.parametrize("constructed", [{}, OPTIONS["all"]], ids=["defaults", "all"])
@pytest.mark.filterwarnings("error:CAME. the state")
def test_a_file_brings_its_options_and_resumes_bit_for_bit(options, stop, constructed, path):
    straight = Run(**options).take_steps(range(stop))
    straight.save(path)
    resumed = Run(order=-1, **constructed).take_steps([9]).restore(path)
    files = [run.take_steps(range(stop, 6)).save(path) for run in (straight, resumed)]
    ref.assert_holds_all_of(*files)


def poisoned(run):
    """The first tensor after a step with a NaN in its gradient."""
    run.tensors[0].handle.grad = torch.full(SHAPES[0], torch.nan)
    run.optimizer.step()
    return run.tensors[0]


def test_a_restore_keeps_the_live_safeguards(path):
    lax = {"stochastic_rounding": False, "nonfinite": "propagate"}
    Run(**lax).take_steps([0]).save(path)
    guarded, raising, unguarded = (
        Run(**o).restore(path) for o in ({}, {"nonfinite": "raise"}, lax)
    )
    for run, rounding in ((guarded, 1), (unguarded, 0)):
        entries = ref.parse_checkpoint(run.save(path))[1]
        assert entries[f"{PREFIX}options/stochastic_rounding"] == (0, 0, 0, rounding)
    with pytest.warns(Warning, match="gradient"):
        assert poisoned(guarded).is_finite()
    assert guarded.optimizer.nonfinite_count == 1
    with pytest.raises(FloatingPointError):
        poisoned(raising)
    assert not poisoned(unguarded).is_finite()


def test_the_file_of_de9d9a3_with_a_rounding_seed_resumes(path):
    stored, run = Path(__file__).parent / "data/de9d9a3-came-int8.ckpt", Int8Run()
    Checkpoint.restore(stored, run.model, run.optimizer)
    Checkpoint.save(path, run.model, run.optimizer)
    without_seed = ref.replace_entry(stored.read_bytes(), f"{PREFIX}options/rounding_seed", None)
    ref.assert_holds_all_of(path.read_bytes(), without_seed)
    assert b"rounding_seed" not in path.read_bytes()
    runs = run, Int8Run(**INT8_OPTIONS).train(range(3))
    changes = [one.model.weight.data() - one.train([3]).model.weight.data() for one in runs]
    assert np.linalg.norm(changes[0] - changes[1]) < 0.05 * np.linalg.norm(changes[1])


def test_int8_momentum_is_stored_as_codes_and_scales(path):
    entries = ref.parse_checkpoint(Run(momentum_dtype="int8").take_steps([0]).save(path))[1]
    plain = ref.parse_checkpoint(Run().take_steps([0]).save(path))[1]
    codes = np.reshape(entries[f"{PREFIX}exp_avg/tensors.1"], (16, 260))
    scales = np.reshape(entries[f"{PREFIX}exp_avg_scale/tensors.1"], (16, 2)).repeat([256, 4], 1)
    want = np.reshape(plain[f"{PREFIX}exp_avg/tensors.1"], (16, 260))
    assert np.all(np.abs(codes * scales - want) <= scales)


def test_a_file_without_options_leaves_them_and_has_its_momentum_converted(path):
    options = {"momentum_dtype": "int8", "bias_correction": True}
    data = Run().take_steps(range(3)).save(path)
    for option in ("bias_correction", "stochastic_rounding", "momentum_dtype", "factoring"):
        data = ref.replace_entry(data, f"{PREFIX}options/{option}", None)
    path.write_bytes(data)
    first, wide = Run(**options).restore(path), Run(bias_correction=True).restore(path)
    before = wide.tensors[0].data()
    assert f"{PREFIX}exp_avg_scale/tensors.0".encode() in first.save(path)
    second = Run().restore(path)
    changes = [run.take_steps([3]).tensors[0].data() - before for run in (first, second, wide)]
    np.testing.assert_array_equal(changes[0], changes[1])
    assert 0 < np.linalg.norm(changes[0] - changes[2]) < 0.02 * np.linalg.norm(changes[2])


@pytest.mark.parametrize(
    ("name", "values", "error", "message"),
    [
        ("options/factoring", [0, 0, 0, 3], ModelFormatException, "below 3, got 3"),
        ("options/momentum_dtype", None, ValueError, "lacks it"),
        ("exp_avg/tensors.0", [128] * 4096, ModelFormatException, "from -127 to 127"),
        ("exp_avg/tensors.0", [0.5] * 4096, ModelFormatException, "whole numbers"),
        ("exp_avg_scale/tensors.0", [-1] * 64, ModelFormatException, "non-negative"),
        ("exp_avg_scale/tensors.0", None, ValueError, "lacks it"),
    ],
)
def test_a_bad_entry_is_refused_and_changes_nothing(name, values, error, message, path):
    good = Run(**OPTIONS["all"]).take_steps([0]).save(path)
    run = Run().take_steps([1])
    before = run.save(path)
    path.write_bytes(ref.replace_entry(good, PREFIX + name, values))
    with pytest.raises(error, match=message):
        run.restore(path)
    assert run.save(path) == before
