"""What holds for every class of ``core.models``: storage, compatibility, limits and bad input."""

import copy
import pickle
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from basalt_npu.core import (
    ModelFormatException,
    ModelKind,
    OpaqueModel,
    load_model,
    models,
    register_reader,
    save_model,
)
from support.core_models import CASES, FIXED_COST, HUGE, Allocations, container, forged
from support.core_models import ROWS as FITTED_ROWS
from support.core_payloads import EXAMPLES, RBF, ROWS, SCALER, SEED, pack, training

every_kind = pytest.mark.parametrize("kind", EXAMPLES)


def test_the_examples_cover_every_kind_and_class():
    classes = {getattr(models, name).kind.name for name in models.__all__}
    assert classes == set(EXAMPLES)
    assert classes | {case[0].kind.name for case in CASES.values()} == set(ModelKind.__members__)


@every_kind
def test_a_decoded_model_is_still_its_kind_and_payload(kind, stored, path):
    payload, code = EXAMPLES[kind][0], ModelKind[kind]
    model, plain = stored(kind, payload), OpaqueModel(code, payload)
    assert type(model) is getattr(models, type(model).__name__)
    assert load_model(path, OpaqueModel) == load_model(path, type(model)) == plain == model
    assert (model.kind, model.payload, type(model.payload)) == (code, payload, bytes)
    assert hash(model) == hash(plain)
    path.unlink()
    save_model(path, model)
    assert path.read_bytes() == container(code, payload)


def test_a_flag_that_is_neither_0_nor_1_saves_back_as_it_was(stored, path):
    model = stored("STANDARD_SCALER", b"\x07" + SCALER[1:])
    save_model(path, model)
    assert model.with_mean
    assert path.read_bytes()[24] == 7


@every_kind
def test_models_are_immutable_and_survive_pickling(kind, stored):
    payload, method, X = EXAMPLES[kind]
    model = stored(kind, payload)
    expected = getattr(model, method)(X)
    for twin in (model, pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
        assert_array_equal(getattr(twin, method)(X.tolist()), expected)
        assert (twin, repr(twin)) == (model, repr(model))
        for name in ("features", "kind", "payload"):
            with pytest.raises(AttributeError, match="immutable"):
                setattr(twin, name, 1)
        assert not any(v.flags.writeable for v in vars(twin).values() if isinstance(v, np.ndarray))


@every_kind
def test_bad_input_is_named(kind, stored):
    payload, method, X = EXAMPLES[kind]
    use = getattr(stored(kind, payload), method)
    too_wide = np.repeat(X, 2, axis=1 if kind == "CNN" else -1)
    for wrong in (too_wide, X[:0], X[None]):
        with pytest.raises(ValueError, match=r"X needs .*, got (shape )?\("):
            use(wrong)
    with pytest.raises(ValueError, match="X must be finite, got inf"):
        use(X + np.inf)
    with pytest.raises(TypeError, match="X must be an array of real numbers"):
        use(X * 1j)


@pytest.mark.parametrize(
    "kind", ["LASSO", "KERNEL_RIDGE", "POLYNOMIAL_FEATURES", "GAUSSIAN_MIXTURE"]
)
def test_overflow_is_an_error(kind, stored):
    with pytest.raises(ValueError, match="overflows float64"):
        stored(kind, EXAMPLES[kind][0]).predict([[1.7e308, -1.7e308]])


@every_kind
def test_a_registered_reader_wins(kind, stored):
    register_reader(ModelKind[kind], lambda reader: reader.get_bytes(reader.remaining))
    try:
        assert stored(kind, EXAMPLES[kind][0]) == EXAMPLES[kind][0]
    finally:
        register_reader(ModelKind[kind], None)
    assert stored(kind, EXAMPLES[kind][0]).reason is None


def test_a_payload_in_another_layout_says_why_it_cannot_be_used(stored, path):
    model = stored("LABEL_ENCODER", 2, [3, 5])
    reason = "invalid LABEL_ENCODER payload: the field at byte 20"
    assert not hasattr(model, "transform")
    for twin in (model, pickle.loads(pickle.dumps(model))):
        with pytest.raises(AttributeError, match=f"no transform, .* not decoded: {reason}"):
            twin.transform([3])
    with pytest.raises(ModelFormatException, match=f"expected a LabelEncoder, .*: {reason}"):
        load_model(path, models.LabelEncoder)


def test_a_pickle_of_release_0_1_opens(path):
    model = pickle.loads((Path(__file__).parent / "data/opaque_scaler.pickle").read_bytes())
    assert model == OpaqueModel(ModelKind.STANDARD_SCALER, SCALER)
    with pytest.raises(AttributeError, match="save it and load it again"):
        model.transform(ROWS)
    save_model(path, model)
    assert load_model(path).transform([[3, 2]]).tolist() == [[1, 0]]


def test_the_models_that_de9d9a3_pickled_open():
    pickled = pickle.loads((Path(__file__).parent / "data/de9d9a3-models.pickle").read_bytes())
    for name, (_, _, _, predictions) in CASES.items():
        assert_allclose(pickled[name].predict(FITTED_ROWS), predictions)
    for kind, (payload, method, X) in EXAMPLES.items():
        fresh = type(pickled[kind])(payload)
        assert pickled[kind] == fresh
        assert_array_equal(getattr(pickled[kind], method)(X), getattr(fresh, method)(X))
    assert pickled["undecoded"] == OpaqueModel(ModelKind.PCA, bytes(4))
    assert pickled["undecoded"].reason.startswith("invalid PCA payload")


HEAD = pack(0, 1, 0, SEED, -1)  # Pooling, and a dense layer of one unit without weights.
SVC_HEAD = pack(RBF, 1.0, 0.1, 9, SEED, 1, 2, [0, 1], 1, 0.0)


@pytest.mark.parametrize(
    ("kind", "fields", "reason"),
    [
        ("LINEAR_REGRESSION", (0.1, 9, 0.0, True, 1, 0.0, np.nan), "weights must be finite"),
        ("LOGISTIC_REGRESSION", (0.1, 9, 0.0, 1, np.inf, 1.0), "intercept must be finite"),
        ("LASSO", (0.1, 9, 0.0, 1, 0.0, 1.0), "tolerance must be above 0"),
        ("LINEAR_SVM", (0.1, 9, SEED, HUGE, 0.0, [0, 1]), "weights needs 17179869176 bytes"),
        ("SVC", (SVC_HEAD, -1), "machine count must be 1, got -1"),
        ("SVC", (4, 1.0, 3, 0.0), "kernel type must be between 0 and 3"),
        ("KERNEL_RIDGE", (RBF, 1.0, HUGE, HUGE), "training_rows needs"),
        ("PCA", (1, 1, b"\2"), "whiten must be from 0 to 1"),
        ("GAUSSIAN_MIXTURE", (1, 1, True, 1, 0.0, 1.0, 0.0, 0.0), "variance must be above 0"),
        ("ISOLATION_FOREST", (1, 2, 0.5), "contamination must be in"),
        ("ISOLATION_FOREST", (1, 2, 0.1, SEED, 1, 2, 0.0, 100_001), "between 1 and 100000"),
        ("KERNEL_DENSITY", (1e200, 0, 1, 1, 0.0), "square must be finite"),
        ("STANDARD_SCALER", (True, True, 1, 1, [0, 0, 0]), "scale must be above 0"),
        ("MIN_MAX_SCALER", (1.0, 1.0), "high must be above 1"),
        ("ONE_HOT_ENCODER", (0, HUGE, 1), "features needs"),
        ("ONE_HOT_ENCODER", (0, 1, HUGE, True, 1, 0.0, 0, 1), f"a width of {HUGE}"),
        ("ONE_HOT_ENCODER", (0, 1, 1, True, 1, 0.0, 1, 1), r"start at \[0\]"),
        ("LABEL_ENCODER", (2, [0.0, -0.0], 0), "ascending"),
        ("LABEL_ENCODER", (1, 0.0, HUGE), "as many strings or none"),
        ("LABEL_ENCODER", (1, 0.0, 1, -1), "length of a label"),
        ("SELECT_K_BEST", (1, 0, 1, 0.0, -1), "each column must be from 0 to 0"),
        ("POLYNOMIAL_FEATURES", (HUGE, False, True, HUGE), "at most 1000000 terms"),
        ("POLYNOMIAL_FEATURES", (HUGE, True, False, 20), "at most 1000000 terms"),
        ("POLYNOMIAL_FEATURES", (1_000_000, False, True, 1), "at most 1000000 terms"),
        ("KBINS_DISCRETIZER", (HUGE, 0, 0, HUGE), "edges needs"),
        ("LSTM", (HUGE, SEED, HUGE), "input_weights needs"),
        ("LSTM", (2048, SEED, -1), "draws at most 16777216"),
        ("GRU", (1, SEED, 0), "positive or -1, got 0"),
        ("SELF_ATTENTION", (HUGE, SEED, False, True), "weights needs"),
        ("SELF_ATTENTION", (HUGE, SEED, False, False), "draws at most"),
        ("SEQUENCE_NETWORK", (1001,), "between 0 and 1000"),
        ("SEQUENCE_NETWORK", (0, HEAD, training(0), 1.0), "softmax"),
        ("SEQUENCE_NETWORK", (0, 0, 1, 4, SEED, -1, training(0), 1.0), "at least 2"),
        ("SEQUENCE_NETWORK", (0, HEAD, training(1), 1.0), "sigmoid"),
        ("SEQUENCE_NETWORK", (0, HEAD, training(), np.nan), "gradient_clip"),
        (
            "SEQUENCE_NETWORK",
            (2, b"\1", 3, SEED, -1, b"\4", 2, SEED, False, False, HEAD, training(), 1.0),
            "SelfAttention needs a width of 2, and the LSTM before it gives 3",
        ),
        ("CNN", (training(), 100_001), "between 1 and 100000"),
        ("CNN", (training(), 2, 3, 3), "got Flatten as layer 1"),
        ("CNN", (training(), 1, 2, 1, 1, 1, 1), "one Flatten, got none"),
        ("CNN", (training(), 2, 2, 1, 1, 0, 1, 3), "both positive or both 0"),
        ("CNN", (training(), 2, 1, 1, 1, 1, 1, 1, 0, 4, SEED, -1, 3), "got softmax"),
        ("CNN", (training(), 2, 1, 1, HUGE, HUGE, 1, 1, 0, 0, SEED, -1, 3), "draws at most"),
        ("CNN", (training(), 3, 3, 4, 2, 0, SEED, -1, 4, 1, 0, SEED, 1, [1, 1]), "width of 1"),
    ],
    ids=lambda value: "" if isinstance(value, tuple) else None,
)
def test_an_unsound_payload_stays_opaque_and_allocates_nothing(kind, fields, reason, stored):
    with Allocations() as allocations:
        model = stored(kind, *fields)
    assert allocations.peak < FIXED_COST
    with pytest.raises(AttributeError, match=reason):
        model.predict(ROWS)


def test_a_polynomial_at_the_limit_loads_without_listing_its_terms(stored):
    with Allocations() as allocations:
        assert stored("POLYNOMIAL_FEATURES", 999_999, False, True, 1).output_features == 1_000_000
        assert stored("POLYNOMIAL_FEATURES", HUGE, True, True, 19).output_features == 2**19
    assert allocations.peak < FIXED_COST


@every_kind
@settings(max_examples=10)
@given(data=st.data())
def test_a_payload_of_another_length_stays_opaque(kind, stored, data):
    payload = EXAMPLES[kind][0]
    for changed in (payload[: data.draw(st.integers(0, len(payload) - 1))], payload + b"\0"):
        model = stored(kind, changed)
        assert (type(model), model.payload) == (OpaqueModel, changed)
        assert model.reason.startswith(f"invalid {kind} payload")


@every_kind
@settings(max_examples=40)
@given(data=st.data())
def test_a_forged_field_stays_opaque_or_gives_a_sound_model(kind, stored, data):
    payload, method, X = EXAMPLES[kind]
    payload = data.draw(forged(payload))
    with Allocations() as allocations:
        model = stored(kind, payload)
    assert allocations.peak < FIXED_COST
    assert model.payload == payload
    if type(model) is OpaqueModel:
        assert model.reason
        return
    try:
        result = getattr(model, method)(X)
    except ValueError as error:
        result = str(error)
    # Either the input no longer suits the model, which must be said of X, or there are numbers.
    assert "X " in result if isinstance(result, str) else not np.isnan(result).any()
