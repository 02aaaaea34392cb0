"""What the step hands to an engine: one task for each parameter."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from basalt_npu.optim._layout import Layout
from basalt_npu.optim._options import Options

State = dict[str, Any]


@dataclass(frozen=True)
class Shard:
    """The size of a shard's whole parameter, and the flat float32 sums that the shards add up.

    ``sums`` starts as zeros and always has ``norm``. It has the others of ``Layout.sums`` if other
    shards hold other rows or columns of the same matrices.
    """

    global_rows: int
    global_cols: int
    global_size: int
    sums: dict[str, Tensor]


class Task(NamedTuple):
    """One parameter's step, on this rank's tensors. The extension reads the fields by position.

    Attributes:
        options: The group's, with bias correction already applied to the rate and the decay.
        noise_key: The key to the rounding noise: the parameter's own, plus the step count.
        position: The parameter's place in its group, which is number ``group_index``.
    """

    param: Tensor
    grad: Tensor
    state: State
    options: Options
    layout: Layout
    noise_key: int
    shard: Shard | None
    group_index: int
    position: int


def subkey(key: int, index: int) -> int:
    """A 63-bit key for part number ``index`` of a random stream (SplitMix64's output function)."""
    mask = 2**64 - 1
    x = (key + (index + 1) * 0x9E3779B97F4A7C15) & mask
    x = ((x ^ (x >> 30)) * 0xBF58476D1CE4E5B9) & mask
    x = ((x ^ (x >> 27)) * 0x94D049BB133111EB) & mask
    return (x ^ (x >> 31)) >> 1
