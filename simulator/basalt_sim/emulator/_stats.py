"""What a run on the emulator cost."""

from typing import NamedTuple


class Stats(NamedTuple):
    """What the kernels did, summed over cores and launches. The times are estimates from a model.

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

    gm_bytes_read: int
    gm_bytes_written: int
    copies: int
    vector_calls: int
    cores_used: int
    ub_bytes_used: int
    launches: int
    estimated_seconds: float
    core_seconds: float
    vector_seconds: float
    memory_seconds: float
