"""Big-endian fields, written to and read from a model's payload."""

import struct

import numpy as np
import numpy.typing as npt

from basalt_sim.common import scalars

from . import _args
from ._args import INT32_MAX, Floats, Ints
from ._errors import ModelFormatException

Buffer = bytes | bytearray | memoryview

# The header stores the payload's length as an i32.
_MAX_PAYLOAD = INT32_MAX


class ModelWriter:
    """Collects big-endian fields. Each ``put_*`` returns the writer, and writes no length prefix.

    Args:
        initial_capacity: A positive hint, which changes nothing: the buffer grows as needed.

    Example:
        >>> ModelWriter().put_byte(1).put_int(-2).to_byte_array().hex()
        '01fffffffe'
    """

    def __init__(self, initial_capacity: int = 256) -> None:
        scalars.integer("initial_capacity", initial_capacity, 1)
        self._buffer = bytearray()

    @property
    def size(self) -> int:
        """The bytes written so far."""
        return len(self._buffer)

    def put_byte(self, value: int) -> "ModelWriter":
        """Write a flag, or the low eight bits of an integer."""
        byte = value if isinstance(value, bool) else scalars.integer("value", value) & 0xFF
        return self.put_bytes(bytes([byte]))

    def put_int(self, value: int) -> "ModelWriter":
        """Write a signed integer in four bytes."""
        value = scalars.integer("value", value, -(2**31), 2**31 - 1)
        return self.put_bytes(struct.pack(">i", value))

    def put_long(self, value: int) -> "ModelWriter":
        """Write a signed integer in eight bytes."""
        value = scalars.integer("value", value, -(2**63), 2**63 - 1)
        return self.put_bytes(struct.pack(">q", value))

    def put_double(self, value: float) -> "ModelWriter":
        """Write a float64."""
        return self.put_bytes(struct.pack(">d", scalars.number("value", value)))

    def put_doubles(
        self, values: npt.ArrayLike, offset: int = 0, length: int | None = None
    ) -> "ModelWriter":
        """Write ``values`` in row-major order: all, or ``length`` of them from ``offset``."""
        values = _args.floats("values", values).reshape(-1)
        chosen = values[_args.window("values", values.size, offset, length)]
        return self.put_bytes(chosen.astype(">f8").data)

    def put_ints(self, values: npt.ArrayLike) -> "ModelWriter":
        """Write ``values`` in row-major order, four bytes each."""
        values = _args.integers("values", values, np.int32).reshape(-1)
        return self.put_bytes(values.astype(">i4").data)

    def put_bytes(self, values: Buffer) -> "ModelWriter":
        """Write bytes as they are."""
        view = byte_view("values", values)
        if self.size + len(view) > _MAX_PAYLOAD:
            raise ModelFormatException(
                f"a payload holds at most {_MAX_PAYLOAD} bytes, got {self.size + len(view)}"
            )
        self._buffer += view
        return self

    def to_byte_array(self) -> bytes:
        """A copy of all that has been written."""
        return bytes(self._buffer)


class ModelReader:
    """Reads big-endian fields from a buffer, which it does not copy.

    A read past the end raises ``ModelFormatException`` before anything is allocated or consumed.

    Example:
        >>> reader = ModelReader(bytes.fromhex("01fffffffe"))
        >>> reader.get_byte(), reader.get_int(), reader.remaining
        (1, -2, 0)
    """

    def __init__(self, payload: Buffer) -> None:
        self._payload = byte_view("payload", payload)
        self._position = 0

    @property
    def remaining(self) -> int:
        """The bytes not yet read."""
        return len(self._payload) - self._position

    def get_byte(self) -> int:
        """One byte, as 0 to 255."""
        return self._take(1)[0]

    def get_int(self) -> int:
        """A signed integer of four bytes."""
        return int.from_bytes(self._take(4), "big", signed=True)

    def get_long(self) -> int:
        """A signed integer of eight bytes."""
        return int.from_bytes(self._take(8), "big", signed=True)

    def get_double(self) -> float:
        """One float64."""
        return float(struct.unpack(">d", self._take(8))[0])

    def get_doubles(self, length: int) -> Floats:
        """A new array of ``length`` float64 values."""
        size = 8 * scalars.integer("length", length)
        return np.frombuffer(self._take(size), ">f8").astype(np.float64)

    def get_ints(self, length: int) -> Ints:
        """A new array of ``length`` int32 values."""
        size = 4 * scalars.integer("length", length)
        return np.frombuffer(self._take(size), ">i4").astype(np.int32)

    def get_bytes(self, length: int) -> bytes:
        """A copy of the next ``length`` bytes."""
        return bytes(self._take(scalars.integer("length", length)))

    def require_fully_consumed(self) -> None:
        """Raise ``ModelFormatException`` if any bytes remain."""
        if self.remaining:
            raise ModelFormatException(f"{self.remaining} bytes are left over after the last field")

    def _take(self, size: int) -> memoryview:
        start = self._position
        if not 0 <= size <= len(self._payload) - start:
            raise ModelFormatException(
                f"the field at byte {start} of the payload needs {size} bytes, "
                f"and {self.remaining} remain"
            )
        self._position += size
        return self._payload[start : self._position]


def read_count(reader: ModelReader, name: str, low: int = 1, high: int = INT32_MAX) -> int:
    """An i32 from ``low`` to ``high``."""
    count = reader.get_int()
    if not low <= count <= high:
        expected = low if low == high else f"between {low} and {high}"
        raise ModelFormatException(f"{name} must be {expected}, got {count}")
    return count


def byte_view(name: str, value: Buffer) -> memoryview:
    """A flat view of the bytes of ``value``, which is copied only if it is not contiguous."""
    try:
        view = memoryview(value)
    except TypeError:
        raise TypeError(f"{name} must be bytes-like, got {type(value).__name__}") from None
    return view.cast("B") if view.c_contiguous and view.nbytes else memoryview(view.tobytes())
