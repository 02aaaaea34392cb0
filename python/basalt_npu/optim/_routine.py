"""The usual parameter, whose tensors need no closer look before a step.

A device can step hundreds of small tensors sooner than Python can make the full checks on them.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from basalt_npu.optim._layout import STATE_KEYS, Layout, Shape
from basalt_npu.optim.engines.staging import DTYPES

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def is_routine(param: Tensor, state: Mapping[str, Any], layout: Layout) -> bool:
    """True only if ``check_gradient`` would pass, and ``fit_for_a_step`` would change nothing."""
    step, grad, device = state.get("step"), param.grad, param.device
    if not (
        type(step) is int
        and 0 <= step < 2**63
        and len(STATE_KEYS.intersection(state)) == 1 + len(layout.state)
        and _is_ordinary(param, layout.shape, DTYPES, device)
        and _is_ordinary(grad, layout.shape, DTYPES, device)
    ):
        return False
    for key, shape, dtype, _, _ in layout.state:
        if not _is_ordinary(state.get(key), shape, (dtype,), device):
            return False
    return True


def _is_ordinary(
    tensor: Any, shape: Shape, dtypes: tuple[torch.dtype, ...], device: torch.device
) -> bool:
    return bool(
        type(tensor) in _PLAIN_TYPES
        and tensor.layout is torch.strided
        and tensor.dtype in dtypes
        and tensor.shape == shape
        and tensor.device == device
        and tensor.is_contiguous()
        and not tensor.is_neg()
        and tensor.untyped_storage().nbytes()
    )
