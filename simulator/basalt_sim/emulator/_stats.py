"""What a run on the emulator cost."""

from typing import NamedTuple


class _Counts(NamedTuple):
    gm_bytes_read: int
    gm_bytes_written: int
    copies: int
    vector_calls: int
    cores_used: int
    ub_bytes_used: int


class Stats(_Counts):
    """What the kernels did, summed over cores and launches. The times are estimates from a model.

    As a tuple it is the first six of these. The others are available only by name.

    Attributes:
        gm_bytes_read: Bytes read from global memory.
        gm_bytes_written: Bytes written to global memory.
        copies: Copy calls, in both directions.
        vector_calls: Calls of the vector unit.
        cores_used: The most cores that wrote a result in one launch.
        ub_bytes_used: The most bytes of the unified buffer that one core reserved.
        launches: Kernel launches.
        estimated_seconds: The estimated time on the device.
        core_seconds: The estimate for each launch's slowest core, with the memory to itself.
        vector_seconds: The estimate for each launch's busiest vector unit.
        memory_seconds: The estimate for the traffic of all cores, at the shared bandwidth.
    """

    launches = 0
    estimated_seconds = core_seconds = vector_seconds = memory_seconds = 0.0

    def __new__(cls, *counts: int, **named: float) -> "Stats":
        extras = {name: named.pop(name) for name in list(named) if name in vars(Stats)}
        stats = super().__new__(cls, *counts, **named)  # type: ignore[arg-type]
        vars(stats).update(extras)
        return stats

    def __repr__(self) -> str:
        fields = self._asdict() | vars(self)
        return f"Stats({', '.join(f'{name}={value!r}' for name, value in fields.items())})"
