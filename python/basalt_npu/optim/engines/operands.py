"""Brings the tensors and the numbers of some like tasks into the form that the formula takes."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from basalt_npu._common.torch_private import copy_each
from basalt_npu.optim._layout import Shape
from basalt_npu.optim._rounding import key_words
from basalt_npu.optim._task import Task, subkey
from basalt_npu.optim._upload import upload
from basalt_npu.optim.engines.formula import Average, Factors, Keys, Scalars, Tensors
from basalt_npu.optim.engines.pieces import Piece

_LARGEST = float(torch.finfo(torch.float32).max)
# Momentum without gradients would stay subnormal, and slow, for good; it is cleared this often.
_FLUSH_PERIOD = 64
# Tensors up to this size cost more in calls than in bytes, so they are copied into batches.
SMALL = 2**20


def padded_size(task: Task) -> int:
    """Small vectors are padded with zeros to a power of two, so that many share a batch."""
    size = task.layout.size
    if task.layout.factored or not 0 < size <= SMALL:
        return size
    return max(64, 1 << (size - 1).bit_length())


def is_due_a_flush(task: Task) -> bool:
    return bool(task.state["step"] % _FLUSH_PERIOD == _FLUSH_PERIOD - 1)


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

    Each is stacked when it is first asked for.
    """

    def __init__(self, tasks: list[Task], piece: Piece | None = None) -> None:
        self._tasks, self._piece = tasks, piece
        self._stacks: dict[str, Stack] = {}
        layout = tasks[0].layout
        self._shapes = {entry.key: entry.as_matrices for entry in layout.state}
        if not layout.factored and piece is None:
            self._shapes = dict.fromkeys(self._shapes, (1, 1, padded_size(tasks[0])))
        self._state_keys = list(self._shapes)
        self._shapes |= dict.fromkeys(("param", "grad"), self._shapes["exp_avg"]) | layout.sums()

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._stacks:
            originals = [_named(task, name) for task in self._tasks]
            shape = self._shapes[name]
            if piece := self._piece_of(name):
                originals[0], shape = piece.of(originals[0], shape)
            self._stacks[name] = Stack(originals, shape)
        return self._stacks[name].tensor

    def _piece_of(self, name: str) -> Piece | None:
        """The range that this piece has of a tensor, or None if all pieces share the tensor."""
        if self._piece is None or name == "norm" or self._shapes[name][self._piece.axis] == 1:
            return None
        return self._piece.of_scales() if name == "exp_avg_scale" else self._piece

    def accumulate(self, sums: Tensors) -> None:
        """Add this piece's terms to the sums that pieces share, and set the sums of its own."""
        for name, terms in sums.items():
            if self._piece_of(name):
                self[name].copy_(terms)
            else:
                self[name].add_(terms)
        self.store(*sums)

    def replace(self, factors: Tensors) -> None:
        """Write new factors. One that pieces share waits for the last, as all read the old one."""
        is_last = self._piece is None or self._piece.is_last
        new = {key: value for key, value in factors.items() if is_last or self._piece_of(key)}
        if new:
            copy_each([self[key] for key in new], list(new.values()))
        self.store(*new)

    def state(self) -> Tensors:
        return {key: self[key] for key in self._state_keys}

    def momentum(self) -> Tensors:
        return {key: self[key] for key in ("exp_avg", "exp_avg_scale") if key in self._shapes}

    def second_order_state(self) -> Tensors:
        """The second moments and the instability."""
        return {key: self[key] for key in self._state_keys if "_sq" in key or "_res" in key}

    def factors(self, row: str, col: str) -> Factors:
        return Factors(self[row], self[col])

    def store(self, *names: str) -> None:
        if "exp_avg" in names and is_due_a_flush(self._tasks[0]):
            values = self["exp_avg_scale" if "exp_avg_scale" in names else "exp_avg"]
            torch.hardshrink(values, 2.0**-126, out=values)
        for name in names:
            self._stacks[name].store()

    def noise_keys(self) -> Keys:
        """The keys to the rounding noise."""
        first, number = self._tasks[0], self._piece.number if self._piece else 0

        def words(is_momentum: bool) -> Tensor:
            rows = []
            for task in self._tasks:
                # An odd step mirrors the momentum's noise of the step before, so that they cancel.
                mirrored = is_momentum and task.state["step"] % 2 == 1
                key = subkey(task.noise_key - mirrored, 2 * number + is_momentum)
                rows.append(key_words(key, mirrored))
            return upload(rows, torch.int32, first.param.device)

        rounds_param = first.options.stochastic_rounding and first.param.dtype != torch.float32
        rounds_momentum = first.layout.momentum_dtype != torch.float32
        return Keys(
            words(False) if rounds_param else None, words(True) if rounds_momentum else None
        )


def _named(task: Task, name: str) -> Tensor:
    if name in ("param", "grad"):
        return task.param if name == "param" else task.grad
    if task.shard is not None and name in task.shard.sums:
        return task.shard.sums[name]
    tensor: Tensor = task.state[name]
    return tensor


def scalars_for(tasks: list[Task], *, always_decay: bool) -> Scalars:
    """The numbers of like tasks, sent to their device in one copy."""
    o, layout, shard = tasks[0].options, tasks[0].layout, tasks[0].shard
    device = tasks[0].param.device
    rows, cols = (shard.global_rows, shard.global_cols) if shard else (layout.rows, layout.cols)
    # The squared gradient over its row's moment is at most cols / (1 - beta2), but it still counts
    # at 1e-60 in a column that is otherwise zero. This puts the largest column sum at 2^120.
    headroom = 2.0**60 * math.sqrt((1 - o.beta2) / (rows * cols))
    lr = 0.0 if isinstance(o.lr, Tensor) else o.lr
    numbers = [lr, 1 - lr * o.weight_decay, o.beta1**2, o.beta1 - 1, headroom, 1 / headroom]
    numbers += [1 if o.maximize else -1, 0, 1]
    for beta, eps in ((o.beta2, o.grad_eps), (o.beta3, o.residual_eps)):
        numbers += [beta, (1 - beta) / cols, (1 - beta) / rows, (1 - beta) * eps]
    count = len(numbers)
    numbers += [1, 2.0**-64]
    for task in tasks:
        size = task.shard.global_size if task.shard else task.layout.size
        scale = 1 / (math.sqrt(size) * o.clip_threshold)
        numbers += [min(scale, _LARGEST), min(scale * 2.0**64, _LARGEST)]

    sent = upload(numbers, torch.float32, device)
    rate, keep, beta1_squared, momentum_gain, up, down, direction, zero, one, *rest = (
        each.detach() for each in sent[:count].unbind()
    )
    moment, instability = (Average(a, Factors(b, c), d) for a, b, c, d in (rest[:4], rest[4:]))
    if isinstance(o.lr, Tensor):
        rate = o.lr.to(device, torch.float32)
        keep = 1 - rate * o.weight_decay
    return Scalars(
        rate,
        keep if always_decay or o.weight_decay else None,
        moment,
        instability,
        beta1_squared,
        momentum_gain,
        Factors(up, down),
        sent[count : count + 2].detach(),
        sent[count + 2 :].view(len(tasks), 1, 1, 2).detach(),
        direction,
        zero,
        one,
    )
