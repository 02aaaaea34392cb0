"""Checking and sorting the nodes of a directed acyclic graph, by their names alone."""

from collections import defaultdict
from collections.abc import Mapping, Sequence


def execution_order(
    inputs: Sequence[str], sources: Mapping[str, Sequence[str]], outputs: Sequence[str]
) -> tuple[str, ...]:
    """Each vertex after all that it reads. ``sources`` gives the nodes that each vertex reads."""
    if not inputs or not outputs:
        raise ValueError(
            "a graph needs an input and an output, "
            f"got inputs {list(inputs)} and outputs {list(outputs)}"
        )
    known = {*inputs, *sources}
    if unknown := [name for name in outputs if name not in known]:
        raise ValueError(f"outputs must name inputs or vertices, got unknown {unknown}")
    for vertex, names in sources.items():
        if unknown := [name for name in names if name not in known]:
            raise ValueError(f"vertex {vertex!r} reads unknown nodes {unknown}")
    return _sort(inputs, sources)


def _sort(inputs: Sequence[str], sources: Mapping[str, Sequence[str]]) -> tuple[str, ...]:
    """Kahn's algorithm, first in, first out. The order fixes that of a checkpoint's entries."""
    in_degree = {vertex: len(names) for vertex, names in sources.items()}
    readers = defaultdict(list)
    for vertex, names in sources.items():
        for name in names:
            readers[name].append(vertex)
    ready = list(inputs)
    for name in ready:  # The list grows as vertices become ready.
        for reader in readers[name]:
            in_degree[reader] -= 1
            if in_degree[reader] == 0:
                ready.append(reader)
    if unsorted := [vertex for vertex, degree in in_degree.items() if degree]:
        raise ValueError(f"a graph must have no cycle, but {unsorted} are in one or behind one")
    return tuple(ready[len(inputs) :])
