"""Reading a payload's fields by name, with the check that each one needs."""

import math
from collections.abc import Sequence
from typing import TypeVar

from basalt_sim.common import scalars

from . import _args
from ._args import INT32_MAX, Floats
from ._errors import ModelFormatException
from ._stream import ModelReader, read_count

_T = TypeVar("_T")


class Fields(ModelReader):
    """A reader whose errors name the field. Its arrays are read-only."""

    def count(self, name: str, low: int = 1, high: int = INT32_MAX, *, item_bytes: int = 0) -> int:
        """An i32 in a range. If it counts items of at least ``item_bytes``, they must also fit."""
        count = read_count(self, name, low, high)
        self._require_room(name, count * item_bytes)
        return count

    def option(self, name: str, options: Sequence[_T], first: int = 0) -> _T:
        """An i32 that picks one of ``options``, which are numbered from ``first``."""
        return options[self.count(name, first, first + len(options) - 1) - first]

    def flag(self) -> bool:
        """A byte that is true unless it is 0."""
        return self.get_byte() != 0

    def strict_flag(self, name: str) -> bool:
        """A byte that must be 0 or 1."""
        return bool(scalars.integer(name, self.get_byte(), 0, 1))

    def finite(self, name: str, *, at_least: float = -math.inf, above: float = -math.inf) -> float:
        """A finite f64."""
        return scalars.finite(name, self.get_double(), at_least=at_least, above=above)

    def array(self, name: str, *shape: int, finite: bool = True) -> Floats:
        """Row-major f64 values. Only an array that no prediction uses may skip the finite check."""
        self._require_room(name, 8 * math.prod(shape))
        array = self.get_doubles(math.prod(shape))
        array.flags.writeable = False
        array = array.reshape(shape)
        return _args.all_finite(name, array) if finite else array

    def text(self, name: str, max_bytes: int = INT32_MAX) -> str:
        """A byte count, and that much UTF-8."""
        try:
            return str(self.block(name, max_bytes), "utf-8")
        except UnicodeDecodeError as error:
            raise ModelFormatException(f"{name} must be UTF-8: {error}") from None

    def block(self, name: str, max_bytes: int = INT32_MAX) -> memoryview:
        """A byte count, and a view of that many bytes."""
        return self._take(self.count(f"the length of {name}", 0, max_bytes, item_bytes=1))

    def rest(self) -> memoryview:
        """A view of the bytes not yet read, which stay unread."""
        return self._payload[self._position :]

    def _require_room(self, name: str, size: int) -> None:
        if size > self.remaining:
            raise ModelFormatException(f"{name} needs {size} bytes, and {self.remaining} remain")
