import copy
import os
import pickle
import struct
import tempfile
from pathlib import Path

import google_crc32c
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from basalt_npu.core import (
    KMeans,
    ModelFormatException,
    ModelKind,
    OpaqueModel,
    Persistable,
    RandomForest,
    Ridge,
    Trees,
    load_model,
    peek_kind,
    register_reader,
    save_model,
)
from basalt_sim.common.files import atomic_write
from support.core_models import (
    CASES,
    CLASSIFIER_HEAD,
    FIXED_COST,
    HUGE,
    ROWS,
    A,
    Allocations,
    container,
    crc32c,
    doubles,
    forged,
    ints,
    nodes,
    stump,
)
from support.core_payloads import EXAMPLES
from support.users import ordinary_user

STORED = Path(__file__).parent / "data"
cases = st.sampled_from(list(CASES.values()))
files = st.sampled_from(
    [container(*case[1:3]) for case in CASES.values()]
    + [container(ModelKind[kind], example[0]) for kind, example in EXAMPLES.items()]
)


def load(path, data):
    path.write_bytes(data)
    return load_model(path)


def test_the_published_ridge_file(path):
    assert crc32c(b"123456789") == 0xE3069283
    save_model(path, Ridge([2, -1], 0.5, alpha=1))
    assert path.read_bytes() == bytes.fromhex(
        "42534c54 00000002 0000001d 00000025 0000000035812978 3ff0000000000000 01 00000002"
        "3fe0000000000000 4000000000000000 bff0000000000000"
    )


@pytest.mark.parametrize("name", CASES)
def test_each_model_is_written_and_read_as_documented(name, path):
    model, code, payload, predictions = CASES[name]
    assert isinstance(model, Persistable)
    save_model(path, model)
    assert path.read_bytes() == container(code, payload)
    assert peek_kind(path) == code
    loaded = load_model(str(path), type(model))
    assert loaded.predict(ROWS).tolist() == predictions
    assert repr(loaded) == repr(model)


@pytest.mark.parametrize("name", CASES)
def test_stored_version_2_files_load_and_save_back(name, path):
    stored = STORED / f"{name}.bsl"
    model = load_model(stored)
    assert model.predict(ROWS).tolist() == CASES[name][3]
    save_model(path, model)
    assert path.read_bytes() == stored.read_bytes()


@pytest.mark.parametrize("name", CASES)
def test_models_are_immutable_and_survive_pickling(name):
    model, _, _, predictions = CASES[name]
    for twin in (model, pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
        assert twin.predict(ROWS).tolist() == predictions
        with pytest.raises(AttributeError, match="immutable"):
            twin.features = 1
        assert not any(v.flags.writeable for v in vars(twin).values() if isinstance(v, np.ndarray))


@pytest.mark.parametrize("name", CASES)
def test_prediction_refuses_bad_rows(name):
    model = CASES[name][0]
    with pytest.raises(ValueError, match=r"X needs 2 columns, got shape \(1, 3\)"):
        model.predict([[1, 2, 3]])
    with pytest.raises(ValueError, match=r"X must be finite, got nan at \[1, 0\]"):
        model.predict([[1, 2], [np.nan, 2]])


def test_kinds_have_their_wire_codes():
    names = """CNN HISTOGRAM_BOOSTING RANDOM_FOREST KMEANS PCA GAUSSIAN_NAIVE_BAYES LSTM GRU
        VANILLA_RNN SELF_ATTENTION SEQUENCE_NETWORK STANDARD_SCALER MIN_MAX_SCALER ONE_HOT_ENCODER
        LABEL_ENCODER SIMPLE_IMPUTER PIPELINE SVC KERNEL_RIDGE KERNEL_PCA GAUSSIAN_MIXTURE
        ISOLATION_FOREST KERNEL_DENSITY SELECT_K_BEST POLYNOMIAL_FEATURES KBINS_DISCRETIZER
        LINEAR_REGRESSION LOGISTIC_REGRESSION RIDGE LASSO LINEAR_SVM DECISION_TREE"""
    assert [(kind.code, kind.name) for kind in ModelKind] == list(enumerate(names.split(), 1))
    assert ModelKind.from_code(17) is ModelKind.PIPELINE
    for code in (0, 33, -1):
        with pytest.raises(ModelFormatException, match=f"got {code}"):
            ModelKind.from_code(code)


def test_payloads_in_other_layouts_are_opaque_and_save_back_identically(path):
    for code in set(range(1, 33)) - {2, 3, 4, 6, 29, 32}:
        payload = bytes(range(code - 1))
        model = load(path, container(code, payload))
        assert model == OpaqueModel(ModelKind(code), bytearray(payload))
        save_model(path, model)
        assert path.read_bytes() == container(code, payload)


def test_a_registered_reader_decodes_its_kind(path):
    class Scaler:
        kind = ModelKind.STANDARD_SCALER

        def write(self, writer):
            writer.put_int(2).put_doubles([1.5, 2.5])

    save_model(path, Scaler())
    register_reader(Scaler.kind, lambda reader: reader.get_doubles(reader.get_int()).reshape(2, 1))
    try:
        assert load_model(path).tolist() == [[1.5], [2.5]]
        with pytest.raises(ModelFormatException, match="invalid STANDARD_SCALER payload"):
            load(path, container(12, ints(1) + doubles(1)))
        with pytest.raises(ModelFormatException, match="1 bytes are left over"):
            load(path, container(12, ints(2) + doubles(1, 2) + b"\0"))
    finally:
        register_reader(Scaler.kind, None)
    assert isinstance(load_model(path), OpaqueModel)
    with pytest.raises(ValueError, match="got RIDGE"):
        register_reader(ModelKind.RIDGE, print)
    with pytest.raises(TypeError, match="read must be callable"):
        register_reader(ModelKind.PCA, 3)


def test_another_class_than_expected_is_a_format_error(path):
    save_model(path, Ridge([1]))
    with pytest.raises(ModelFormatException, match="expected a KMeans, got a RIDGE"):
        load_model(path, KMeans)


def test_peeking_needs_twelve_sound_bytes_and_no_more(path):
    path.write_bytes(b"BSLT" + ints(2, 7))
    assert peek_kind(path) is ModelKind.LSTM
    for head in (b"BSLT" + ints(2), b"BSLK" + ints(2, 7), b"BSLT" + ints(1, 7)):
        path.write_bytes(head)
        with pytest.raises(ModelFormatException):
            peek_kind(path)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"JUNK" * 5, "header needs 24 bytes, got 20"),
        (b"JUNK" * 6, "magic"),
        (b"BSLT" + ints(3, 99, 9, 9, 9), "version must be 2, got 3"),
        (b"BSLT" + ints(2, 99, 9, 9, 9), "kind must be between 1 and 32, got 99"),
        (b"BSLT" + ints(2, 29, HUGE, 9, 9), f"promises {HUGE} payload bytes, got 0"),
        (b"BSLT" + ints(2, 29, 0, 1, 0), "CRC32C"),
    ],
)
def test_the_header_is_checked_in_order(data, message, path):
    with pytest.raises(ModelFormatException, match=f"model.bsl: .*{message}"):
        load(path, data)


def regressor(**changes):
    fields = dict(zip(("feature", "threshold", "left", "right", "value"), A, strict=True))
    return ints(2, 1, 0) + nodes(**fields | changes)


@pytest.mark.parametrize(
    ("code", "payload", "message"),
    [
        (4, ints(HUGE, HUGE) + doubles(0) + ints(1), "remain"),
        (4, ints(-1, -1) + doubles(0) + ints(1) + doubles(1), "clusters"),
        (4, ints(1, 1) + doubles(0) + ints(1) + doubles(np.inf), "centers must be finite"),
        (4, ints(1, 1) + doubles(-1) + ints(1) + doubles(0), "inertia"),
        (29, doubles(1) + b"\1" + ints(HUGE) + doubles(0), "remain"),
        (29, doubles(-1) + b"\1" + ints(1) + doubles(0, 1), "alpha"),
        (29, doubles(1) + b"\1" + ints(1) + doubles(0, 1, 2), "8 bytes are left over"),
        (6, ints(HUGE, 1) + doubles(0), "remain"),
        (6, ints(1, 1) + doubles(0, 0, 0, 0), "variance must be above 0"),
        (6, ints(1, 2) + doubles(1, 0, 0, 0, 1, 1, -1, -1), "ascending"),
        (32, ints(2, 1, 0, 10_000_000), "remain"),
        (32, ints(2, 1, 0, 10_000_001), "node count"),
        (32, ints(0, 1, 0) + nodes(*A), "features"),
        (32, ints(2, 2, 0) + nodes(*A), "task"),
        (32, ints(2, 0, 0) + nodes(*A), "class count"),
        (32, regressor(left=[0, -1, -1]), "reached twice"),
        (32, regressor(right=[3, -1, -1]), r"children in \[0, 3\), got 3"),
        (32, regressor(feature=[2, -1, -1]), "column 2"),
        (32, regressor(feature=[0, -2, -1]), "at least -1"),
        (32, regressor(threshold=[np.nan, 0, 0]), "finite threshold"),
        (32, regressor(value=[0, np.inf, 0]), "finite value"),
        (32, CLASSIFIER_HEAD + nodes(*stump(0, 0, -1, 3)), "one of the classes, got 3"),
        (3, ints(1, 2, 0, 100_000) + regressor(), "remain"),
        (3, ints(1, 2, 0, HUGE), "tree count"),
        (3, ints(1, 3, 0, 1) + regressor(), "not its forest's"),
        (3, ints(0, 2, HUGE), "remain"),
        (2, ints(-1, 0) + doubles(1, 0) + ints(2, 1) + nodes(*A), "algorithm"),
        (2, ints(0, 2) + doubles(1, 0) + ints(2, 1) + nodes(*A), "objective"),
        (2, ints(0, 0) + doubles(np.nan, 0) + ints(2, 1) + nodes(*A), "learning_rate"),
        (2, ints(0, 0) + doubles(1, 0) + ints(2, 0), "tree count"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_impossible_payloads_are_refused_under_a_valid_checksum(code, payload, message, path):
    with Allocations() as allocations, pytest.raises(ModelFormatException, match=message):
        load(path, container(code, payload))
    assert allocations.peak < FIXED_COST


def test_refusing_a_count_in_a_large_file_costs_no_more_than_the_file(path):
    payload = ints(HUGE, 2) + bytes(4 << 20)
    header = b"BSLT" + ints(2, 4, len(payload)) + struct.pack(">q", google_crc32c.value(payload))
    path.write_bytes(header + payload)
    with Allocations() as allocations, pytest.raises(ModelFormatException, match="remain"):
        load_model(path)
    assert allocations.peak < len(payload) + FIXED_COST


@given(files, st.data())
def test_a_truncated_file_is_refused(path, whole, data):
    with pytest.raises(ModelFormatException):
        load(path, whole[: data.draw(st.integers(0, len(whole) - 1))])


@given(cases, st.data())
def test_a_truncated_payload_is_refused(path, case, data):
    _, code, payload, _ = case
    with pytest.raises(ModelFormatException):
        load(path, container(code, payload[: data.draw(st.integers(0, len(payload) - 1))]))


@settings(max_examples=200)
@given(files.map(bytearray), st.data())
def test_flipped_bits_are_refused(path, whole, data):
    # The checksum does not cover the kind, so a flip there can name another valid kind.
    bits = st.sampled_from([bit for bit in range(8 * len(whole)) if bit // 8 != 11])
    for bit in data.draw(st.sets(bits, min_size=1, max_size=3)):
        whole[bit // 8] ^= 1 << bit % 8
    with pytest.raises(ModelFormatException):
        load(path, whole)


@settings(max_examples=300)
@given(cases, st.data())
def test_a_forged_field_is_refused_or_gives_a_sound_model(path, case, data):
    _, code, payload, _ = case
    path.write_bytes(container(code, data.draw(forged(payload))))
    with Allocations() as allocations:
        try:
            model = load_model(path)
        except ModelFormatException:
            model = None
    assert allocations.peak < FIXED_COST
    if model is not None and model.features < 10:
        assert np.isfinite(model.predict(np.ones((3, model.features)))).all()


def test_a_forest_too_large_for_the_format_is_not_saved(path):
    zeros = np.zeros(100_001, int)
    trees = Trees(zeros - 1, zeros, zeros, zeros, zeros, offsets=np.arange(100_002))
    with pytest.raises(ModelFormatException, match="at most 100000 trees"):
        save_model(path, RandomForest(trees, 1))
    assert not path.exists()


def test_saving_refuses_what_is_not_a_model(path):
    with pytest.raises(TypeError, match="got dict"):
        save_model(path, {})


def test_a_failed_write_leaves_the_old_file_and_no_draft(path, monkeypatch):
    def full_disk(descriptor):
        raise OSError("no space left")

    path.write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="no space"):
        save_model(path, Ridge([1]))
    assert path.read_bytes() == b"old"
    assert list(path.parent.iterdir()) == [path]


def test_replacing_follows_links_and_keeps_the_mode(path):
    path.write_bytes(b"old")
    path.chmod(0o640)
    link = path.with_name("latest.bsl")
    link.symlink_to(path)
    with atomic_write(link) as file:
        file.write(b"new")
        file.flush()
        assert path.read_bytes() == b"old"
    assert (link.is_symlink(), path.read_bytes()) == (True, b"new")
    assert path.stat().st_mode & 0o777 == 0o640


needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")


@needs_root
def test_replacing_keeps_the_owner_and_the_group(path):
    path.write_bytes(b"old")
    os.chown(path, 4241, 4242)
    path.chmod(0o640)
    with atomic_write(path) as file:
        statuses = [os.fstat(file.fileno())]
    for status in (*statuses, path.stat()):
        assert (status.st_uid, status.st_gid, status.st_mode & 0o777) == (4241, 4242, 0o640)


@needs_root
@pytest.mark.parametrize("owner", [4241, 65534], ids=["another's file", "another group"])
def test_a_file_whose_owner_or_group_would_change_is_refused(owner):
    with tempfile.TemporaryDirectory() as directory:
        os.chmod(directory, 0o777)
        (path := Path(directory, "model.bsl")).write_bytes(b"old")
        os.chown(path, owner, 4242)
        path.chmod(0o666)
        with ordinary_user(), pytest.raises(PermissionError, match=r"and group \(4242\)"):
            save_model(path, Ridge([1]))
        assert (list(path.parent.iterdir()), path.read_bytes()) == ([path], b"old")


def test_replacing_keeps_the_access_control_list_and_inherits_none(path):
    # Linux's encoding of "user::rw- user:4241:r-- group::--- mask::r-- other::---".
    entries = [(1, 6, -1), (2, 4, 4241), (4, 0, -1), (16, 4, -1), (32, 0, -1)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    name, plain = "system.posix_acl_access", path.with_name("plain.bsl")
    path.touch()
    plain.touch()
    try:
        os.setxattr(path, name, acl)
    except OSError:
        pytest.skip("this file system has no access control lists")
    save_model(path, Ridge([1]))
    assert os.getxattr(path, name) == acl
    os.setxattr(path.parent, "system.posix_acl_default", acl)
    save_model(plain, Ridge([1]))
    assert name not in os.listxattr(plain)


def test_path_errors_name_the_callers_path(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent/model\.bsl"):
        save_model(tmp_path / "absent/model.bsl", Ridge([1]))
    with pytest.raises(IsADirectoryError):
        save_model(tmp_path, Ridge([1]))
    with pytest.raises(FileNotFoundError):
        load_model(tmp_path / "absent.bsl")


def test_a_read_only_file_is_refused_as_by_open():
    with ordinary_user(), tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "model.bsl")
        save_model(path, Ridge([1]))
        path.chmod(0o444)
        with pytest.raises(PermissionError) as by_open:
            path.open("wb")
        with pytest.raises(PermissionError) as by_us:
            save_model(path, Ridge([2]))
        assert str(by_us.value) == str(by_open.value)
        assert load_model(path).weights == [1]
        assert list(path.parent.iterdir()) == [path]
