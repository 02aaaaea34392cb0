"""Modules joined into a directed acyclic graph."""

from __future__ import annotations

import enum
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, overload

from typing_extensions import Self

from basalt_sim.common import scalars

from .._tensor import Tensor, require_tensor
from .base import Module
from .layer import Container, call_text
from .sequential import add_layer_name
from .topology import execution_order


class ComputationGraph(Container[Any, Any]):
    """Named modules, sums, differences and products, with any number of inputs and outputs.

    Example:
        >>> from basalt_npu.runtime import ComputationGraph, Linear, Tensor
        >>> residual = (
        ...     ComputationGraph.builder()
        ...     .add_inputs("x")
        ...     .add_add_vertex("sum", "x", "branch")
        ...     .add_layer("branch", Linear(4, 4), "x")
        ...     .set_outputs("sum")
        ...     .build()
        ... )
        >>> residual.execution_order, residual(Tensor.zeros(2, 4)).shape
        (('branch', 'sum'), (2, 4))
    """

    class VertexOp(enum.Enum):
        MODULE = "module"
        ADD = "add"
        SUB = "sub"
        MUL = "mul"

    @dataclass(frozen=True)
    class Vertex:
        """One node. ``module`` is None unless ``op`` is ``MODULE``."""

        name: str
        op: ComputationGraph.VertexOp
        module: Module | None
        inputs: tuple[str, ...]

    class Builder:
        """Collects nodes in any order. Names are unique over inputs and vertices."""

        # Pickles from before subclasses had builders lack the attribute.
        _graph_class: type[ComputationGraph] | None = None

        def __init__(self, graph_class: type[ComputationGraph] | None = None) -> None:
            self._graph_class = graph_class
            self._inputs: list[str] = []
            self._vertices: dict[str, ComputationGraph.Vertex] = {}
            self._outputs: tuple[str, ...] = ()

        def add_inputs(self, *names: str) -> Self:
            """Declare inputs, in the order that ``forward_many`` takes them."""
            self._require_new(*names)
            self._inputs += names
            return self

        def add_layer(self, name: str, module: Module, input: str) -> Self:
            """The output of ``module`` for one node."""
            scalars.instance("module", module, Module)
            return self._add(name, ComputationGraph.VertexOp.MODULE, module, (input,))

        def add_add_vertex(self, name: str, *inputs: str) -> Self:
            """The sum of two or more nodes."""
            return self._add(name, ComputationGraph.VertexOp.ADD, None, inputs)

        def add_sub_vertex(self, name: str, left_input: str, right_input: str) -> Self:
            """The difference of two nodes."""
            return self._add(name, ComputationGraph.VertexOp.SUB, None, (left_input, right_input))

        def add_mul_vertex(self, name: str, *inputs: str) -> Self:
            """The element-wise product of two or more nodes."""
            return self._add(name, ComputationGraph.VertexOp.MUL, None, inputs)

        def set_outputs(self, *names: str) -> Self:
            """Replace the outputs."""
            _require_names(names)
            self._outputs = names
            return self

        def build(self) -> ComputationGraph:
            """Check and sort the nodes. The graph shares their modules, and no more, with this."""
            return (self._graph_class or ComputationGraph)(self)

        def _copy_nodes(
            self,
        ) -> tuple[tuple[str, ...], dict[str, ComputationGraph.Vertex], tuple[str, ...]]:
            """A copy of the inputs, vertices and outputs so far."""
            return tuple(self._inputs), dict(self._vertices), self._outputs

        def _add(
            self,
            name: str,
            op: ComputationGraph.VertexOp,
            module: Module | None,
            inputs: tuple[str, ...],
        ) -> Self:
            self._require_new(name)
            _require_names(inputs)
            if module is None and len(inputs) < 2:
                raise ValueError(f"vertex {name!r} needs at least two inputs, got {list(inputs)}")
            self._vertices[name] = ComputationGraph.Vertex(name, op, module, inputs)
            return self

        def _require_new(self, *names: str) -> None:
            _require_names(names)
            for index, name in enumerate(names):
                if name in self._inputs or name in self._vertices or name in names[:index]:
                    raise ValueError(f"name must be new to the graph, got {name!r} again")

    def __init__(self, builder: ComputationGraph.Builder) -> None:
        """The same as ``builder.build()``."""
        scalars.instance("builder", builder, ComputationGraph.Builder)
        self._inputs, self._vertices, self._outputs = builder._copy_nodes()
        sources = {name: vertex.inputs for name, vertex in self._vertices.items()}
        self._order = execution_order(self._inputs, sources, self._outputs)

    @classmethod
    def builder(cls) -> ComputationGraph.Builder:
        """An empty builder, whose ``build`` makes a graph of this class."""
        return cls.Builder(cls)

    @overload
    def forward(self, input: Tensor) -> Tensor: ...
    @overload
    def forward(self, input: Mapping[str, Tensor]) -> dict[str, Tensor]: ...
    def forward(self, input: Tensor | Mapping[str, Tensor]) -> Tensor | dict[str, Tensor]:
        """From the only input to the first output, or from inputs by name to outputs by name."""
        if isinstance(input, Mapping):
            return self._evaluate(input)
        if len(self._inputs) != 1:
            raise RuntimeError(
                f"this graph has the inputs {list(self._inputs)}, but got one tensor: "
                "pass a mapping, or call forward_many"
            )
        return self.forward_many(input)[0]

    def apply(self, input: Tensor | Mapping[str, Tensor]) -> Any:
        """``forward``, after checking that ``input`` is a tensor or a mapping."""
        return self.forward(input) if isinstance(input, Mapping) else super().apply(input)

    if TYPE_CHECKING:  # Only to give a call the two signatures of ``forward``.
        __call__ = forward

    def forward_many(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        """From inputs to outputs, both in their declared order."""
        if len(inputs) != len(self._inputs):
            raise ValueError(
                f"inputs must be one tensor for each of {list(self._inputs)}, got {len(inputs)}"
            )
        outputs = self._evaluate(dict(zip(self._inputs, inputs, strict=True)))
        return tuple(outputs[name] for name in self._outputs)

    @property
    def input_names(self) -> tuple[str, ...]:
        """The inputs, in their declared order."""
        return self._inputs

    @property
    def output_names(self) -> tuple[str, ...]:
        """The outputs, in their declared order."""
        return self._outputs

    @property
    def execution_order(self) -> tuple[str, ...]:
        """The vertices, each after all of its inputs. Parameters come in this order too."""
        return self._order

    @property
    def vertices(self) -> Mapping[str, ComputationGraph.Vertex]:
        """The vertices by name, in the order in which they were added."""
        return MappingProxyType(self._vertices)

    def _evaluate(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        if missing := [name for name in self._inputs if name not in inputs]:
            raise ValueError(f"inputs must hold each of {list(self._inputs)}, but lack {missing}")
        values = {name: inputs[name] for name in self._inputs}
        for name, value in values.items():
            require_tensor(f"input {name!r}", value)
        for name in self._order:
            vertex = self._vertices[name]
            operands = [values[source] for source in vertex.inputs]
            try:
                if vertex.module is None:
                    values[name] = functools.reduce(getattr(Tensor, vertex.op.value), operands)
                else:
                    values[name] = vertex.module.forward(operands[0])
            except ValueError as error:
                add_layer_name(error, name, vertex.module)
                raise
        return {name: values[name] for name in self._outputs}

    def _arguments(self) -> str:
        return call_text(inputs=(self._inputs, ()), outputs=(self._outputs, ()))

    def _contained_layers(self) -> list[tuple[str, Module]]:
        modules = ((name, self._vertices[name].module) for name in self._order)
        return [(name, module) for name, module in modules if module is not None]


def _require_names(names: Sequence[str]) -> None:
    for name in names:
        scalars.instance("a node's name", name, str)
