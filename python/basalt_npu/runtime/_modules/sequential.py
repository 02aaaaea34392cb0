"""A chain of modules whose layouts a type checker follows."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, SupportsIndex, overload

from typing_extensions import TypeVar

from basalt_sim.common import scalars

from ...core import BSF, Layout
from .._tensor import Tensor
from .base import In, Module, Out, Same
from .dense import Linear
from .layer import Container

Next = TypeVar("Next", bound=Layout, default=Any)


class Sequential(Container[In, Out]):
    """Runs modules in order. It never changes: ``add`` and slicing return a new one.

    A type checker follows the layouts through ``start().add(...)``, and not the constructor.

    Example:
        >>> from basalt_npu.runtime import Conv2d, Flatten, Linear, Sequential, Tensor
        >>> model = Sequential(Conv2d(1, 2, 3), Flatten()).add(Linear(8, 5))
        >>> model(Tensor.zeros(3, 1, 4, 4)).shape, len(model), model[-1]
        ((3, 5), 3, Linear(8, 5))
    """

    def __init__(self, *modules: Module) -> None:
        for index, module in enumerate(modules):
            scalars.instance(f"modules[{index}]", module, Module)
        self._modules = modules

    @overload
    @classmethod
    def start(cls) -> EmptySequential: ...
    @overload
    @classmethod
    def start(cls, layout: type[Same]) -> Sequential[Same, Same]: ...
    @classmethod
    def start(cls, layout: type[Layout] | None = None) -> Sequential:
        """An empty chain. Without ``layout``, it takes that of its first module."""
        if layout is not None and not (isinstance(layout, type) and issubclass(layout, Layout)):
            raise TypeError(f"layout must be BC, BCHW, BHW or BSF, got {layout!r}")
        return cls()

    @overload
    def add(self, module: Module[Out, Next]) -> Sequential[In, Next]: ...
    # Linear projects the last axis of a sequence too.
    @overload
    def add(self: Sequential[In, BSF], module: Linear) -> Sequential[In, BSF]: ...
    def add(self, module: Module) -> Sequential[In, Any]:
        """A new chain that ends in ``module``, whose input layout must be this one's output.

        The new chain has this one's class and mode. In inference mode, ``module`` joins it.
        """
        scalars.instance("module", module, Module)
        longer: Sequential[In, Any] = copy.copy(self)
        longer._modules = (*self._modules, module)
        if not self._training:
            module.eval()
        return longer

    def forward(self, input: Tensor) -> Tensor:
        for index, module in enumerate(self._modules):
            try:
                input = module.forward(input)
            except ValueError as error:
                add_layer_name(error, f"layer{index}", module)
                raise
        return input

    @property
    def modules(self) -> tuple[Module, ...]:
        """The modules, in the order in which they run."""
        return self._modules

    @property
    def depth(self) -> int:
        """The number of modules. A nested chain counts as one."""
        return len(self._modules)

    def __len__(self) -> int:
        return len(self._modules)

    def __bool__(self) -> bool:
        return True  # Like any other module, even if it is empty.

    def __iter__(self) -> Iterator[Module]:
        return iter(self._modules)

    @overload
    def __getitem__(self, index: SupportsIndex) -> Module: ...
    @overload
    def __getitem__(self, index: slice) -> Sequential: ...
    def __getitem__(self, index: SupportsIndex | slice) -> Module:
        """One module, or a plain chain that shares a slice of the modules."""
        if isinstance(index, slice):
            part: Sequential = Sequential(*self._modules[index])
            part._training = self._training
            return part
        if not -len(self) <= (position := scalars.integer("index", index)) < len(self):
            raise IndexError(
                f"index must be that of one of the {len(self)} modules, got {position}"
            )
        return self._modules[position]

    def _contained_layers(self) -> list[tuple[str, Module]]:
        return [(f"layer{index}", module) for index, module in enumerate(self._modules)]


if TYPE_CHECKING:

    class EmptySequential(Sequential[Any, Any]):
        """Not just a chain of Any: both forms of ``add`` would fit, and checking would stop."""

        def add(self, module: Module[Same, Next]) -> Sequential[Same, Next]: ...  # type: ignore[override]


def add_layer_name(error: ValueError, name: str, module: Module | None) -> None:
    """Say which of many similar layers refused a shape. A user's own error class is left alone."""
    if type(error) is ValueError:
        kind = "" if module is None else f" ({type(module).__name__})"
        error.args = (f"{name}{kind}: {error}",)
