"""Training state, as the entries of a checkpoint file that have reserved names.

Other readers narrow every value to float32, so whatever is stored here is exact in float32.

An object with such state (a dropout, optimizer or schedule) stores it in ``_save_training_state``.
It reads it in ``_plan_restore``, which checks everything, changes nothing and returns assignments.
"""

import math
import struct
from collections.abc import Callable, Iterator

import numpy as np
import torch

from basalt_sim.common.scalars import FLOAT32_MAX

from ..core import ModelFormatException
from ._checks import Floats

RESERVED = "__basalt__/"
_DIGITS = struct.Struct(">4H")

# One change of a restore. All are planned first, and none can fail, so a restore is never partial.
Assignment = Callable[[], object]


def to_digits(value: int) -> Floats:
    """An unsigned 64-bit integer as four digits in base 65536, the highest first."""
    return np.array(_DIGITS.unpack(value.to_bytes(8, "big")), np.float32)


class TrainingState:
    """The entries whose names start with one prefix, read and written by the rest of the name."""

    def __init__(self, entries: dict[str, Floats], prefix: str = RESERVED) -> None:
        self._entries = entries
        self._prefix = prefix

    def section(self, name: str) -> "TrainingState":
        """The entries under ``name/``."""
        return TrainingState(self._entries, f"{self._prefix}{name}/")

    def __iter__(self) -> Iterator[str]:
        """The keys, in the order of the file."""
        names = (name for name in self._entries if name.startswith(self._prefix))
        return (name.removeprefix(self._prefix) for name in names)

    def __bool__(self) -> bool:
        return any(True for _ in self)

    def __contains__(self, key: str) -> bool:
        return self._prefix + key in self._entries

    def put_tensor(self, key: str, value: torch.Tensor) -> None:
        self._entries[self._prefix + key] = value.float().numpy(force=True).ravel()

    def put_integer(self, key: str, value: int) -> None:
        self._entries[self._prefix + key] = to_digits(value)

    def put_float(self, key: str, value: float) -> None:
        self.put_integer(key, int.from_bytes(struct.pack(">d", value), "big"))

    def put_shape(self, key: str, shape: tuple[int, ...]) -> None:
        self._entries[self._prefix + key] = np.concatenate(list(map(to_digits, shape)))

    def shape(self, key: str) -> tuple[int, ...]:
        """What ``put_shape`` stored: an integer for each axis."""
        axes = max(1, self._entries[self._prefix + key].size // 4)
        return tuple(self._decode(key, part) for part in self._get(key, 4 * axes).reshape(-1, 4))

    def tensor(
        self, key: str, shape: tuple[int, ...], *, non_negative: bool = False
    ) -> torch.Tensor:
        values = self._get(key, math.prod(shape))
        if not np.isfinite(values).all() or (non_negative and values.min() < 0):
            raise self.corrupt(key, "finite" + " and non-negative" * non_negative)
        return torch.from_numpy(values).view(shape).clone()

    def integer(self, key: str) -> int:
        return self._decode(key, self._get(key, 4))

    def _decode(self, key: str, values: Floats) -> int:
        digits = values.tolist()
        if not all(0 <= digit < 65536 and digit.is_integer() for digit in digits):
            raise self.corrupt(key, f"four digits in base 65536, got {digits}")
        return int.from_bytes(_DIGITS.pack(*map(int, digits)), "big")

    def count(self, key: str) -> int:
        """An integer that fits a signed 64 bits."""
        if (value := self.integer(key)) >= 2**63:
            raise self.corrupt(key, f"below 2^63, got {value}")
        return value

    def rate(self, key: str) -> float:
        """A learning rate that ``put_float`` stored."""
        value: float = struct.unpack(">d", self.integer(key).to_bytes(8, "big"))[0]
        if not 0 <= value <= FLOAT32_MAX:
            raise self.corrupt(key, f"finite and non-negative, got {value}")
        return value

    def _get(self, key: str, size: int) -> Floats:
        name = self._prefix + key
        if name not in self._entries:
            raise ValueError(f"the checkpoint must hold {name!r} to resume, but lacks it")
        if (got := self._entries[name].size) != size:
            raise ValueError(f"the checkpoint's {name!r} must have {size} values, got {got}")
        return self._entries[name]

    def corrupt(self, key: str, expected: str) -> ModelFormatException:
        """The error for an entry that is not as ``expected``."""
        return ModelFormatException(f"the checkpoint's {self._prefix + key!r} must be {expected}")
