"""Stepping each parameter as soon as backward has its gradient."""

import weakref
from functools import partial
from typing import NamedTuple

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from basalt_npu._common import torch_private
from basalt_npu.optim._came import CAME
from basalt_npu.optim._checks import describe


class _Hooks:
    def __init__(self, handles: list[RemovableHandle]) -> None:
        self._handles = handles

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()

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
    enclosing_node: int | None
    # Dead once the pass has ended, since only the pass holds what it refers to.
    while_running: "weakref.ref[object]"

    @classmethod
    def now(cls) -> "_Arrival":
        def marker() -> None: ...

        torch_private.call_after_backward(marker)
        node = torch_private.enclosing_node_number()
        return cls(torch_private.backward_pass_id(), node, weakref.ref(marker))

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
    require a gradient now. It does not go with anything that works on gradients between those two
    calls: accumulation, clipping by a global norm, ``GradScaler``, ``DistributedDataParallel``.
    A parameter whose gradient arrives in parts, from reentrant checkpoints, raises RuntimeError.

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

    def hook(group_index: int, index: int, param: Tensor) -> None:
        # Looked up each time, because load_state_dict replaces the groups.
        group = optimizer.param_groups[group_index]
        try:
            earlier, arrival = arrivals.pop(id(param), None), _Arrival.now()
            if earlier is not None and arrival.continues(earlier):
                raise RuntimeError(
                    f"step_during_backward: {describe(group, group_index, index)} gets its "
                    "gradient in parts, because it is used in a reentrant checkpoint and outside "
                    "it, and it has stepped on the first part. Checkpoint with use_reentrant=False"
                )
            arrivals[id(param)] = arrival
            optimizer.step_parameter(param, group)
        finally:
            param.grad = None

    return _Hooks(
        [
            param.register_post_accumulate_grad_hook(partial(hook, group_index, index))
            for group_index, group in enumerate(optimizer.param_groups)
            # A tied weight may be listed twice, but gets one hook.
            for param, index in {param: at for at, param in enumerate(group["params"])}.items()
            if param.requires_grad
        ]
    )
