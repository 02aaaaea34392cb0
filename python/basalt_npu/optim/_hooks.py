"""Stepping each parameter as soon as backward has its gradient."""

import threading
import weakref
from functools import partial
from typing import NamedTuple

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from basalt_npu._common import torch_private
from basalt_npu.optim import _replicas
from basalt_npu.optim._came import CAME
from basalt_npu.optim._checks import describe


class _Hooks:
    def __init__(self, handles: list[RemovableHandle]) -> None:
        self._handles = handles

    def are_on(self) -> bool:
        return bool(self._handles)

    def remove(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def __enter__(self) -> "_Hooks":
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


class _Arrival(NamedTuple):
    """When a parameter's gradient arrived.

    A reentrant checkpoint runs a backward pass of its own, nested in the user's. A parameter that
    is used both in it and elsewhere gets its gradient in parts, each of which calls the hook.
    """

    pass_id: int
    thread: int
    enclosing_node: int | None
    # Dead once the pass has ended, since only the pass holds what it refers to.
    while_running: "weakref.ref[object]"

    @classmethod
    def now(cls, latest: "_Arrival | None") -> "_Arrival":
        """Finding the enclosing node walks the stack, so the arrivals of one pass share it."""
        pass_id, thread = torch_private.backward_pass_id(), threading.get_ident()
        if latest is not None and latest[:2] == (pass_id, thread):
            return latest

        def marker() -> None: ...

        torch_private.call_after_backward(marker)
        node = torch_private.enclosing_node_number()
        return cls(pass_id, thread, node, weakref.ref(marker))

    def continues(self, earlier: "_Arrival") -> bool:
        """Whether both arrivals belong to one call of ``backward`` by the user."""
        if earlier.enclosing_node is None:
            return self.enclosing_node is not None and earlier.while_running() is not None
        if self.enclosing_node is None:
            return self.pass_id < earlier.pass_id
        # Backward meets the checkpoints in reverse, and a new forward pass numbers them higher.
        # The numbers are equal for checkpoints that are nested in the same one.
        return self.enclosing_node <= earlier.enclosing_node


def step_during_backward(optimizer: CAME) -> _Hooks:
    """Make ``backward`` step each parameter and free its gradient, so that few gradients coexist.

    The result equals that of ``backward`` followed by ``step``. It covers the parameters that
    require a gradient now. Nothing can work on the gradients in between, so these raise
    RuntimeError: a call of ``optimizer.step()``, which marks a loop that may accumulate or clip
    first; ``DistributedDataParallel``; and a gradient that reentrant checkpoints deliver in parts.

    Returns:
        A handle whose ``remove()`` takes the hooks off. It is also a context manager.

    Example:
        >>> import torch
        >>> weight = torch.zeros(4, 4, requires_grad=True)
        >>> with step_during_backward(CAME([weight], lr=1e-3)):
        ...     weight.sum().backward()
        >>> weight.grad is None and bool((weight < 0).all())
        True
    """
    if not isinstance(optimizer, CAME):
        advice = ""
        if isinstance(getattr(optimizer, "optimizer", None), CAME):
            advice = (
                ". Pass the CAME that it wraps, optimizer.optimizer. The wrapper's own step is "
                "then left out, and with it any gradient accumulation or loss scaling"
            )
        raise TypeError(
            "step_during_backward: optimizer must be a CAME, "
            f"got {type(optimizer).__name__}{advice}"
        )
    arrivals: dict[int, _Arrival] = {}
    latest: _Arrival | None = None

    def check_not_replicated(group_index: int, index: int, param: Tensor) -> None:
        if _replicas.is_under_ddp(param):
            name = describe(optimizer.param_groups[group_index], group_index, index)
            raise RuntimeError(
                f"step_during_backward: {name} is under DistributedDataParallel, so each rank "
                "would step on its own gradient and the replicas would drift apart. Call "
                "optimizer.step() after backward, or shard the model with fully_shard"
            )

    def hook(group_index: int, index: int, param: Tensor) -> None:
        nonlocal latest
        # Looked up each time, because load_state_dict replaces the groups.
        group = optimizer.param_groups[group_index]
        try:
            check_not_replicated(group_index, index, param)
            earlier, arrival = arrivals.pop(id(param), None), _Arrival.now(latest)
            if earlier is not None and arrival.continues(earlier):
                raise RuntimeError(
                    f"step_during_backward: {describe(group, group_index, index)} gets its "
                    "gradient in parts, because it is used in a reentrant checkpoint and outside "
                    "it, and it has stepped on the first part. Checkpoint with use_reentrant=False"
                )
            arrivals[id(param)] = latest = arrival
            optimizer._hooks_are_on = hooks.are_on  # noqa: SLF001
            optimizer.step_parameter(param, group)
        finally:
            param.grad = None

    places = [
        (group_index, index, param)
        for group_index, group in enumerate(optimizer.param_groups)
        # A tied weight may be listed twice, but gets one hook.
        for param, index in {param: at for at, param in enumerate(group["params"])}.items()
        if param.requires_grad
    ]
    for place in places:
        check_not_replicated(*place)
    hooks = _Hooks(
        [
            param.register_post_accumulate_grad_hook(partial(hook, group_index, index))
            for group_index, index, param in places
        ]
    )
    return hooks
