"""The bytes of a version 1 checkpoint, as docs/basalt/checkpoints.md lays them out."""

import codecs
import os
import struct
import zlib
from collections.abc import Iterator, Mapping
from typing import BinaryIO, NamedTuple

import numpy as np

from basalt_npu._common.magic import CHECKPOINT_MAGIC, MODEL_MAGIC
from basalt_sim.common.files import StrPath, atomic_write
from basalt_sim.common.scalars import FLOAT32_MAX

from ..core import ModelFormatException
from ._checks import Floats
from ._training_state import RESERVED, to_digits

VERSION = 1
INT32_MAX = 2**31 - 1
CHECKSUM = RESERVED + "crc32"

_HEADER = struct.Struct(">4siiddqi")
_LENGTH = struct.Struct(">i")
_VALUE = np.dtype(">f8")
# Values are converted this many bytes at a time, so that a large tensor is never held as float64.
_CHUNK = 1 << 18


class Header(NamedTuple):
    epoch: int
    loss: float
    learning_rate: float
    step: int


def round_to_float32(value: float) -> float:
    """The value that the file's readers will see."""
    with np.errstate(over="ignore"):
        return float(np.float32(value))


def write(path: StrPath, header: Header, entries: Mapping[str, Floats], *, checksum: bool) -> None:
    """Replace ``path``. Any file with reserved entries needs the ``checksum``, as its last."""
    with atomic_write(path) as file:
        crc = 0
        for piece in _encode(header, entries, len(entries) + checksum):
            file.write(piece)
            crc = zlib.crc32(piece, crc)
        if checksum:
            file.writelines(_encode_entry(CHECKSUM, to_digits(crc)))


def _encode(header: Header, entries: Mapping[str, Floats], count: int) -> Iterator[bytes]:
    yield _HEADER.pack(CHECKPOINT_MAGIC, VERSION, *header, count)
    for name, values in entries.items():
        yield from _encode_entry(name, values)


def _encode_entry(name: str, values: Floats) -> Iterator[bytes]:
    if values.size > INT32_MAX:
        raise ModelFormatException(
            f"an entry holds at most {INT32_MAX} values, got {values.size} for {name!r}"
        )
    encoded = name.encode()
    yield _LENGTH.pack(len(encoded)) + encoded + _LENGTH.pack(values.size)
    stride = _CHUNK // _VALUE.itemsize
    for first in range(0, values.size, stride):
        yield values[first : first + stride].astype(_VALUE).tobytes()


def read(path: StrPath) -> tuple[Header, dict[str, Floats]]:
    """Check the whole file in constant memory, and only then load its values."""
    with open(os.fspath(path), "rb") as file:
        try:
            reader = _Reader(file)
            header, count = reader.header()
            reader.verify(count)
            entries = reader.entries(count)
        except ModelFormatException as error:
            raise ModelFormatException(f"{os.fspath(path)}: {error}") from None
    entries.pop(CHECKSUM, None)
    return header, entries


class _Reader:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._size = os.fstat(file.fileno()).st_size
        self._position = 0

    def header(self) -> tuple[Header, int]:
        # First, since a model file can be shorter than a checkpoint's header.
        magic = self._take(len(CHECKPOINT_MAGIC))
        if magic != CHECKPOINT_MAGIC:
            advice = ": this is a .bsl model file, which basalt_npu.core.load_model reads"
            raise ModelFormatException(
                f"a checkpoint starts with {CHECKPOINT_MAGIC!r}, got {magic!r}"
                + (advice if magic == MODEL_MAGIC else "")
            )
        self._seek(0)
        _, version, epoch, loss, rate, step, count = _HEADER.unpack(self._take(_HEADER.size))
        if version != VERSION:
            raise ModelFormatException(f"the version must be {VERSION}, got {version}")
        if not 0 <= rate <= FLOAT32_MAX:
            raise ModelFormatException(
                f"the learning rate must be finite and non-negative, got {rate}"
            )
        if step < 0:
            raise ModelFormatException(f"the step must be non-negative, got {step}")
        self._require_room("the entry count", count, 2 * _LENGTH.size)
        return Header(epoch, round_to_float32(loss), round_to_float32(rate), step), count

    def verify(self, count: int) -> None:
        has_checksum, last = False, self._position
        for _ in range(count):
            last = self._position
            has_checksum |= self._skip_name()
            size = self._length("an element count", _VALUE.itemsize)
            self._seek(self._position + size * _VALUE.itemsize)
        if self._position != self._size:
            raise ModelFormatException(
                f"the file must end after its last entry, at byte {self._position}, "
                f"but has {self._size} bytes"
            )
        if has_checksum:
            self._verify_checksum(last)

    def entries(self, count: int) -> dict[str, Floats]:
        self._seek(_HEADER.size)
        entries = {}
        for _ in range(count):
            name = self._take(self._length("a name length", 1)).decode()
            values = np.empty(self._length("an element count", _VALUE.itemsize), np.float32)
            filled = 0
            with np.errstate(over="ignore", invalid="ignore"):
                for chunk in self._chunks(values.size * _VALUE.itemsize):
                    wide = np.frombuffer(chunk, _VALUE)
                    values[filled : filled + wide.size] = wide
                    filled += wide.size
            entries[name] = values
        return entries

    def _skip_name(self) -> bool:
        """Pass over a name, and say whether it is reserved. A bad length can span the file."""
        decoder = codecs.getincrementaldecoder("utf-8")()
        reserved = False
        try:
            for index, chunk in enumerate(self._chunks(self._length("a name length", 1))):
                reserved |= index == 0 and chunk.startswith(RESERVED.encode())
                decoder.decode(chunk)
            decoder.decode(b"", final=True)
        except UnicodeDecodeError:
            raise ModelFormatException(
                f"a name must be UTF-8, but the one before byte {self._position} is not"
            ) from None
        return reserved

    def _verify_checksum(self, last: int) -> None:
        self._seek(0)
        crc = 0
        for chunk in self._chunks(last):
            crc = zlib.crc32(chunk, crc)
        expected = b"".join(_encode_entry(CHECKSUM, to_digits(crc)))
        if self._size - last != len(expected) or self._take(len(expected)) != expected:
            raise ModelFormatException("the checksum does not match: the file is corrupt")

    def _length(self, what: str, item_bytes: int) -> int:
        length: int = _LENGTH.unpack(self._take(_LENGTH.size))[0]
        self._require_room(what, length, item_bytes)
        return length

    def _require_room(self, what: str, length: int, item_bytes: int) -> None:
        room = (self._size - self._position) // item_bytes
        if not 0 <= length <= room:
            raise ModelFormatException(
                f"{what} before byte {self._position} must be from 0 to {room} to fit the file, "
                f"got {length}: the file is truncated or corrupt"
            )

    def _chunks(self, size: int) -> Iterator[bytes]:
        # Small beside the file, since a chunk is held with its decoded form and its successor.
        stride = min(_CHUNK, max(64, self._size // 64 * _VALUE.itemsize))
        for done in range(0, size, stride):
            yield self._take(min(stride, size - done))

    def _take(self, size: int) -> bytes:
        data = self._file.read(size)
        self._position += len(data)
        if len(data) != size:
            raise ModelFormatException(f"the file is truncated: it ends at byte {self._position}")
        return data

    def _seek(self, position: int) -> None:
        self._position = self._file.seek(position)
