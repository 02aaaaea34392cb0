"""A damaged file is refused cheaply, and a refused restore changes nothing."""

import struct
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from basalt_npu.runtime import Checkpoint, Flatten, Linear, ModelFormatException
from support import runtime_reference as ref
from support.runtime_training import Run

EXTREME_LENGTHS = [-(2**31), -1, 2**28, 2**31 - 1]


class Scenario:
    """A good file, and a run in another state that each damaged form of it is restored into."""

    def __init__(self, kind, folder):
        self.path = folder / "run.ckpt"
        self.good = Run(kind).train(range(5)).save(self.path)
        self.run = Run(kind, seed=100, rate=0.5).train(range(3))
        self.before = self.run.save(self.path)

    def refuses(self, data, error=ModelFormatException, message=None):
        self.path.write_bytes(data)
        with pytest.raises(error, match=message):
            self.run.restore(self.path)
        assert self.run.save(self.path) == self.before


@pytest.fixture(scope="module", params=["adamw", "came"])
def scenario(request, tmp_path_factory):
    return Scenario(request.param, tmp_path_factory.mktemp("scenario"))


@settings(max_examples=150)
@given(data=st.data())
def test_any_damage_to_a_file_with_training_state_is_a_format_error(scenario, data):
    good = scenario.good
    start = data.draw(st.integers(0, len(good)))
    removed = data.draw(st.integers(0, 8) | st.just(len(good)))
    lengths = st.sampled_from(EXTREME_LENGTHS).map(lambda length: struct.pack(">i", length))
    inserted = data.draw(st.binary(max_size=8) | lengths)
    if data.draw(st.booleans()):
        removed = len(inserted)
    damaged = good[:start] + inserted + good[start + removed :]
    scenario.refuses(damaged if damaged != good else good + b"\0")


@pytest.mark.parametrize("module", [Linear(1, 2), Flatten()], ids=["weights", "no tensor"])
def test_no_flipped_bit_in_a_file_without_training_state_is_restored(module, tmp_path):
    Checkpoint.save(path := tmp_path / "weights.ckpt", module)
    good = path.read_bytes()
    for bit in range(8 * len(good)):
        path.write_bytes((int.from_bytes(good, "big") ^ 1 << bit).to_bytes(len(good), "big"))
        with pytest.raises(ValueError, match=r"weights\.ckpt: |only names of the module"):
            Checkpoint.restore(path, module)


def test_every_flipped_byte_and_every_truncation_is_a_format_error(tmp_path):
    path = tmp_path / "run.ckpt"
    good = Run("sgd").save(path)
    for position, byte in enumerate(good):
        flipped = good[:position] + bytes([byte ^ 1 << position % 8]) + good[position + 1 :]
        for damaged in (flipped, good[:position]):
            path.write_bytes(damaged)
            with pytest.raises(ModelFormatException, match=r"run\.ckpt: "):
                Checkpoint.load(path)


@settings(max_examples=200)
@given(position=st.integers(0, 88), patch=st.binary(min_size=1, max_size=4))
def test_a_damaged_plain_file_is_refused_or_read_as_another_reader_would(tmp_path, position, patch):
    """It has no checksum, so a changed value is a valid file."""
    good = ref.pack_checkpoint((3, 0.5, 0.25, 7), [("w", [1, -2]), ("bias", [3]), ("", [])])
    damaged = good[:position] + patch + good[position + len(patch) :]
    (path := tmp_path / "plain.ckpt").write_bytes(damaged)
    try:
        state = Checkpoint.load(path).state_dict
    except ModelFormatException:
        return
    with np.errstate(over="ignore", invalid="ignore"):
        want = {name: np.float32(v) for name, v in ref.parse_checkpoint(damaged)[1].items()}
    np.testing.assert_equal(dict(state), want)


@pytest.mark.parametrize(
    ("offset", "patch", "message"),
    [
        (0, b"BSLT", "starts with b'BSLK', got b'BSLT'"),
        (4, struct.pack(">i", 2), "version must be 1, got 2"),
        (20, struct.pack(">d", np.nan), "learning rate must be finite"),
        (28, struct.pack(">q", -1), "step must be non-negative"),
        (44, b"\xff", "must be UTF-8"),
        (36, struct.pack(">i", 0), "must end after its last entry"),
        (36, struct.pack(">i", 2), "truncated"),
        (40, struct.pack(">i", 799_000), "UTF-8|must end|truncated"),
        *[
            (offset, struct.pack(">i", length), f"{field} .* got {length}")
            for offset, field in [(36, "entry count"), (40, "name length"), (45, "element count")]
            for length in EXTREME_LENGTHS
        ],
    ],
)
def test_a_bad_field_is_named_and_costs_little_memory(tmp_path, offset, patch, message):
    path = tmp_path / "large.ckpt"
    Checkpoint(0, 0, 0, 0, {"w": np.zeros(100_000)}).write(path)
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(patch)
    tracemalloc.start()
    try:
        with pytest.raises(ModelFormatException, match=message):
            Checkpoint.load(path)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < path.stat().st_size / 2


def test_a_good_file_loads_in_less_memory_than_its_size(tmp_path):
    path = tmp_path / "large.ckpt"
    Checkpoint(0, 0, 0, 0, {"w": np.zeros(100_000)}).write(path)
    tracemalloc.start()
    try:
        Checkpoint.load(path)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert 400_000 < peak < path.stat().st_size


@pytest.mark.parametrize(
    ("name", "values", "error", "message"),
    [
        ("layer4.bias", None, ValueError, r"lacks \['layer4.bias'\]"),
        ("layer4.bias", [1, 2, 3], ValueError, "2 flat values"),
        ("layer4.bias", [1, np.nan], ModelFormatException, "must be finite"),
        ("@/exp_avg/layer4.bias", None, ValueError, "to resume, but lacks it"),
        ("@/exp_avg/layer4.bias", [1], ValueError, "must have 2 values, got 1"),
        ("@/exp_avg/layer4.bias", [1, np.inf], ModelFormatException, "must be finite"),
        ("@/exp_avg_sq/layer1.beta", [1, -1], ModelFormatException, "non-negative"),
        ("__basalt__/dropout/layer3", [0, 0, 0, 0.5], ModelFormatException, "four digits"),
        ("__basalt__/shape/layer4.bias", [0, 0, 0, 2], ValueError, r"shape \(1, 2\), got \(2,\)"),
        ("__basalt__/shape/layer4.bias", [0] * 7, ValueError, "must have 4 values, got 7"),
        ("__basalt__/shape/layer4.bias", [], ValueError, "must have 4 values, got 0"),
        ("__basalt__/accumulated", [0, 0, 0, 65536], ModelFormatException, "four digits"),
        ("__basalt__/scheduler/step", [32768, 0, 0, 0], ModelFormatException, r"below 2\^63"),
        ("__basalt__/scheduler/base", [0x7FF8, 0, 0, 0], ModelFormatException, "got nan"),
        ("__basalt__/scheduler/base", None, ValueError, "lacks it"),
    ],
)
def test_a_sound_file_that_does_not_fit_changes_nothing(scenario, name, values, error, message):
    kind = type(scenario.run.optimizer).__name__.lower()
    name = name.replace("@", f"__basalt__/optimizer/{kind}")
    scenario.refuses(ref.replace_entry(scenario.good, name, values), error, message)
