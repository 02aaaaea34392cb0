"""Slots that are built by hand, for tests that call an engine without the optimizer."""

import math

import torch

from basalt_npu.optim._layout import layout_of
from basalt_npu.optim._options import Settings
from basalt_npu.optim._phases import Phase
from basalt_npu.optim._slot import Format, Held, Shard, Slot
from basalt_npu.optim.engines._protocol import Gradients


def slot_of(param, whole=None, zeros=torch.zeros, **settings):
    """A slot with a new state. Given the shape of a ``whole``, it is a shard of its matrices."""
    settings = Settings(**settings)
    entire = layout_of(whole or param.shape, settings.factoring, settings.momentum_dtype)
    layout, shard = entire.of_shard(param.shape), None
    state = {e.key: zeros(e.shape, dtype=e.dtype, device=param.device) for e in layout.state}
    if whole:
        sums = {k: torch.zeros(math.prod(s), device=param.device) for k, s in layout.sums().items()}
        shard = Shard(entire.rows, entire.cols, entire.size, sums)
    return Slot(Held(param, state), Format.of(param), layout, settings, 0, shard=shard)


def take_step(program, grads, numbers):
    program.load(Gradients.of(grads), [numbers])
    program.run(Phase.GRADIENT_SUMS, Phase.PARAMETER)
