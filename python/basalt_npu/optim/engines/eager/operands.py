"""Brings the tensors of some like tasks into the form that the formula takes, and back."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from basalt_npu._common.torch_private import copy_each
from basalt_npu.optim._layout import Layout, Shape
from basalt_npu.optim._slot import subkey
from basalt_npu.optim._upload import upload
from basalt_npu.optim.engines.eager.pieces import Piece, Task

# Tensors up to this size cost more in calls than in bytes, so they are copied into batches.
SMALL = 2**20


class Factors(NamedTuple):
    """A value for each row and a value for each column."""

    row: Tensor
    col: Tensor


def padded_size(layout: Layout) -> int:
    """Small vectors are padded with zeros to a power of two, so that many share a batch."""
    if layout.factored or not 0 < layout.size <= SMALL:
        return layout.size
    return max(64, 1 << (layout.size - 1).bit_length())


class Stack:
    """One tensor of each task, as a single tensor of four axes.

    That is a view for one contiguous tensor. Otherwise it is a copy, which ``store`` writes back.
    """

    def __init__(self, originals: list[Tensor], shape: Shape) -> None:
        self._originals = originals
        self._views: Sequence[Tensor] = ()
        first, size = originals[0], math.prod(shape)
        if len(originals) == 1 and first.numel() == size and first.is_contiguous():
            self.tensor = first.view(1, *shape).detach()
            return
        if all(each.shape == first.shape for each in originals) and first.numel() == size:
            self.tensor = torch.empty(
                (len(originals), *shape), dtype=first.dtype, device=first.device
            )
            self._views = self.tensor.view(len(originals), *first.shape).unbind()
        else:
            self.tensor = torch.zeros(
                (len(originals), *shape), dtype=first.dtype, device=first.device
            )
            sizes = [n for each in originals for n in (each.numel(), size - each.numel())]
            parts = self.tensor.view(-1).split(sizes)[::2]
            self._views = [
                part if each.dim() else part[0] for part, each in zip(parts, originals, strict=True)
            ]
        copy_each(self._views, originals)

    def store(self) -> None:
        if self._views:
            copy_each(self._originals, self._views)


class Operands:
    """The tensors of like tasks, or of one piece of a large task, by name.

    Each is stacked when it is first asked for, and the state is written only by ``store``.

    Args:
        totals: The sums that other pieces or shards add to as well. Any other sum stays here.

    Attributes:
        memo: What one phase has worked out and the next needs again.
    """

    def __init__(self, tasks: list[Task], piece: Piece | None, totals: dict[str, Tensor]) -> None:
        self._tasks, self._piece, self._totals = tasks, piece, totals
        self._stacks: dict[str, Stack] = {}
        self._sums: dict[str, Tensor] = {}
        self._new: dict[str, Tensor] = {}
        self.memo: tuple[Factors, Factors] | None = None
        layout = tasks[0].slot.layout
        self.factored = layout.factored
        self._shapes = {entry.key: entry.as_matrices for entry in layout.state}
        if not layout.factored and piece is None:
            self._shapes = dict.fromkeys(self._shapes, (1, 1, padded_size(layout)))
        self._shapes |= dict.fromkeys(("param", "grad"), self._shapes["exp_avg"]) | layout.sums()

    def __getitem__(self, name: str) -> Tensor:
        if name in self._totals:
            total, piece = self._totals[name], self._piece_of(name)
            return total.narrow(1 + piece.axis, piece.start, piece.length) if piece else total
        if name in self._sums or name in self._new:
            return (self._sums if name in self._sums else self._new)[name]
        return self._stack(name).tensor

    def _stack(self, name: str) -> Stack:
        if name not in self._stacks:
            originals = [
                getattr(task, name) if name in ("param", "grad") else task.state[name]
                for task in self._tasks
            ]
            shape = self._shapes[name]
            if piece := self._piece_of(name):
                originals[0], shape = piece.of(originals[0], shape)
            self._stacks[name] = Stack(originals, shape)
        return self._stacks[name]

    def _piece_of(self, name: str) -> Piece | None:
        """The range that this piece has of a tensor, or None if all pieces share the tensor."""
        if self._piece is None or name == "norm" or self._shapes[name][self._piece.axis] == 1:
            return None
        return self._piece.of_scales() if name == "exp_avg_scale" else self._piece

    def momentum(self) -> dict[str, Tensor]:
        return {key: self[key] for key in ("exp_avg", "exp_avg_scale") if key in self._shapes}

    def factors(self, name: str) -> Factors:
        return Factors(self[f"{name}_row"], self[f"{name}_col"])

    def add(self, **sums: Tensor) -> None:
        """Hand over these operands' terms of some sums."""
        for name, terms in sums.items():
            if name not in self._totals:
                self._sums[name] = terms
            elif self._piece_of(name):
                self[name].copy_(terms)
            elif name != "res_row_total" or self._piece_of("exp_avg_res_row") or self._is_last:
                self[name].add_(terms)  # Pieces that have the same rows count them once.

    @property
    def _is_last(self) -> bool:
        return self._piece is None or self._piece.is_last

    def replace(self, **values: Tensor) -> None:
        """Give tensors their new values."""
        for name in values:
            self._stack(name)
        self._new |= values

    def store(self) -> None:
        """Write the new values, without taking memory.

        A factor that pieces share waits for the last of them, since all read the old one.
        """
        new = {k: v for k, v in self._new.items() if self._is_last or self._piece_of(k)}
        moved = [name for name, value in new.items() if value is not self._stacks[name].tensor]
        if moved:
            copy_each([self._stacks[name].tensor for name in moved], [new[name] for name in moved])
        for name in new:
            self._stacks[name].store()

    def drop_copies(self) -> None:
        """Keep only the sums and the memo."""
        self._stacks.clear()

    def noise_keys(self, name: str) -> Tensor | None:
        """Each task's two words of rounding noise for a tensor; None if it is not rounded so."""
        is_momentum, first = name == "exp_avg", self._tasks[0]
        if self[name].dtype == torch.float32 or not (
            is_momentum or first.slot.settings.stochastic_rounding
        ):
            return None
        stream = 2 * (self._piece.number if self._piece else 0) + is_momentum
        keys = [subkey(subkey(task.slot.noise_key, task.steps), stream) for task in self._tasks]
        words = upload(
            [(key & 0x7FFFFFFF, key >> 32) for key in keys], torch.int32, first.grad.device
        )
        norm_bits = self["norm"].view(torch.int32)[:, 0, :, 0]
        return words.add_(norm_bits * 0x2C1B3C6D)
