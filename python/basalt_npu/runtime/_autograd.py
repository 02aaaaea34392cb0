"""Where each tensor came from, and the backward pass.

torch's autograd does the differentiation. The nodes here only mirror its graph, one for each of our
operators, so that a context can count them. Nothing may read a tensor's ``grad_fn`` instead: torch
frees nodes that Python has seen recursively, and a long chain of them overflows the C stack.
"""

import enum
from collections.abc import Iterable
from typing import TypeAlias

import torch


class Node:
    """One recorded operator, which lives as long as a result that depends on it."""

    __slots__ = ("inputs",)

    def __init__(self, inputs: "list[Origin]") -> None:
        self.inputs = inputs


class NoNode(enum.Enum):
    """Why a tensor has no node."""

    LEAF = "this tensor is a leaf"
    CONSTANT = "this tensor is a result that depends on no parameter"
    NO_GRAD = "this tensor, or one that it depends on, was computed under no_grad"
    CLEARED = "this tensor's graph was cleared"


Origin: TypeAlias = Node | NoNode

# The errors of torch's backward pass that a user of the runtime can cause, by a part of their text.
_CAUSES = {
    "modified by an inplace operation": (
        "a tensor that it needs was modified by an inplace operation after the forward pass, such "
        "as an optimizer's step, set_data or load_state_dict"
    ),
    "backward through the graph a second time": (
        "torch's own backward, called without retain_graph=True, has freed a part of the graph"
    ),
}


def origin_of(value: torch.Tensor, inputs: list[Origin]) -> Origin:
    """The origin of a new tensor, from those of its operator's inputs, if it has an operator."""
    if not value.is_leaf:
        return Node(inputs)
    if not inputs:
        return NoNode.LEAF
    if not torch.is_grad_enabled() or NoNode.NO_GRAD in inputs:
        return NoNode.NO_GRAD
    return NoNode.CLEARED if NoNode.CLEARED in inputs else NoNode.CONSTANT


def count_nodes(origins: Iterable[Origin]) -> int:
    """The number of nodes among ``origins`` and behind them."""
    seen: set[Node] = set()
    pending = list(origins)
    while pending:
        origin = pending.pop()
        if isinstance(origin, Node) and origin not in seen:
            seen.add(origin)
            pending += origin.inputs
    return len(seen)


def backward(value: torch.Tensor, origin: Origin) -> None:
    """Add the gradient of the sum of ``value`` to every parameter behind it, and keep the graph."""
    if origin is NoNode.CONSTANT:
        return
    if isinstance(origin, NoNode):
        raise RuntimeError(f"backward needs the result of a recorded operator, but {origin.value}")
    try:
        value.backward(torch.ones_like(value), retain_graph=True)
    except RuntimeError as error:
        for text, cause in _CAUSES.items():
            if text in str(error):
                raise RuntimeError(
                    f"backward cannot finish, because {cause}. Some gradients may have been added "
                    "already: call zero_grad, and run the forward pass again"
                ) from None
        raise
