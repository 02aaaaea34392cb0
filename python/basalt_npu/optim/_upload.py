"""Sending a few numbers from the host to a device."""

from collections.abc import Sequence

import torch
from torch import Tensor

from basalt_npu._common.torch_private import has_values

# These devices keep pinned memory until its copy has run, so the host need not wait for that.
# From pageable memory, an NPU waits in spite of non_blocking, and MPS may read it once it is freed.
_KEEP_PINNED_MEMORY = ("cuda", "npu", "xpu")


def upload(values: Sequence[object], dtype: torch.dtype, device: torch.device) -> Tensor:
    """The values as a tensor on the device, without waiting for it wherever that is safe."""
    host = torch.tensor(values, dtype=dtype, device="cpu")
    if device.type in _KEEP_PINNED_MEMORY and has_values(host):
        return host.pin_memory().to(device, non_blocking=True)
    return host.to(device)
