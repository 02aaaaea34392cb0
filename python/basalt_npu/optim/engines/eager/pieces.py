"""How a large tensor is cut into pieces, so that the formula's temporaries stay small."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from basalt_npu.optim._layout import SCALE_COLS, Layout, Shape
from basalt_npu.optim._slot import Slot

BATCH, ROWS, COLS = range(3)

# The formula holds at most this many float32 temporaries for each weight and for each factor.
_FLOATS_A_WEIGHT, _FLOATS_A_FACTOR = 7, 6
# They may take 128 MiB, or two copies of the tensor if that is more.
MOST_FLOATS = 2**25
# An axis of this length can be cut into pieces of nearly equal size.
_LONG_AXIS = 64


class Task(NamedTuple):
    """A slot with its tensors and its count, for the length of one step.

    Attributes:
        position: The slot's place in its program.
    """

    slot: Slot
    param: Tensor
    grad: Tensor
    state: Mapping[str, Any]
    steps: int
    position: int


class Piece(NamedTuple):
    """A range along one axis of a parameter that is seen as (batch, rows, cols)."""

    number: int
    axis: int
    start: int
    length: int
    is_last: bool

    def of(self, tensor: Tensor, shape: Shape) -> tuple[Tensor, Shape]:
        """This part of a tensor that is seen as ``shape``, and the shape of the part."""
        part = (*shape[: self.axis], self.length, *shape[self.axis + 1 :])
        if _has_matrix_view(tensor):
            return tensor.view(shape).narrow(self.axis, self.start, self.length), part
        inner = shape[self.axis] // len(tensor)
        return tensor.narrow(0, self.start // inner, self.length // inner), part

    def of_scales(self) -> "Piece":
        """The range of the int8 momentum's scales that belongs to this piece."""
        if self.axis != COLS:
            return self
        return self._replace(start=self.start // SCALE_COLS, length=-(-self.length // SCALE_COLS))


def temporary_floats(layout: Layout) -> int:
    factors = layout.batch * (layout.rows + layout.cols) if layout.factored else 0
    return _FLOATS_A_WEIGHT * layout.size + _FLOATS_A_FACTOR * factors


def pieces_of(task: Task) -> list[Piece]:
    """The pieces in which a task steps. There are none if it can step in one go."""
    layout = task.slot.layout
    lengths = (layout.batch, layout.rows, layout.cols)
    room, floats = max(MOST_FLOATS, 2 * layout.size), temporary_floats(layout)
    strided = not (task.param.is_contiguous() and task.grad.is_contiguous())
    if floats + 2 * layout.size * strided <= room or not layout.size:
        return []
    if _has_matrix_view(task.param) and _has_matrix_view(task.grad):
        axis = max(range(3), key=lambda each: min(lengths[each], _LONG_AXIS))
        unit = SCALE_COLS if axis == COLS else 1
    else:
        axis = BATCH if layout.batch > 1 else ROWS
        unit = lengths[axis] // layout.shape[0]
    if strided or max(lengths[:axis], default=1) > 1:
        floats += 3 * layout.size  # A piece that is not contiguous is copied.
    if layout.factored and axis != BATCH:
        room -= layout.batch * lengths[axis]  # These sums last through the step.
    units = -(-lengths[axis] // unit)
    count = min(-(-floats // room), units)
    # No piece is larger than the first, so a lack of memory shows before anything is written.
    ends = [min(-(-units * number // count) * unit, lengths[axis]) for number in range(count + 1)]
    pieces = [Piece(n, axis, ends[n], ends[n + 1] - ends[n], n == count - 1) for n in range(count)]
    return pieces if count > 1 else []


def _has_matrix_view(tensor: Tensor) -> bool:
    """If not, as for a channels-last convolution, the tensor is cut along its own first axis."""
    return tensor.dim() <= 2 or tensor.is_contiguous()
