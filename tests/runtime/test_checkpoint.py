"""Saving, restoring and resuming."""

import os
import struct
import tempfile
from pathlib import Path

import numpy as np
import pytest

from basalt_npu import runtime as rt
from basalt_npu.runtime import Checkpoint, Tensor
from support import runtime_reference as ref
from support.runtime_training import OPTIMIZERS, Run, without_noise
from support.users import ordinary_user

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

DATA = Path(__file__).parent / "data"
VECTOR = bytes.fromhex(
    "42534c4b 00000001 00000003 3fe0000000000000 3fd0000000000000 0000000000000007 00000001"
    "00000001 77 00000002 3ff0000000000000 c000000000000000"
)


class Scale(rt.Module):
    def __init__(self, *values):
        self.w = Tensor.of(values, requires_grad=True)

    def forward(self, input):
        return input * self.w


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.ckpt"


def test_the_vector_is_read_and_written(path):
    Checkpoint(3, 0.5, 0.25, 7, {"w": [1, -2]}).write(path)
    assert path.read_bytes() == VECTOR
    loaded = Checkpoint.load(str(path))
    header = (loaded.epoch, loaded.loss, loaded.learning_rate, loaded.optimizer_step)
    assert header == (3, 0.5, 0.25, 7)
    np.testing.assert_array_equal(loaded.state_dict["w"], np.float32([1, -2]), strict=True)


def test_weights_alone_are_saved_with_their_shapes_and_a_checksum(path):
    Checkpoint.save(path, Scale(1, -2), epoch=-3, loss=0.1)
    header = (-3, float(np.float32(0.1)), 0, 0)
    entries = [("w", [1, -2]), ("__basalt__/shape/w", [0, 0, 0, 2]), ("__basalt__/crc32", [0] * 4)]
    assert path.read_bytes() == ref.replace_entry(
        ref.pack_checkpoint(header, entries), "w", [1, -2]
    )


def test_a_plain_file_sets_rate_and_step_and_drops_the_moments(path):
    path.write_bytes(VECTOR)
    module = Scale(5, 5)
    optimizer = rt.AdamW(module.parameters(), 1, weight_decay=0)
    module(Tensor.of([1, 1])).backward()
    optimizer.step()
    with pytest.warns(UserWarning, match="at step 7 .* AdamW's moments start afresh"):
        assert Checkpoint.restore(path, module, optimizer).epoch == 3
    assert (optimizer.learning_rate, optimizer.step_count) == (0.25, 7)
    optimizer.step()
    assert module.w.data().tolist() == [1, -2]


def descend(module, optimizer, steps):
    """The change of the weight in each step, for a constant gradient of 1."""
    weights = [module.w.item()]
    for _ in range(steps):
        optimizer.zero_grad()
        module(Tensor.of([1])).backward()
        optimizer.step()
        weights.append(module.w.item())
    return np.diff(weights)


def adamw_on_one_weight():
    module = Scale(0)
    return module, rt.AdamW(module.parameters(), 0.25, weight_decay=0)


@pytest.mark.parametrize("stop", [0, 3])
def test_a_late_step_without_moments_gives_steps_of_the_usual_size(stop, path):
    Checkpoint(0, 0, 0.25, 5000, {"w": [0]}).write(path)
    first, second = adamw_on_one_weight(), adamw_on_one_weight()
    with pytest.warns(UserWarning, match="at step 5000 .* start afresh") as caught:
        Checkpoint.restore(path, *first)
    assert caught[0].filename == __file__
    first[1].step_count = 5000
    np.testing.assert_allclose(descend(*first, stop), -0.25, rtol=1e-5)
    Checkpoint.save(path, *first)
    assert Checkpoint.restore(path, *second).optimizer_step == 5000 + stop
    steps = descend(*first, 20)
    np.testing.assert_allclose(steps, -0.25, rtol=1e-5)
    np.testing.assert_array_equal(descend(*second, 20), steps)
    assert second[1].step_count == 5020 + stop


def test_a_step_count_that_was_set_before_the_first_step_resumes(path):
    first, second = adamw_on_one_weight(), adamw_on_one_weight()
    first[1].step_count = 9
    Checkpoint.save(path, *first)
    Checkpoint.restore(path, *second)
    np.testing.assert_array_equal(descend(*second, 2), descend(*first, 2))


def test_came_warns_too_that_a_trained_file_has_no_moments(path):
    path.write_bytes(VECTOR)
    module = Scale(5, 5)
    with pytest.warns(UserWarning, match="CAME's moments start afresh"):
        Checkpoint.restore(path, module, rt.CAME(module.parameters(), 1))


def test_a_model_file_is_recognised(path):
    path.write_bytes(b"BSLT" + bytes(20))
    with pytest.raises(rt.ModelFormatException, match=r"this is a \.bsl model file"):
        Checkpoint.load(path)


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_a_file_without_an_optimizer_leaves_the_rate_and_resets_the_state(kind, path, tmp_path):
    Checkpoint.save(path, Run(kind).model)
    used = Run(kind, rate=0.5).train(range(3))
    used.optimizer.learning_rate = 0.01
    Checkpoint.restore(path, used.model, used.optimizer)
    np.testing.assert_array_equal(used.train(range(2)).values(), Run(kind).train(range(2)).values())


def test_of_two_entries_with_one_name_the_last_counts(path):
    path.write_bytes(ref.pack_checkpoint((0, 0, 0, 0), [("é", [1]), ("", []), ("é", [0.1, 1e300])]))
    state = Checkpoint.load(path).state_dict
    np.testing.assert_equal(dict(state), {"é": np.float32([0.1, np.inf]), "": np.float32([])})


def test_a_large_tensor_crosses_chunks_whole(path):
    values = np.random.default_rng(0).standard_normal(300_001, np.float32)
    Checkpoint(0, np.nan, 0, 0, {"w": values}).write(path)
    np.testing.assert_array_equal(ref.parse_checkpoint(path.read_bytes())[1]["w"], values)
    np.testing.assert_array_equal(Checkpoint.load(path).state_dict["w"], values)


@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize("stop", [0, 4, 5, 10], ids=["new", "between", "accumulating", "rate 0"])
def test_training_resumes_bit_for_bit(kind, stop, path):
    straight = Run(kind).train(range(stop))
    straight.save(path)
    resumed = Run(kind, seed=100, rate=0.5, order=-1).train(range(3))
    resumed.restore(path)
    for run in (straight, resumed):
        run.train(range(stop, 14))
    assert resumed.values().tobytes() == straight.values().tobytes()
    assert (
        ref.parse_checkpoint(resumed.save(path))[0] == ref.parse_checkpoint(straight.save(path))[0]
    )


def test_attention_dropout_and_parameters_outside_the_module_resume(path):
    def build():
        block, outside = rt.TransformerBlock(2, 2, dropout_probability=0.3), Scale(1, 2)
        return block, outside, rt.AdamW(block.parameters() + outside.parameters(), 0.1)

    def step(block, outside, optimizer):
        outside(block(Tensor.random((2, 3, 2), 5))).backward()
        optimizer.step()
        optimizer.zero_grad()
        return [tensor.data() for tensor in optimizer.parameters]

    first, second = build(), build()
    step(*first)
    Checkpoint.save(path, first[0], first[2])
    Checkpoint.restore(path, second[0], second[2])
    np.testing.assert_equal(step(*second), step(*first))


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_other_readers_see_a_valid_file_of_float32_values(kind, path):
    run = Run(kind).train(range(5))
    header, entries = ref.parse_checkpoint(run.save(path))
    rate = float(np.float32(run.optimizer.learning_rate))
    assert header == (3, 0.5, rate, 2 if kind == "adamw" else 0)
    state = run.model.state_dict()
    assert list(entries)[: len(state)] == list(state) == list(Checkpoint.load(path).state_dict)
    assert all(name.startswith("__basalt__/") for name in list(entries)[len(state) :])
    for name, values in entries.items():
        np.testing.assert_array_equal(values, state.get(name, np.float32(values)), name)
    digits = [int(digit) for digit in entries["__basalt__/learning_rate"]]
    assert struct.unpack(">d", struct.pack(">4H", *digits))[0] == run.optimizer.learning_rate


@pytest.mark.parametrize("kind", ["adamw", "came-bfloat16"])
def test_stored_version_1_files_still_resume(kind, path):
    """Each is ``Run(kind).train(range(5))``, as release 0.1.0 saved it. Never regenerate them."""
    stored = DATA / f"version1-{kind}.ckpt"
    run = Run(kind, seed=100, rate=0.5)
    run.restore(stored)
    ref.assert_holds_all_of(run.save(path), stored.read_bytes())
    assert (run.scheduler.current_step, run.optimizer.step_accumulated(2)) == (2, True)
    fresh = without_noise(kind, range(5))
    fresh.optimizer.step_accumulated(2)
    np.testing.assert_allclose(run.values(), fresh.values(), atol=2e-3 if "16" in kind else 1e-5)


def test_the_training_state_is_listed_without_a_model():
    stored = DATA / "version1-adamw.ckpt"
    entries = ref.parse_checkpoint(stored.read_bytes())[1]
    del entries["__basalt__/crc32"]
    want = {name[11:]: len(entries[name]) for name in entries if name.startswith("__basalt__/")}
    assert Checkpoint.load(stored).training_state_sizes == want
    assert want["optimizer/adamw/exp_avg/layer4.weight"] == 8
    assert not Checkpoint(0, 0, 0, 0, {"w": [1]}).training_state_sizes


def test_another_kind_of_optimizer_gets_the_rate_and_a_warning(path):
    saved = Run("adamw").train(range(4))
    saved.save(path)
    run = Run("came")
    with pytest.warns(UserWarning, match="another kind of optimizer") as caught:
        run.restore(path)
    assert Path(caught[0].filename).name == "runtime_training.py"
    assert run.optimizer.learning_rate == saved.optimizer.learning_rate


def test_a_tensor_that_the_module_lacks_is_refused_unless_told_otherwise(path):
    Checkpoint(0, 0, 0, 0, {"w": [1], "v": [2]}).write(path)
    module = Scale(5)
    with pytest.raises(ValueError, match=r"has \['v'\]"):
        Checkpoint.restore(path, module)
    assert module.w.item() == 5
    Checkpoint.restore(path, module, strict=False)
    assert module.w.item() == 1


def test_a_failed_save_leaves_the_old_file(path, monkeypatch):
    path.write_bytes(VECTOR)
    diverged = Scale(1)
    diverged.w.to_torch().detach().fill_(np.nan)
    with pytest.raises(ValueError, match="finite values, but 'w' has others"):
        Checkpoint.save(path, diverged)
    with pytest.raises(ValueError, match="epoch must be from"):
        Checkpoint.save(path, Scale(1), epoch=2**31)

    def full_disk(descriptor):
        raise OSError("no space left")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="no space left"):
        Checkpoint.save(path, Scale(1))
    assert (list(path.parent.iterdir()), path.read_bytes()) == ([path], VECTOR)


def test_a_read_only_file_is_not_replaced():
    module = Scale(1)
    with ordinary_user(), tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "run.ckpt")
        path.write_bytes(VECTOR)
        path.chmod(0o444)
        with pytest.raises(PermissionError):
            Checkpoint.save(path, module)
        assert path.read_bytes() == VECTOR


def test_bad_arguments_are_named(path):
    with pytest.raises(ValueError, match="must not start with '__basalt__/'"):
        Checkpoint(0, 0, 0, 0, {"__basalt__/w": [1]})
    with pytest.raises(TypeError, match="module must be of type Module"):
        Checkpoint.save(path, None)
    with pytest.raises(TypeError, match="scheduler must be a StepLR"):
        Checkpoint.save(path, Scale(1), scheduler="cosine")
    with pytest.raises(FileNotFoundError):
        Checkpoint.load(path)
    with pytest.raises(FileNotFoundError):
        Checkpoint.save(path / "inside", Scale(1))
