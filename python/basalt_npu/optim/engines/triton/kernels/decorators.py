"""The three kinds of function that the kernels are made of."""

from collections.abc import Callable
from typing import Any, TypeVar

import triton

_F = TypeVar("_F", bound=Callable[..., Any])

# Under TRITON_INTERPRET=1, Triton runs kernels on the host, with NumPy.
IS_INTERPRETED = bool(triton.knobs.runtime.interpret)


def kernel(function: Callable[..., None]) -> Any:
    """A function that is launched. It is compiled once, whatever the values of its arguments."""
    return triton.jit(function, do_not_specialize=["table", "items", "phase"])


def inlined(function: _F) -> _F:
    """A function that kernels call. The interpreter runs it several times faster as it is."""
    compiled: _F = function if IS_INTERPRETED else triton.jit(function)
    return compiled


def apart(function: _F) -> _F:
    """The code for one shape of tile. Its arguments must be scalars.

    It is not inlined, since Triton's passes take more than linear time in a function's length.
    """
    compiled: _F = function if IS_INTERPRETED else triton.jit(function, noinline=True)
    return compiled
