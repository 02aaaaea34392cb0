"""Applies the environment's choice of instruction set to all native code, at import.

The number of threads needs no setting of its own: every caller of native code passes
``torch.get_num_threads()``, which follows ``torch.set_num_threads`` in any thread.
"""

import os

from basalt_npu import _cpu

ISA_VARIABLE = "BASALT_NPU_ISA"


def _obey_isa_variable() -> None:
    name = os.environ.get(ISA_VARIABLE)
    if name and not _cpu.use_instruction_set(name):
        raise ValueError(
            f"{ISA_VARIABLE} must be an instruction set that runs here "
            f"({', '.join(_cpu.instruction_sets())}), got {name!r}"
        )


_obey_isa_variable()
