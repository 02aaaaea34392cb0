"""Every use of torch's private API, so that a new release of torch breaks one file at most."""

import contextlib
import inspect
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch._subclasses.fake_tensor import FakeTensor

_P = ParamSpec("_P")
_T = TypeVar("_T")
_C: Any = torch._C


def never_compiled(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """Like ``torch.compiler.disable``, but without importing the compiler."""
    return _disable_dynamo(function)


def is_recording() -> bool:
    """Whether a compiler, a tracer or any dispatch mode is watching the calls that are made."""
    return bool(
        torch.compiler.is_compiling()
        or _C._len_torch_dispatch_stack()
        or _C._is_tracing()
        or _C._are_functorch_transforms_active()
    )


def graph_recorder() -> str | None:
    """Name what is recording the calls into a graph for replay, if anything is."""
    if _C._is_tracing():
        return "torch.jit.trace"
    if _C._get_dispatch_mode(_C._TorchDispatchModeKey.PROXY) is not None or (
        _C._dispatch_tls_is_dispatch_key_included(_C.DispatchKey.PreDispatch)
    ):
        return "make_fx or torch.export"
    return "a torch.func transform" if _C._are_functorch_transforms_active() else None


def has_own_dispatch(tensor: Tensor | type) -> bool:
    """Whether a tensor's class implements the operators itself, as wrapper subclasses do."""
    kind: Any = tensor if isinstance(tensor, type) else type(tensor)
    return kind.__torch_dispatch__ is not Tensor.__torch_dispatch__


def is_lazy_value(tensor: Tensor) -> bool:
    """Whether torch has only noted that the tensor is negated, or that it is all zeros."""
    return tensor.is_neg() or tensor._is_zerotensor()


def is_faking() -> bool:
    """Whether a ``FakeTensorMode`` is on, so that no call may touch real memory."""
    return _C._get_dispatch_mode(_C._TorchDispatchModeKey.FAKE) is not None


def has_values(tensor: Tensor) -> bool:
    """Whether the tensor has elements that can be read. Fake and meta tensors have only shapes."""
    return not (tensor.is_meta or isinstance(tensor, FakeTensor) or is_faking())


def mode_of(tensor: Tensor) -> contextlib.AbstractContextManager[Any]:
    """The mode in which new tensors are fake if this one is."""
    return tensor.fake_mode if isinstance(tensor, FakeTensor) else contextlib.nullcontext()


def copy_each(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copy many tensors in one call."""
    torch._foreach_copy_(list(targets), list(sources))


def add_each(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Add to many tensors in one call."""
    torch._foreach_add_(list(targets), list(sources))


def note_that_it_has_stepped(optimizer: torch.optim.Optimizer) -> None:
    """Keep a scheduler from warning that it steps before its optimizer has."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


def is_flattened_by_fsdp1(param: Tensor) -> bool:
    return getattr(param, "_is_flat_param", False) or getattr(param, "_fsdp_flattened", False)


def sharded_axis(placement: Any) -> int | None:
    """The axis of the tensor that a placement cuts, if it cuts one in a way that we know."""
    # _StridedShard is what fully_shard makes of an axis that tensor parallelism has cut already.
    return int(placement.dim) if type(placement).__name__ in ("Shard", "_StridedShard") else None


def split_factor(placement: Any) -> int | None:
    """For a strided shard, the number of runs that its axis is first divided into."""
    return getattr(placement, "split_factor", None)


# These read a DTensor without a call of Python: this rank's part, and that with how the whole lies.
local_part: Callable[[Tensor], Tensor] = operator.attrgetter("_local_tensor")
dtensor_facts: Callable[[Tensor], tuple[Any, ...]] = operator.attrgetter(
    "_local_tensor", "shape", "_spec.placements", "_spec.mesh"
)


def arrived(tensor: Tensor) -> Tensor:
    """The result of a functional collective comes in a wrapper that waits for it. Unwrap that."""
    module = sys.modules.get("torch.distributed._functional_collectives")
    if module is not None and isinstance(tensor, module.AsyncCollectiveTensor):
        tensor = tensor.wait()
    return tensor


def as_dtensor(shard: Tensor, mesh: Any, placements: Sequence[Any], shape: Sequence[int]) -> Tensor:
    """Like ``DTensor.from_local``, which would move an offloaded shard to the mesh's device."""
    from torch.distributed.tensor import DTensor
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

    whole = torch.empty(shape, device="meta")
    spec = DTensorSpec(
        mesh, tuple(placements), TensorMeta(whole.shape, whole.stride(), shard.dtype)
    )
    make: Callable[..., Tensor] = DTensor
    return make(shard, spec, requires_grad=False)


def backward_pass_id() -> int:
    """The number of the backward pass that is running. A later pass has a higher one."""
    return int(_C._current_graph_task_id())


def call_after_backward(callback: Callable[[], None]) -> None:
    """Have the backward pass that is running call this at its end."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def enclosing_node_number() -> int | None:
    """Find the autograd function whose ``backward`` started the pass that is running.

    Returns:
        Its number, which is higher for a function that was recorded later; or None if the pass is
        not nested in another.
    """
    number, frame = None, inspect.currentframe()
    while frame is not None:
        if frame.f_globals is vars(torch.autograd.function):
            node: Any = frame.f_locals.get("self")
            if isinstance(node, torch.autograd.function.BackwardCFunction):
                number = int(node._sequence_nr())
        frame = frame.f_back
    return number
