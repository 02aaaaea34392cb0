"""The ``.bsl`` file: a header with a checksum, then one model's payload."""

import os
import stat
import struct
from typing import Any, TypeVar, overload

import google_crc32c

from basalt_npu._common.magic import CHECKPOINT_MAGIC, MODEL_MAGIC
from basalt_sim.common import scalars
from basalt_sim.common.files import StrPath, atomic_write

from ._dispatch import decode_or_keep
from ._errors import ModelFormatException
from ._kind import ModelKind, Persistable
from ._opaque import OpaqueModel  # Pickles from before _opaque.py name it in this module.
from ._stream import ModelWriter

_T = TypeVar("_T")

_VERSION = 2
_HEADER = struct.Struct(">4siiiQ")  # magic, version, kind, payload length, CRC32C
_PREFIX = struct.Struct(">4sii")


def save_model(path: StrPath, model: Persistable) -> None:
    """Store ``model`` as a ``.bsl`` file. If this fails, what was at ``path`` is untouched."""
    if not isinstance(model, Persistable):
        raise TypeError(f"model must have kind and write(writer), got {type(model).__name__}")
    kind = scalars.instance("model.kind", model.kind, ModelKind)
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
    """Read a ``.bsl`` file.

    A payload that its class in ``basalt_npu.core.models`` cannot decode may be in a user's own
    layout. It loads as a plain ``OpaqueModel``, whose ``reason`` says what is wrong with it.

    Args:
        path: The file.
        expected: The class that the model must have.

    Raises:
        ModelFormatException: The file is damaged, of another version, or of another class.
    """
    if expected is not None:
        scalars.instance("expected", expected, type)
    try:
        kind, payload = _read_payload(path)
        model = decode_or_keep(kind, payload)
    except ModelFormatException as error:
        raise ModelFormatException(f"{os.fspath(path)}: {error}") from error
    if expected is not None and not isinstance(model, expected):
        reason = model.reason if isinstance(model, OpaqueModel) else None
        raise ModelFormatException(
            f"{os.fspath(path)}: expected a {expected.__name__}, got a {kind.name} model"
            + (f" that is not decoded: {reason}" if reason else "")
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


def _unpack(layout: struct.Struct, head: bytes) -> tuple[Any, ...]:
    if len(head) < layout.size:
        raise ModelFormatException(f"the header needs {layout.size} bytes, got {len(head)}")
    return layout.unpack(head)


def _kind(magic: bytes, version: int, code: int) -> ModelKind:
    if magic == CHECKPOINT_MAGIC:
        raise ModelFormatException(
            "this is a training checkpoint, not a .bsl model: "
            "open it with basalt_npu.runtime.Checkpoint.load"
        )
    if magic != MODEL_MAGIC:
        raise ModelFormatException(f"the magic of a .bsl file is {MODEL_MAGIC!r}, got {magic!r}")
    if version != _VERSION:
        raise ModelFormatException(f"the format version must be {_VERSION}, got {version}")
    return ModelKind.from_code(code)
