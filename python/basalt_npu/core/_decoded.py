"""The base classes of the models that come only from files."""

import abc
from typing import Any

import numpy as np
import numpy.typing as npt
from typing_extensions import Self

from . import _args
from ._args import Floats
from ._errors import ModelFormatException
from ._fields import Fields
from ._opaque import OpaqueModel
from ._stream import Buffer, byte_view


class DecodedModel(OpaqueModel, abc.ABC):
    """A model that keeps the payload that it was decoded from, and saves by writing that back.

    A subclass names its ``kind``, sets its attributes in ``_read``, and adds its methods.

    Raises:
        ModelFormatException: The payload is not a sound model of this class.
    """

    features: int | None
    reason = None

    def __init__(self, payload: Buffer) -> None:
        view = byte_view("payload", payload)
        # A step shares its pipeline's bytes, so that nesting does not multiply them.
        self._payload = payload if isinstance(view.obj, bytes) else bytes(view)
        fields = Fields(self._payload)
        try:
            self._read(fields)
            fields.require_fully_consumed()
        except ValueError as error:
            raise ModelFormatException(f"invalid {self.kind.name} payload: {error}") from error

    @classmethod
    def read_embedded(cls, fields: Fields) -> Self:
        """Read a model that lies within another's payload, with no length before it."""
        model, rest = super().__new__(cls), fields.rest()
        model._read(fields)
        model._payload = rest[: len(rest) - fields.remaining]
        return model

    @abc.abstractmethod
    def _read(self, fields: Fields) -> None:
        """Set the attributes from the payload, or raise ``ValueError``."""

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_payload": self.payload}  # A view cannot be pickled.

    def __repr__(self) -> str:
        return f"<{type(self).__name__} features={self.features} bytes={len(self._payload)}>"


class TableModel(DecodedModel):
    """A model whose input has shape (rows, features)."""

    features: int

    def _rows(self, X: npt.ArrayLike) -> Floats:
        return _args.finite_matrix("X", X, self.features)


class Transformer(TableModel):
    """A model that maps rows of ``features`` columns to rows of ``output_features``."""

    output_features: int

    @abc.abstractmethod
    def transform(self, X: npt.ArrayLike) -> Floats:
        """Shape (rows, output_features)."""

    def predict(self, X: npt.ArrayLike) -> Floats:
        """The result of ``transform``, flattened row by row."""
        return np.ravel(self.transform(X))

    def _transformed_rows(self, X: npt.ArrayLike) -> Floats:
        return _args.finite_matrix("X", X, self.output_features)
