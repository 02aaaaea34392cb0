"""The phases of a step. The C++ and Ascend C kernels and the manual use the same names."""

import enum


class Phase(enum.IntEnum):
    """Shards add up their sums after each phase but the last. The first two change no state."""

    GRADIENT_SUMS = 0  # Sweep 1: row and column sums of the squared gradient.
    UPDATE_NORM = 1  # The squared norm of the unclipped update.
    MOMENTUM = 2  # Sweep 2: second moments, momentum, and the sums of the squared residual.
    PARAMETER = 3  # Sweep 3: ApplyCamePart4.
