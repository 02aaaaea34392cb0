"""The ``.bsl`` file: a header with a checksum, then one model's payload."""

import os
import stat
import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar, overload

import google_crc32c

from basalt_npu._common.files import StrPath, atomic_write
from basalt_npu._common.magic import MODEL_MAGIC

from . import _args
from ._errors import ModelFormatException
from ._kind import ModelKind, Persistable
from ._kmeans import KMeans
from ._naive_bayes import GaussianNaiveBayes
from ._ridge import Ridge
from ._stream import ModelReader, ModelWriter, byte_view
from ._tree_models import DecisionTree, HistogramGradientBoosting, RandomForest

_T = TypeVar("_T")
Reader = Callable[[ModelReader], object]

_VERSION = 2
_HEADER = struct.Struct(">4siiiQ")  # magic, version, kind, payload length, CRC32C
_PREFIX = struct.Struct(">4sii")

_BUILT_IN: dict[ModelKind, Reader] = {
    ModelKind.DECISION_TREE: DecisionTree.read,
    ModelKind.GAUSSIAN_NAIVE_BAYES: GaussianNaiveBayes.read,
    ModelKind.HISTOGRAM_BOOSTING: HistogramGradientBoosting.read,
    ModelKind.KMEANS: KMeans.read,
    ModelKind.RANDOM_FOREST: RandomForest.read,
    ModelKind.RIDGE: Ridge.read,
}
_readers = dict(_BUILT_IN)


@dataclass(frozen=True)
class OpaqueModel:
    """A model of a kind that has no reader. It cannot predict, and saves back to the same bytes."""

    kind: ModelKind
    payload: bytes

    def __post_init__(self) -> None:
        _args.instance("kind", self.kind, ModelKind)
        if not isinstance(self.payload, bytes):
            object.__setattr__(self, "payload", bytes(byte_view("payload", self.payload)))

    def write(self, writer: ModelWriter) -> None:
        writer.put_bytes(self.payload)

    def __repr__(self) -> str:
        return f"<OpaqueModel kind={self.kind.name} bytes={len(self.payload)}>"


def register_reader(kind: ModelKind, read: Reader | None) -> None:
    """Have ``load_model`` decode files of ``kind`` with ``read``; None makes them opaque again.

    ``read`` must consume the whole payload. A ``ValueError`` from it is reported as a
    ``ModelFormatException``. The six kinds that have a class here keep their own readers.
    """
    if _args.instance("kind", kind, ModelKind) in _BUILT_IN:
        raise ValueError(f"kind must be one without a built-in reader, got {kind.name}")
    if read is None:
        _readers.pop(kind, None)
    elif callable(read):
        _readers[kind] = read
    else:
        raise TypeError(f"read must be callable or None, got {type(read).__name__}")


def save_model(path: StrPath, model: Persistable) -> None:
    """Store ``model`` as a ``.bsl`` file. If this fails, what was at ``path`` is untouched."""
    if not isinstance(model, Persistable):
        raise TypeError(f"model must have kind and write(writer), got {type(model).__name__}")
    kind = _args.instance("model.kind", model.kind, ModelKind)
    writer = ModelWriter()
    model.write(writer)
    payload = writer.to_byte_array()
    with atomic_write(path) as file:
        file.write(
            _HEADER.pack(MODEL_MAGIC, _VERSION, kind, len(payload), google_crc32c.value(payload))
        )
        file.write(payload)


@overload
def load_model(path: StrPath, expected: None = None) -> Any: ...
@overload
def load_model(path: StrPath, expected: type[_T]) -> _T: ...
def load_model(path: StrPath, expected: type[object] | None = None) -> Any:
    """Read a ``.bsl`` file. A kind that has no reader gives an ``OpaqueModel``.

    Args:
        path: The file.
        expected: The class that the model must have.

    Raises:
        ModelFormatException: The file is damaged, of another version, or of another class.
    """
    if expected is not None:
        _args.instance("expected", expected, type)
    try:
        kind, payload = _read_payload(path)
        model = _decode(kind, payload)
    except ModelFormatException as error:
        raise ModelFormatException(f"{os.fspath(path)}: {error}") from error
    if expected is not None and not isinstance(model, expected):
        raise ModelFormatException(
            f"{os.fspath(path)}: expected a {expected.__name__}, got a {kind.name} model"
        )
    return model


def peek_kind(path: StrPath) -> ModelKind:
    """Read a file's kind from its first twelve bytes, checking nothing beyond them."""
    with open(os.fspath(path), "rb") as file:
        return _kind(*_unpack(_PREFIX, file.read(_PREFIX.size)))


def _read_payload(path: StrPath) -> tuple[ModelKind, bytes]:
    with open(os.fspath(path), "rb", buffering=_HEADER.size) as file:
        status = os.fstat(file.fileno())
        if not stat.S_ISREG(status.st_mode):
            raise OSError(f"path must name a regular file, got {os.fspath(path)!r}")
        magic, version, code, length, checksum = _unpack(_HEADER, file.read(_HEADER.size))
        kind = _kind(magic, version, code)
        # Before the read, which would allocate as much as the header claims.
        if length != (present := status.st_size - _HEADER.size):
            raise ModelFormatException(f"the header promises {length} payload bytes, got {present}")
        payload = file.read(length)
    if (computed := google_crc32c.value(payload)) != checksum:
        raise ModelFormatException(
            f"the payload's CRC32C must be {checksum:08x}, got {computed:08x}"
        )
    return kind, payload


def _decode(kind: ModelKind, payload: bytes) -> object:
    read = _readers.get(kind)
    if read is None:
        return OpaqueModel(kind, payload)
    reader = ModelReader(payload)
    try:
        model = read(reader)
    except ModelFormatException:
        raise
    except ValueError as error:
        raise ModelFormatException(f"invalid {kind.name} payload: {error}") from error
    reader.require_fully_consumed()
    return model


def _unpack(layout: struct.Struct, head: bytes) -> tuple[Any, ...]:
    if len(head) < layout.size:
        raise ModelFormatException(f"the header needs {layout.size} bytes, got {len(head)}")
    return layout.unpack(head)


def _kind(magic: bytes, version: int, code: int) -> ModelKind:
    if magic != MODEL_MAGIC:
        raise ModelFormatException(f"the magic of a .bsl file is {MODEL_MAGIC!r}, got {magic!r}")
    if version != _VERSION:
        raise ModelFormatException(f"the format version must be {_VERSION}, got {version}")
    return ModelKind.from_code(code)
