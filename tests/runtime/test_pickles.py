"""The stored pickle is ``runtime_pickles.build()`` from release 0.1.0. Never regenerate it."""

import pickle
from pathlib import Path

import numpy as np
import pytest

from basalt_npu import runtime as rt
from basalt_npu.runtime import Tensor
from support import runtime_pickles
from support import runtime_reference as ref
from support.runtime_training import without_noise


@pytest.fixture(scope="module")
def stored():
    return pickle.loads((Path(__file__).parent / "data" / "release-0.1.0.pickle").read_bytes())


@pytest.fixture(scope="module")
def fresh():
    return runtime_pickles.build()


@pytest.mark.parametrize("kind", runtime_pickles.KINDS)
def test_a_run_trains_on(kind, stored, fresh, tmp_path):
    old, new = stored["runs"][kind], fresh["runs"][kind]
    want = without_noise(kind, range(4)).values()
    np.testing.assert_allclose(old.values(), want, atol=2e-3 if "16" in kind else 1e-5)
    entries = [ref.parse_checkpoint(run.save(tmp_path / "run.ckpt"))[1] for run in (new, old)]
    assert list(entries[0]) == list(entries[1])
    new.restore(tmp_path / "run.ckpt")
    np.testing.assert_array_equal(old.train(range(4, 8)).values(), new.train(range(4, 8)).values())


@pytest.mark.parametrize(
    ("name", "input"),
    [("graph", ref.sample(3, 2)), ("images", ref.sample(1, 2, 3, 3)), ("tokens", [[2, 0, 1]])],
)
def test_a_module_is_the_same(name, input, stored, fresh):
    np.testing.assert_array_equal(stored[name](Tensor.of(input)), fresh[name](Tensor.of(input)))
    np.testing.assert_equal(stored[name].state_dict(), fresh[name].state_dict())
    assert repr(stored[name]) == repr(fresh[name])


def test_the_other_objects_work(stored):
    assert stored["builder"].build().execution_order == ("branch", "sum")
    assert stored["loss"](Tensor.of([2]), Tensor.of([0])).item() == 1.75
    checkpoint = stored["checkpoint"]
    assert (checkpoint.epoch, checkpoint.state_dict["w"].tolist()) == (3, [1, -2])
    assert not checkpoint.training_state_sizes
    assert (stored["stats"], stored["event"]) == (
        (0, 0, 0),
        rt.OperatorExecutionEvent("relu", 1, 4, 9),
    )
    with stored["context"] as basalt, basalt.linear(3, 2):
        assert basalt.stats() == (2, 32, 0)
