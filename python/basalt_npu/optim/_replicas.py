"""Which parameters ``DistributedDataParallel`` replicates. It leaves no mark on them."""

import gc
import weakref

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from basalt_npu.optim._sharding import mesh

# Each wrapper that is alive, with the ids of its parameters once they have been asked for.
_wrappers: "weakref.WeakKeyDictionary[DistributedDataParallel, set[int] | None]" = (
    weakref.WeakKeyDictionary()
)
_is_watching = False


def is_under_ddp(param: Tensor) -> bool:
    """Whether a ``DistributedDataParallel`` will average this parameter's gradient."""
    global _is_watching
    if not (dist.is_available() and dist.is_initialized()) or mesh.is_dtensor(param):
        return False
    if not _is_watching:  # Find the wrappers that exist, and be told of those that are made later.
        _is_watching = True
        register_module_module_registration_hook(_note)
        for each in gc.get_objects():
            _note(each)
    for wrapper, ids in list(_wrappers.items()):
        if ids is None and hasattr(wrapper, "reducer"):
            named = wrapper.module.named_parameters()
            ids = {id(each) for name, each in named if name not in wrapper.parameters_to_ignore}
            _wrappers[wrapper] = ids
        if ids and id(param) in ids:
            return True
    return False


def _note(candidate: object, name: str = "", submodule: nn.Module | None = None) -> None:
    # isinstance() would ask each object for its __class__, and some proxies raise an error then.
    if issubclass(type(candidate), DistributedDataParallel):
        _wrappers.setdefault(candidate)  # type: ignore[call-overload]
