"""The base class of all modules, and how a module's tensors and children are found."""

import textwrap
from abc import ABC, abstractmethod
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import Any, Generic

from typing_extensions import Self, TypeVar

from basalt_sim.common import scalars

from ...core import Layout
from .._checks import Data, Floats
from .._tensor import Tensor, require_tensor
from .._tensor_parts.base import is_parameter
from . import loading

In = TypeVar("In", bound=Layout, default=Any)
Out = TypeVar("Out", bound=Layout, default=Any)
# The layout of a module that works on any, and keeps it.
Same = TypeVar("Same", bound=Layout, default=Any)


class Module(ABC, Generic[In, Out]):
    """A function of one tensor, with parameters. ``In`` and ``Out`` are its layouts.

    A subclass defines ``forward``. Its parameters and child modules are found among its attributes,
    lists, tuples and dicts included, and are named after them.

    Example:
        >>> from basalt_npu.runtime import Linear, Module, Tensor
        >>> class Gated(Module):
        ...     def __init__(self):
        ...         self.project = Linear(4, 2)
        ...         self.gate = Tensor.parameter(2)
        ...     def forward(self, input):
        ...         return self.project(input) * self.gate.sigmoid()
        >>> list(Gated().state_dict())
        ['project.weight', 'project.bias', 'gate']
    """

    _training = True

    @abstractmethod
    def forward(self, input: Tensor) -> Tensor:
        """Compute the output for one input."""

    def apply(self, input: Tensor) -> Tensor:
        """``forward``, after checking that ``input`` is a tensor. Calling the module does this."""
        require_tensor("input", input)
        return self.forward(input)

    def __call__(self, input: Tensor) -> Tensor:
        return self.apply(input)

    def parameters(self) -> list[Tensor]:
        """The trainable tensors in a stable order, each once even if it is shared."""
        found: list[Tensor] = []
        for _, member in members(self):
            found += member.parameters() if isinstance(member, Module) else [member]
        return list(dict.fromkeys(found))

    def named_parameters(self) -> list[tuple[str, Tensor]]:
        """The parameters, and state such as running statistics, by name.

        If a subclass lists its own ``parameters()``, they are named param0, param1, and so on.
        """
        return name_by_position(self) if lists_own_parameters(self) else name_by_attribute(self)

    @property
    def is_training(self) -> bool:
        """False after ``eval``."""
        return self._training

    def train(self) -> Self:
        """Put this module and all inside it in training mode, where a new module starts."""
        self._training = True
        for _, child in children(self):
            child.train()
        return self

    def eval(self) -> Self:
        """Put this module and all inside it in inference mode."""
        self._training = False
        for _, child in children(self):
            child.eval()
        return self

    def zero_grad(self) -> None:
        """Discard the gradient of every parameter."""
        for parameter in self.parameters():
            parameter.zero_grad()

    def state_dict(self) -> dict[str, Floats]:
        """A flat copy of each tensor of ``named_parameters``, and of any other state inside.

        That is whatever the modules inside would list, and each attribute that is trainable, is a
        running statistic, or has been given values by ``set_data``.
        """
        return {name: tensor.data() for name, tensor in saved_tensors(self).items()}

    def load_state_dict(self, state: Mapping[str, Data], *, strict: bool = True) -> None:
        """Overwrite every named tensor, or raise and change none.

        Args:
            state: Finite values for each name, flat or in the tensor's shape. For the weights of
                a ``torch.nn`` module, whose layouts differ, use ``copy_weights``.
            strict: Refuse names that this module does not have. Java ignores them.
        """
        for copy in plan_load(self, state, strict):
            copy.apply()

    def close(self) -> None:
        """Close the tensors of this module and of all inside it."""
        for _, tensor in self.named_parameters():
            tensor.close()
        for _, child in children(self):
            child.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return describe(self, "", members(self))

    def _contained_layers(self) -> "Sequence[tuple[str, Module]]":
        """The children that a container holds other than as attributes, with their names."""
        return ()

    def _prepare_load(
        self, prefix: str, state: Mapping[str, object], targets: dict[str, Tensor]
    ) -> None:
        """Examine the part of ``state`` that is under ``prefix``, before anything is loaded.

        ``targets`` says which tensor each name is loaded into, and may be changed.
        """


def members(module: Module) -> list[tuple[str, Module | Tensor]]:
    """A container's layers, and then the parameters and modules among the other attributes."""
    attributes = [
        (name, member)
        for name, member in _search(vars(module).items())
        if isinstance(member, Module) or is_parameter(member)
    ]
    layers = module._contained_layers()
    if not layers:
        return attributes
    seen = {id(layer) for _, layer in layers}
    if any(id(member) not in seen for _, member in attributes):
        # An attribute that is only a shortcut to something inside a layer gets no second name.
        inside = (inner for _, layer in layers for _, inner in walk(layer))
        seen |= {id(member) for inner in inside for _, member in members(inner)}
    return [*layers, *((name, member) for name, member in attributes if id(member) not in seen)]


def children(module: Module) -> list[tuple[str, Module]]:
    """The members that are modules."""
    return [(name, member) for name, member in members(module) if isinstance(member, Module)]


def walk(module: Module, prefix: str = "") -> Iterator[tuple[str, Module]]:
    """``module`` and all modules inside it, each with the prefix of its tensors' names."""
    yield prefix, module
    for name, child in children(module):
        yield from walk(child, f"{prefix}{name}.")


def describe(module: Module, arguments: str, parts: Sequence[tuple[str, object]]) -> str:
    """A module's ``repr``: its class and arguments, and then a line for each of ``parts``."""
    head = f"{type(module).__name__}({arguments})"
    lines = (textwrap.indent(f"{name}: {part!r}", "  ") for name, part in parts)
    return "\n".join((head, *lines))


def lists_own_parameters(module: Module) -> bool:
    """Whether the class of ``module`` overrides ``parameters``."""
    return type(module).parameters is not Module.parameters


def name_by_position(module: Module) -> list[tuple[str, Tensor]]:
    """The parameters of ``module``, as param0, param1, and so on."""
    return [(f"param{index}", tensor) for index, tensor in enumerate(module.parameters())]


def name_by_attribute(module: Module) -> list[tuple[str, Tensor]]:
    """The tensors of the members of ``module``, under dotted names such as ``head.weight``."""
    named: list[tuple[str, Tensor]] = []
    for name, member in members(module):
        if isinstance(member, Module):
            named += [(f"{name}.{inner}", tensor) for inner, tensor in member.named_parameters()]
        else:
            named.append((name, member))
    return named


def saved_tensors(module: Module, also: Container[str] = ()) -> dict[str, Tensor]:
    """What ``state_dict`` holds, and any other attribute whose name is in ``also``."""
    named = list(module.named_parameters())
    known = {tensor for _, tensor in named}
    for prefix, inner in walk(module):
        attributes = [
            (name, one)
            for name, one in _search(vars(inner).items())
            if isinstance(one, Tensor)
            and (is_parameter(one) or one._storage.overwritten or prefix + name in also)
        ]
        for name, tensor in (*inner.named_parameters(), *attributes):
            if tensor not in known:
                known.add(tensor)
                named.append((prefix + name, tensor))
    state: dict[str, Tensor] = {}
    for name, tensor in named:
        if state.setdefault(name, tensor) is not tensor:
            raise ValueError(f"named_parameters must give each name once, got {name!r} twice")
    return state


def load_targets(module: Module, state: Mapping[str, object]) -> dict[str, Tensor]:
    """The tensor that each name is loaded into.

    Only ``named_parameters`` are required, since checkpoints of Java and 0.1.0 hold no more.
    """
    required = dict(module.named_parameters())
    saved = saved_tensors(module, state).items()
    targets = {name: tensor for name, tensor in saved if name in required or name in state}
    for prefix, inner in walk(module):
        inner._prepare_load(prefix, state, targets)
    return targets


def plan_load(module: Module, state: Mapping[str, Data], strict: bool) -> list[loading.Copy]:
    """Check ``state`` against ``module``, and change nothing yet."""
    scalars.instance("state", state, Mapping)
    targets = load_targets(module, state)
    unknown = [name for name in state if name not in targets] if strict else []
    if unknown:  # A subclass's ``state_dict`` may add entries, which it loads itself.
        own = module.state_dict()
        unknown = [name for name in unknown if name not in own]
    return loading.plan(saved_tensors(module), targets, state, unknown)


def _search(
    attributes: Iterable[tuple[Any, object]], prefix: str = ""
) -> Iterator[tuple[str, Module | Tensor]]:
    for key, value in attributes:
        if isinstance(value, (Module, Tensor)):
            yield f"{prefix}{key}", value
        elif isinstance(value, (list, tuple)):
            yield from _search(enumerate(value), f"{prefix}{key}.")
        elif isinstance(value, dict):
            yield from _search(value.items(), f"{prefix}{key}.")
