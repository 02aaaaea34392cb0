"""Catching a square ``Linear`` weight from torch, which has the right shape and is transposed."""

import numpy as np
import torch
from torch.utils.weak import WeakIdKeyDictionary

TORCH_ADVICE = "To take the weights of a torch.nn module, use copy_weights(that_module, this_one)"

_linear_weights = WeakIdKeyDictionary()


def mark_linear_weight(weight: torch.Tensor) -> None:
    """Remember that this tensor is [input_size, output_size]."""
    _linear_weights[weight] = True


def is_linear_weight(value: object) -> bool:
    """Whether ``value`` is the very tensor that one of the runtime's ``Linear`` layers holds."""
    return isinstance(value, torch.Tensor) and value in _linear_weights


def refuse_torch_layout(name: str, weight: object, bias: object = None) -> None:
    """Refuse new values for a ``Linear`` weight that look like torch's, alone or by their bias."""
    if _may_be_transposed(weight, getattr(bias, "ndim", None)):
        raise ValueError(
            f"{name} is read as [input_size, output_size], but may be torch's "
            f"[output_size, input_size]. {TORCH_ADVICE}. If the layout is right, pass it flat"
        )


def _may_be_transposed(weight: object, bias_axes: int | None) -> bool:
    """False once the caller has transposed it, or has given the bias in the runtime's own shape."""
    if not isinstance(weight, (torch.Tensor, np.ndarray)) or is_linear_weight(weight):
        return False
    if weight.ndim != 2 or weight.shape[0] != weight.shape[1]:
        return False
    if isinstance(weight, torch.Tensor):
        untouched = weight.is_contiguous() and bias_axes != 2
        from_torch = untouched or isinstance(weight, torch.nn.Parameter)
        return from_torch and not torch.equal(weight, weight.T)
    # An array need not come from torch at all: it takes torch's memory or a bias of torch's shape.
    from_torch = isinstance(weight.base, torch.Tensor) or bias_axes == 1
    untouched = weight.flags.c_contiguous and bias_axes != 2
    return from_torch and untouched and not np.array_equal(weight, weight.T)
