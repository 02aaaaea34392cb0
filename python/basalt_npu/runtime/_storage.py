"""The memory behind each tensor, listed by owner so that a context can count and free its own."""

import weakref

import torch

from ._autograd import Node, NoNode, Origin
from ._updates import Moments


class Storage:
    """All that one tensor keeps alive: its values, its graph, and the moments of ``adam``."""

    __slots__ = ("__weakref__", "moments", "origin", "overwritten", "value")

    def __init__(self, owner: object, value: torch.Tensor, origin: Origin) -> None:
        self.value: torch.Tensor | None = value
        self.origin = origin
        self.moments: Moments | None = None
        # By ``set_data`` or as a running statistic. A module then saves it, trainable or not.
        self.overwritten = False
        owned = _by_owner.get(owner) or _by_owner.setdefault(owner, set())
        owned.add(weakref.ref(self, owned.discard))

    def clear_graph(self) -> None:
        """Keep the values, and forget how they were computed."""
        if self.value is not None and isinstance(self.origin, Node):
            self.value, self.origin = self.value.detach(), NoNode.CLEARED
        elif self.origin is NoNode.CONSTANT:
            self.origin = NoNode.LEAF

    def close(self) -> None:
        self.value = self.moments = None
        self.origin = NoNode.CLEARED


# Sets of references, not WeakSets: these are cheaper, and can be copied while another thread adds
# to them.
_by_owner: weakref.WeakKeyDictionary[object, set[weakref.ref[Storage]]] = (
    weakref.WeakKeyDictionary()
)


def owned_by(owner: object) -> list[Storage]:
    """The storages of ``owner`` that a tensor still holds."""
    references = _by_owner.get(owner, set()).copy()
    return [storage for reference in references if (storage := reference()) is not None]
