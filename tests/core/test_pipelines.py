import contextlib
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import datasets, decomposition, impute, linear_model, preprocessing
from sklearn.pipeline import make_pipeline

from basalt_npu.core import ModelKind, OpaqueModel, register_reader
from support.core_models import CASES, Allocations
from support.core_payloads import EXAMPLES, LOGISTIC, ROWS, SCALER, pack, pipeline, step

SCALE = step("scale", "STANDARD_SCALER", SCALER)
SCALED = (ROWS - [1, 2]) / [2, 4]


def example(kind):
    return step(kind.lower(), kind, EXAMPLES[kind][0])


def nested(inner, depth):
    for _ in range(depth - 1):
        inner = pipeline(step("", "PIPELINE", inner))
    return inner


def test_a_nested_pipeline_predicts_as_in_sklearn(stored):
    X, y = datasets.load_iris(return_X_y=True)
    X[::7, 1] = np.nan
    peer = make_pipeline(
        imputer := impute.SimpleImputer(),
        scaler := preprocessing.StandardScaler(),
        pca := decomposition.PCA(2),
        logistic := linear_model.LogisticRegression(),
    ).fit(X, y == 2)
    inner = pipeline(
        step("scale", "STANDARD_SCALER", True, True, 4, 150, scaler.mean_, scaler.scale_, [1] * 4),
        final=step("project", "PCA", 2, 4, False, 4.0, pca.mean_, [1, 1], pca.components_),
    )
    fitted = 2, logistic.intercept_, logistic.coef_
    payload = pipeline(
        step("fill", "SIMPLE_IMPUTER", 0, 0.0, 4, imputer.statistics_),
        step("réduire", "PIPELINE", inner),
        final=step("classify", "LOGISTIC_REGRESSION", 0.1, 9, 0.0, *fitted),
    )
    model = stored("PIPELINE", payload)
    assert repr(model) == "<Pipeline steps=['fill', 'réduire'] final='classify'>"
    assert (model.features, model.output_features, model.steps[1].model.payload) == (4, 2, inner)
    assert_array_equal(model.predict(X), peer.predict(X))
    assert_allclose(model.predict_probability(X), peer.predict_proba(X)[:, 1])
    assert_allclose(model.decision_function(X), peer.decision_function(X))
    assert_allclose(Z := model.transform(X), peer[:-1].transform(X))
    assert_allclose(model.steps[1].model.inverse_transform(Z), peer[1:-1].inverse_transform(Z))
    with pytest.raises(RuntimeError, match="step 'fill', a SIMPLE_IMPUTER, has no inverse"):
        model.inverse_transform(Z)
    with pytest.raises(ValueError, match="step 'fill': X needs 4 columns"):
        model.predict(Z)


def test_without_an_estimator_predict_runs_the_whole_chain(stored):
    model = stored("PIPELINE", pipeline(SCALE, SCALE))
    assert_array_equal(model.predict(ROWS), ((SCALED - [1, 2]) / [2, 4]).ravel())
    with pytest.raises(RuntimeError, match="needs a final estimator"):
        model.predict_probability(ROWS)
    assert_array_equal(stored("PIPELINE", pipeline()).transform(ROWS), ROWS)


@pytest.mark.parametrize("name", CASES)
def test_each_trainable_kind_can_end_a_pipeline(name, stored):
    final, code, payload, _ = CASES[name]
    model = stored("PIPELINE", pipeline(SCALE, final=step("end", ModelKind(code).name, payload)))
    assert_array_equal(model.predict(ROWS), final.predict(SCALED))
    assert_array_equal(model.transform(ROWS), SCALED)


@pytest.mark.parametrize(
    ("kind", "method"), [("KERNEL_DENSITY", "score_samples"), ("ISOLATION_FOREST", "anomaly_score")]
)
def test_scores_come_from_the_final_estimator(kind, method, stored):
    expected = getattr(stored(kind, EXAMPLES[kind][0]), method)(SCALED)
    model = stored("PIPELINE", pipeline(SCALE, final=example(kind)))
    assert_array_equal(getattr(model, method)(ROWS), expected)


class Shift:
    def __init__(self, reader):
        self.amount = reader.get_double()
        assert self.amount > 0

    def transform(self, X):
        return np.asarray(X) + self.amount


@contextlib.contextmanager
def registered(kind, read):
    register_reader(kind, read)
    try:
        yield
    finally:
        register_reader(kind, None)


def test_a_users_reader_decodes_steps_at_any_depth(stored):
    def payload(*fields):
        inner = step("inner", "PIPELINE", pipeline(step("shift", "PCA", *fields)))
        return pipeline(inner, SCALE)

    assert "step 'shift': invalid PCA payload" in stored("PIPELINE", payload(3.0)).reason
    with registered(ModelKind.PCA, Shift):
        model = stored("PIPELINE", payload(3.0))
        # A pipeline loads whatever the reader makes of a payload in another layout.
        assert "AssertionError" in stored("PIPELINE", payload(-3.0)).reason
        assert "1 bytes are left over" in stored("PIPELINE", payload(3.0, True)).reason
    for twin in (model, pickle.loads(pickle.dumps(model))):
        assert_array_equal(twin.transform(ROWS - 3), SCALED)
        assert twin.payload == payload(3.0)


@pytest.mark.parametrize(
    ("payload", "reason"),
    [
        (pipeline(step("a", "STANDARD_SCALER", SCALER, True)), "step 'a': .* 1 bytes are left"),
        (pipeline(step("a", "LOGISTIC_REGRESSION", LOGISTIC)), "'a' must be a transformer"),
        (pipeline(final=example("LABEL_ENCODER")), "must be an estimator, got LABEL_ENCODER"),
        (pipeline(final=example("CNN")), "must be an estimator, got CNN"),
        (pipeline(example("PCA"), SCALE), "'scale' needs 2 columns, and gets 1"),
        (pipeline(example("PCA"), final=example("PIPELINE")), "needs 2 columns, and gets 1"),
        (pipeline(pack("a", 33, 0)), "kind must be between 1 and 32, got 33"),
        (pipeline(pack(1, b"\xff", 12, 0)), "name must be UTF-8"),
        (pipeline(step("a" * 65_537, "STANDARD_SCALER", SCALER)), "between 0 and 65536"),
        (pack(10_001), "step count must be between 0 and 10000"),
        (nested(pipeline(), 33), "nest at most 32 deep"),
        (nested(pipeline(), 2000), "nest at most 32 deep"),
        (pipeline(*[step("", "PIPELINE", pipeline(*[SCALE] * 100))] * 100), "at most 10000 steps"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_an_unsound_pipeline_stays_opaque(payload, reason, stored):
    model = stored("PIPELINE", payload)
    assert type(model) is OpaqueModel
    with pytest.raises(AttributeError, match=reason):
        model.predict(ROWS)


def test_nesting_up_to_the_limit_does_not_copy_the_payload(stored):
    size = 2000
    inner = pipeline(step("fill", "SIMPLE_IMPUTER", 0, 0.0, size, np.arange(size)))
    payload = nested(inner, 32)
    with Allocations() as allocations:
        model = stored("PIPELINE", payload)
    assert allocations.peak < 12 * len(payload)
    assert_array_equal(model.predict(np.full((1, size), np.nan)), np.arange(size))
