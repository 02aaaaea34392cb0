"""What the fitted models have in common."""

import abc
from collections.abc import Hashable, Iterable
from typing import Any, ClassVar, TypeVar

import numpy as np
import numpy.typing as npt

from basalt_npu._common.frames import require_columns

from . import _args
from ._args import Floats
from ._errors import ModelFormatException
from ._kind import ModelKind
from ._stream import ModelReader, ModelWriter

Names = Iterable[Hashable] | None

_Self = TypeVar("_Self", bound="Model")


class Immutable:
    """Lets each attribute be set once, so that a constructor's checks stay true."""

    def __setattr__(self, name: str, value: object) -> None:
        if hasattr(self, name):
            raise AttributeError(
                f"{type(self).__name__} is immutable; make a new one to set {name}"
            )
        super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Pickling and deep copying make arrays writable again.
        for name, value in state.items():
            setattr(self, name, _refrozen(value))


def _refrozen(value: object) -> object:
    if type(value) is tuple:
        return tuple(map(_refrozen, value))
    return _args.frozen(value) if isinstance(value, np.ndarray) else value


class Model(Immutable, abc.ABC):
    """A fitted model. Its constructor checks everything, for callers and for files alike.

    Attributes:
        feature_names: The columns that a data frame must have, or None. A file does not hold them.
    """

    kind: ClassVar[ModelKind]
    features: int
    feature_names: tuple[Hashable, ...] | None

    @abc.abstractmethod
    def write(self, writer: ModelWriter) -> None:
        """Append this model's payload."""

    @classmethod
    def read(cls: type[_Self], reader: ModelReader) -> _Self:
        """Read what ``write`` wrote, or raise ``ModelFormatException``."""
        try:
            return cls._read(reader)
        except ValueError as error:
            raise ModelFormatException(f"invalid {cls.kind.name} payload: {error}") from error

    @classmethod
    @abc.abstractmethod
    def _read(cls: type[_Self], reader: ModelReader) -> _Self: ...

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"feature_names": None} | state)  # Pickles of 0.1.0 have no names.

    def _set_features(self, features: int, names: Names) -> None:
        self.features = features
        self.feature_names = None if names is None else tuple(names)
        if self.feature_names is not None and len(self.feature_names) != features:
            raise ValueError(
                f"feature_names needs one name for each of the {features} features, "
                f"got {len(self.feature_names)}"
            )

    def _rows(self, X: npt.ArrayLike) -> Floats:
        """``X`` with the model's columns. The caller checks that it is finite."""
        require_columns("X", X, self.feature_names)
        return _args.matrix("X", X, self.features)

    def _describe(self, **fields: object) -> str:
        shown = (f"{name}={value!r}" for name, value in fields.items())
        return f"<{type(self).__name__} features={self.features} {' '.join(shown)}>"


def parameters(name: str, array: Floats) -> Floats:
    """A model's own finite, read-only copy of an array."""
    return _args.frozen(_args.all_finite(name, array))
