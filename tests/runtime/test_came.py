"""The options of the runtime's CAME, and how checkpoints carry them."""

import numpy as np
import pytest
import torch

import basalt_npu
from basalt_npu import runtime as rt
from basalt_npu.runtime import Checkpoint, ModelFormatException, Tensor
from support import runtime_reference as ref

OPTIONS = {
    "bias_correction": {"bias_correction": True},
    "auto": {"factoring": "auto"},
    "bfloat16 by name": {"momentum_dtype": "bfloat16", "factoring": "auto"},
    "int8": {"momentum_dtype": torch.int8},
    "all": {
        "bias_correction": True,
        "stochastic_rounding": True,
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
    torch.manual_seed(0)
    peer = basalt_npu.CAME(twins, 0.01, weight_decay=0.1, **options)
    torch.manual_seed(0)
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
    assert files[0] == files[1]


def test_int8_momentum_is_stored_as_codes_and_scales(path):
    entries = ref.parse_checkpoint(Run(momentum_dtype="int8").take_steps([0]).save(path))[1]
    plain = ref.parse_checkpoint(Run().take_steps([0]).save(path))[1]
    codes = np.reshape(entries[f"{PREFIX}exp_avg/tensors.1"], (16, 260))
    scales = np.reshape(entries[f"{PREFIX}exp_avg_scale/tensors.1"], (16, 2)).repeat([256, 4], 1)
    want = np.reshape(plain[f"{PREFIX}exp_avg/tensors.1"], (16, 260))
    assert np.all(np.abs(codes * scales - want) <= scales)
    assert not any(name.startswith(f"{PREFIX}options/") for name in plain)


def test_a_file_without_options_leaves_them_and_has_its_momentum_converted(path):
    options = {"momentum_dtype": "int8", "bias_correction": True}
    Run().take_steps(range(3)).save(path)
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
        ("options/rounding_seed", None, ValueError, "lacks it"),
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
