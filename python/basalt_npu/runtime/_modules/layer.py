"""What the runtime's own modules add to ``Module``."""

from collections.abc import Mapping

from .._tensor import Tensor
from .base import (
    In,
    Module,
    Out,
    children,
    describe,
    lists_own_parameters,
    members,
    name_by_attribute,
    name_by_position,
)


class Layer(Module[In, Out]):
    """A built-in module. It saves its tensors whatever a subclass's ``parameters`` lists."""

    def named_parameters(self) -> list[tuple[str, Tensor]]:
        """The layer's tensors under their usual names, and any other in ``parameters()``."""
        named = name_by_attribute(self)
        if lists_own_parameters(self):
            known = {tensor for _, tensor in named}
            named += [(name, one) for name, one in name_by_position(self) if one not in known]
        return named

    def __repr__(self) -> str:
        try:
            arguments = self._arguments()
        except RuntimeError:  # Some sizes are read from the tensors.
            arguments = "closed"
        return describe(self, arguments, children(self))

    def _arguments(self) -> str:
        """The constructor's arguments, as ``call_text`` words them, less seed and context."""
        return ""

    def _prepare_load(
        self, prefix: str, state: Mapping[str, object], targets: dict[str, Tensor]
    ) -> None:
        """Accept an early checkpoint of a subclass: only ``parameters()``, by position."""
        if not lists_own_parameters(self):
            return
        by_position = {prefix + name: tensor for name, tensor in name_by_position(self)}
        if all(name in state for name in by_position):
            for name, _ in self.named_parameters():
                if prefix + name not in state:
                    targets.pop(prefix + name, None)
            targets.update(by_position)


class Container(Layer[In, Out]):
    """A module that is made of the ``_contained_layers`` that it was given."""

    def __repr__(self) -> str:
        return describe(self, self._arguments(), members(self))

    def _prepare_load(
        self, prefix: str, state: Mapping[str, object], targets: dict[str, Tensor]
    ) -> None:
        """Accept an early checkpoint of a subclass: the layers, and no other attribute."""
        super()._prepare_load(prefix, state, targets)
        attributes = members(self)[len(self._contained_layers()) :]
        paths = tuple(f"{prefix}{name}." for name, _ in attributes)
        names = [name for name in targets if f"{name}.".startswith(paths)]
        if not any(name in state for name in names):
            for name in names:
                del targets[name]


def call_text(*positional: object, **keywords: tuple[object, object]) -> str:
    """Arguments as a caller writes them. A keyword is (value, default), shown if they differ."""
    given = [f"{name}={value!r}" for name, (value, usual) in keywords.items() if value != usual]
    return ", ".join([*map(repr, positional), *given])
