"""A view of a context's autograd graph."""

from typing_extensions import Self

from ._context import NativeContext, Stats, resolve
from ._tensor import Tensor, require_tensor


class Graph:
    """The operators recorded in a context. The end of a ``with`` block clears them."""

    def __init__(self, context: NativeContext | None = None) -> None:
        self._context = resolve(context)

    @classmethod
    def of(cls, context: NativeContext | None = None) -> Self:
        """The same as ``Graph(context)``."""
        return cls(context)

    @property
    def size(self) -> int:
        """The number of recorded operators that a live result still depends on."""
        return self.stats().graph_nodes

    def stats(self) -> Stats:
        """The context's ``stats``."""
        return self._context.stats()

    def backward(self, root: Tensor) -> None:
        """``root.backward()``, for a root of this context."""
        require_tensor("root", root)
        if root.context is not self._context:
            raise ValueError("root must belong to this graph's context, but is from another")
        root.backward()

    def clear(self) -> None:
        """Free the graph. Tensors and gradients stay."""
        self._context.clear_graph()

    def close(self) -> None:
        """Clear the graph. The context stays open."""
        if self._context.is_open:
            self.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
