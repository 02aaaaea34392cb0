"""A chain of transformers, which may end in an estimator."""

from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from .. import _args
from .._args import Floats
from .._decoded import DecodedModel
from .._dispatch import built_in, decode
from .._fields import Fields
from .._kind import ModelKind
from .._model import Model
from .features import MAX_TERMS, PolynomialFeatures

MAX_DEPTH = 32
MAX_STEPS = 10_000  # At all levels, with every final estimator but the outermost.
MAX_NAME_BYTES = 65_536

# A step's role follows from its kind, since a registered reader can return any object.
_TRANSFORMERS = {
    ModelKind.KBINS_DISCRETIZER,
    ModelKind.KERNEL_PCA,
    ModelKind.LABEL_ENCODER,
    ModelKind.MIN_MAX_SCALER,
    ModelKind.ONE_HOT_ENCODER,
    ModelKind.PCA,
    ModelKind.PIPELINE,
    ModelKind.POLYNOMIAL_FEATURES,
    ModelKind.SELECT_K_BEST,
    ModelKind.SIMPLE_IMPUTER,
    ModelKind.STANDARD_SCALER,
}
_NOT_ESTIMATORS = {
    ModelKind.CNN,
    ModelKind.GRU,
    ModelKind.LABEL_ENCODER,
    ModelKind.LSTM,
    ModelKind.SELF_ATTENTION,
    ModelKind.SEQUENCE_NETWORK,
    ModelKind.VANILLA_RNN,
}


class Step(NamedTuple):
    """One named model of a pipeline."""

    name: str
    kind: ModelKind
    model: Any


class _StoredStep(NamedTuple):
    name: str
    kind: ModelKind
    payload: memoryview


@built_in
class Pipeline(DecodedModel):
    """Transformers that run in order, and optionally a final estimator. Pipelines nest.

    A method that a step does not have raises ``RuntimeError``.

    Attributes:
        steps: The transformers, each with a ``name``, a ``kind`` and a ``model``.
        final: The estimator in the same form, or None.
        features: The columns of the input; None if there is no step, or a user's own comes first.
        output_features: The columns that ``transform`` gives; None likewise.
    """

    kind = ModelKind.PIPELINE

    def _read(self, fields: Fields) -> None:
        steps, final = _split(fields)
        _count_steps(steps, final, depth=1)
        self.steps = tuple(map(_decode_step, steps))
        self.final = None if final is None else _decode_step(final)

        if (terms := _count_terms(self)) > MAX_TERMS:
            raise ValueError(
                f"a pipeline's polynomials have at most {MAX_TERMS} terms in all, got {terms}"
            )

        chain = self.steps + ((self.final,) if self.final else ())
        given = None
        for step in chain:
            needed = _width(step, "features")
            if None not in (given, needed) and given != needed:
                raise ValueError(f"step {step.name!r} needs {needed} columns, and gets {given}")
            given = _width(step, "output_features")
        self._transformers = tuple(filter(_transforms, chain))
        self.features = _width(chain[0], "features") if chain else None
        self.output_features = (
            _width(self._transformers[-1], "output_features") if self._transformers else None
        )

    def predict(self, X: npt.ArrayLike) -> npt.NDArray[Any]:
        """The final estimator's prediction. Without one, the whole ``transform``, flattened."""
        if self.final is None:
            return np.ravel(self.transform(X))
        return self._estimate("predict", X)

    def predict_probability(self, X: npt.ArrayLike) -> Floats:
        """Run the steps, then the final estimator's ``predict_probability``."""
        return self._estimate("predict_probability", X)

    def decision_function(self, X: npt.ArrayLike) -> Floats:
        """Run the steps, then the final estimator's ``decision_function``."""
        return self._estimate("decision_function", X)

    def score_samples(self, X: npt.ArrayLike) -> Floats:
        """Run the steps, then the final estimator's ``score_samples``."""
        return self._estimate("score_samples", X)

    def anomaly_score(self, X: npt.ArrayLike) -> Floats:
        """Run the steps, then the final estimator's ``anomaly_score``."""
        return self._estimate("anomaly_score", X)

    def transform(self, X: npt.ArrayLike) -> Floats:
        """Run the steps, and the final estimator too if it is a transformer."""
        return _run([(step, "transform") for step in self._transformers], X)

    def inverse_transform(self, X: npt.ArrayLike) -> Floats:
        """Undo ``transform``, from the last transformer to the first."""
        return _run([(step, "inverse_transform") for step in reversed(self._transformers)], X)

    def _estimate(self, method: str, X: npt.ArrayLike) -> npt.NDArray[Any]:
        if self.final is None:
            raise RuntimeError(f"{method} needs a final estimator, and this pipeline has none")
        calls = [(step, "transform") for step in self.steps if _transforms(step)]
        return _run([*calls, (self.final, method)], X)

    def __repr__(self) -> str:
        final = self.final and self.final.name
        return f"<Pipeline steps={[step.name for step in self.steps]} final={final!r}>"


def _run(calls: list[tuple[Step, str]], X: npt.ArrayLike) -> npt.NDArray[Any]:
    """Pass ``X`` through one method of each step. The first checks it: an imputer takes NaN."""
    for step, method in calls:
        if not hasattr(step.model, method):
            raise RuntimeError(f"step {step.name!r}, a {step.kind.name}, has no {method}")
    result: Any = X if calls else _args.matrix("X", X).copy()
    for step, method in calls:
        try:
            result = getattr(step.model, method)(result)
        except ValueError as error:
            if type(error) is not ValueError:  # A user's own step keeps its own exceptions.
                raise
            raise ValueError(f"step {step.name!r}: {error}") from error
    return np.asarray(result)


def _split(fields: Fields) -> tuple[list[_StoredStep], _StoredStep | None]:
    """Find a pipeline's steps and its final estimator, without decoding or copying them."""

    def read_step() -> _StoredStep:
        name = fields.text("a step's name", MAX_NAME_BYTES)
        return _StoredStep(name, ModelKind.from_code(fields.get_int()), fields.block("a step"))

    count = fields.count("the step count", 0, MAX_STEPS, item_bytes=12)
    steps = [read_step() for _ in range(count)]
    final = read_step() if fields.flag() else None
    for step in steps:
        if step.kind not in _TRANSFORMERS:
            raise ValueError(f"step {step.name!r} must be a transformer, got {step.kind.name}")
    if final and final.kind in _NOT_ESTIMATORS:
        raise ValueError(f"final step {final.name!r} must be an estimator, got {final.kind.name}")
    return steps, final


def _count_steps(steps: list[_StoredStep], final: _StoredStep | None, depth: int) -> int:
    """Count the steps at all levels, and enforce the limits before any step is decoded."""
    if depth > MAX_DEPTH:
        raise ValueError(f"pipelines nest at most {MAX_DEPTH} deep, got more")
    count = len(steps)
    for step in (*steps, final):
        if step and step.kind is ModelKind.PIPELINE:
            inner, inner_final = _split(Fields(step.payload))
            count += (inner_final is not None) + _count_steps(inner, inner_final, depth + 1)
        if count > MAX_STEPS:
            raise ValueError(f"a pipeline has at most {MAX_STEPS} steps at all levels, got more")
    return count


def _count_terms(model: object) -> int:
    """The columns that polynomials give. Every other step needs bytes for each of its columns."""
    if isinstance(model, Pipeline):
        return sum(_count_terms(step.model) for step in (*model.steps, model.final) if step)
    return model.output_features if isinstance(model, PolynomialFeatures) else 0


def _transforms(step: Step) -> bool:
    """False for an estimator, and for a pipeline with no transformer, which would only copy X."""
    if isinstance(step.model, Pipeline):
        return any(_transforms(inner) for inner in (*step.model.steps, step.model.final) if inner)
    return step.kind in _TRANSFORMERS


def _decode_step(step: _StoredStep) -> Step:
    try:
        return Step(step.name, step.kind, decode(step.kind, step.payload))
    # A registered reader can fail in any way on a payload that is not in its own layout, and the
    # pipeline must then still load, as bytes.
    except Exception as error:
        reason = error if isinstance(error, ValueError) else repr(error)
        raise ValueError(f"step {step.name!r}: {reason}") from error


def _width(step: Step, attribute: str) -> int | None:
    """A built-in model's count of columns. Nothing is assumed about a user's own."""
    built_in_model = isinstance(step.model, DecodedModel | Model)
    return getattr(step.model, attribute, None) if built_in_model else None
