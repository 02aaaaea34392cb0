"""The table of readers, by which ``load_model`` and pipelines turn a payload into a model."""

from collections.abc import Callable
from typing import Any, TypeVar

from basalt_sim.common import scalars

from ._errors import ModelFormatException
from ._kind import ModelKind
from ._opaque import OpaqueModel
from ._stream import Buffer, ModelReader

Reader = Callable[[ModelReader], object]
_Class = TypeVar("_Class", bound=type[Any])

_built_in: dict[ModelKind, type[Any]] = {}
_registered: dict[ModelKind, Reader] = {}


def built_in(cls: _Class) -> _Class:
    """Make the decorated class the one that reads payloads of its ``kind``."""
    _built_in[cls.kind] = cls
    return cls


def register_reader(kind: ModelKind, read: Reader | None) -> None:
    """Decode payloads of ``kind`` with ``read``, in files and in pipelines. None undoes that.

    ``read`` must consume the whole payload. A ``ValueError`` from it is reported as a
    ``ModelFormatException``. It can take the place of any class of ``basalt_npu.core.models``;
    the other six kinds keep their own readers.
    """
    if not _is_open(scalars.instance("kind", kind, ModelKind)):
        raise ValueError(f"kind must be one of basalt_npu.core.models, got {kind.name}")
    if read is None:
        _registered.pop(kind, None)
    elif callable(read):
        _registered[kind] = read
    else:
        raise TypeError(f"read must be callable or None, got {type(read).__name__}")


def decode(kind: ModelKind, payload: Buffer) -> object:
    """The model that ``payload`` holds, or a ``ModelFormatException``."""
    try:
        if _is_open(kind) and kind not in _registered:
            return _built_in[kind](payload)
        reader = ModelReader(payload)
        model = (_registered[kind] if kind in _registered else _built_in[kind].read)(reader)
    except ModelFormatException:
        raise
    except ValueError as error:
        raise ModelFormatException(f"invalid {kind.name} payload: {error}") from error
    reader.require_fully_consumed()
    return model


def decode_or_keep(kind: ModelKind, payload: bytes) -> object:
    """As ``decode``, but a payload that may be in a user's own layout is kept as bytes."""
    try:
        return decode(kind, payload)
    except ModelFormatException as error:
        if not _is_open(kind) or kind in _registered:
            raise
        return OpaqueModel(kind, payload, reason=str(error))


def _is_open(kind: ModelKind) -> bool:
    """Whether users may store payloads of their own under this kind."""
    return issubclass(_built_in[kind], OpaqueModel)
