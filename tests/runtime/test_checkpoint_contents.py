"""A checkpoint holds all that training needs, and goes only into the model that it came from."""

from pathlib import Path

import numpy as np
import pytest

from basalt_npu import runtime as rt
from basalt_npu.runtime import Checkpoint, Linear, Sequential, Tensor
from support import runtime_reference as ref
from support.runtime_released import Ported, PortedRun

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

DATA = Path(__file__).parent / "data"
IMAGES = 5 + ref.sample(4, 2, 2, 2)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.ckpt"


class Gained(Sequential):
    def __init__(self, *modules):
        super().__init__(*modules)
        self.gain = Tensor.parameter(1)


@pytest.mark.parametrize(
    ("saved", "live", "message"),
    [
        (rt.Embedding(4, 6), rt.Embedding(8, 3), r"shape \(8, 3\), got \(4, 6\)"),
        (rt.Conv2d(1, 2, (1, 3)), rt.Conv2d(1, 2, (3, 1)), "'weight' must have shape"),
        (Linear(2, 2), Linear(2, 2, use_bias=False), r"has \['bias'\]"),
        (Sequential(Linear(2, 2), Linear(2, 2)), Sequential(Linear(2, 2)), "has .*layer1"),
        (Sequential(Linear(2, 2)), Gained(Linear(2, 2)), r"lacks \['gain'\]"),
        (Sequential(Linear(2, 2), Linear(2, 2)), Sequential(*[Linear(2, 2)] * 2), "one tensor"),
    ],
    ids=["reshaped", "window", "bias", "layer", "attribute", "tied"],
)
def test_a_file_of_another_model_is_refused(saved, live, message, path):
    Checkpoint.save(path, saved)
    before = live.state_dict()
    with pytest.raises(ValueError, match=message):
        Checkpoint.restore(path, live)
    np.testing.assert_equal(live.state_dict(), before)


def test_a_modules_own_load_state_dict_is_strict_and_gets_checked_shapes(path):
    class Own(rt.Embedding):
        def load_state_dict(self, state, *, strict=False):
            super().load_state_dict(state, strict=strict)

    Checkpoint.save(path, rt.Embedding(4, 6))
    with pytest.raises(ValueError, match="must have shape"):
        Checkpoint.restore(path, Own(8, 3), strict=False)
    Checkpoint(0, 0, 0, 0, {"weight": [1], "other": [2]}).write(path)
    with pytest.raises(ValueError, match=r"has \['other'\]"):
        Checkpoint.restore(path, Own(1, 1))


def test_a_ported_module_and_a_parameter_outside_it_resume_bit_for_bit(path):
    straight, resumed = PortedRun().train(range(3)), PortedRun().train([9])
    Checkpoint.save(path, straight.model, straight.optimizer)
    Checkpoint.restore(path, resumed.model, resumed.optimizer)
    first, second = (run.train(range(3, 5)) for run in (straight, resumed))
    assert first.gain.item() == second.gain.item() != 1
    np.testing.assert_array_equal(*(run.model.eval()(Tensor.of(IMAGES)) for run in (first, second)))
    Checkpoint.restore(path, Ported())  # The module alone, as for inference.


@pytest.mark.parametrize(
    ("outside", "message"),
    [([], r"\['#2'\] by their index, got \[\]"), ([(1,), (1,)], "#3"), ([(1, 1)], "have shape")],
)
def test_other_parameters_outside_the_module_are_refused(outside, message, path):
    def build(shapes):
        model = Linear(1, 1)
        return model, rt.SGD([*model.parameters(), *map(Tensor.parameter, shapes)], 0.1)

    Checkpoint.save(path, *build([(1,)]))
    with pytest.raises(ValueError, match=message):
        Checkpoint.restore(path, *build(outside))


class ByHand(rt.Module):
    """Keeps its own statistics and a frozen layer, lists neither, and has no optimizer."""

    def __init__(self):
        self.gamma, self.beta = Tensor.of([1, 1], requires_grad=True), Tensor.parameter(2)
        self.running = [Tensor.zeros(2), Tensor.of([1, 1])]
        self.seen, self.constant = Tensor.zeros(1), Tensor.zeros(1)
        self.frozen = rt.Conv2d(2, 2, 1)

    def forward(self, input):
        self.last = input
        self.seen.set_data(self.seen + len(input))
        return self.frozen(input).batch_norm2d(self.gamma, self.beta, *self.running)

    def parameters(self):
        return [self.gamma, self.beta]

    def learn(self, step):
        self(images := Tensor.of(IMAGES * step)).mse(images).backward()
        for parameter in self.parameters():
            parameter.adam(0.1, 0.9, 0.999, 1e-8, 0, step)
        self.zero_grad()
        return self.state_dict()


def test_state_that_a_module_does_not_list_is_saved(path):
    straight, resumed, again = ByHand(), ByHand(), ByHand()
    unlisted = ["running.0", "running.1", "seen", "frozen.weight", "frozen.bias"]
    assert list(straight.learn(1)) == ["param0", "param1", *unlisted]
    for source, target in ((straight, resumed), (resumed, again)):
        Checkpoint.save(path, source)
        Checkpoint.restore(path, target)
    np.testing.assert_equal(again.learn(2), straight.learn(2))


def test_the_weights_that_de9d9a3_saved_alone_are_restored():
    Checkpoint.restore(DATA / "de9d9a3-weights.ckpt", layer := Linear(3, 2))
    np.testing.assert_array_equal(layer.weight, ref.uniform((3, 2), 1 + 17 * 3 + 2, 1.2**0.5))


def test_a_file_of_de9d9a3_says_what_it_lacks_and_leaves_the_dropouts_independent(path):
    run, stored = PortedRun(), DATA / "de9d9a3-ported.ckpt"
    with pytest.warns(UserWarning, match="keep their values") as caught:
        Checkpoint.restore(stored, run.model, run.optimizer)
    assert [warning.filename for warning in caught] == [__file__] * 2
    assert "norm.running_mean" in str(caught[0].message)
    assert "['#2']" in str(caught[1].message)
    Checkpoint.save(path, run.model, run.optimizer)
    ref.assert_holds_all_of(path.read_bytes(), stored.read_bytes())
    both = Sequential(*run.model.dropouts)(Tensor.of(np.ones(10_000)))
    assert np.mean(both.data() != 0) == pytest.approx(0.25, abs=0.03)
