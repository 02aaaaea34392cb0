"""Triton's interpreter for the tests: made faster, and made to count and check its accesses."""

import contextlib
import functools
from collections import Counter
from unittest import mock

import numpy as np

from basalt_npu.optim import engines


def is_interpreted(backend):
    return backend == "triton" and engines.load("triton").device().type == "cpu"


@functools.cache
def speed_up():
    """Halve the interpreter's time, by leaving out work that changes no result."""
    import triton.language as tl
    from triton.runtime import interpreter

    # It patches all of tl.core again at each call of a function such as tl.sum. Once is enough.
    for_good = [mock.Mock(set_attr=setattr)] if hasattr(interpreter, "_LangPatchScope") else []
    interpreter._patch_builtin(tl.core, interpreter.interpreter_builder, *for_good)
    interpreter.InterpretedFunction.__call__ = lambda self, *args, **kwargs: self.rewrite()(
        *args, **kwargs
    )
    # It works out whether each int32 operation overflows, for assertions that are switched off.
    object.__setattr__(interpreter.interpreter_builder.options, "sanitize_overflow", False)


@contextlib.contextmanager
def watching(tensors):
    """Count the launches, and the bytes that are moved to and from each of the named tensors.

    Any other access fails before it is made. The table of addresses would hide an overrun.
    """
    from triton.runtime import interpreter

    builder, counts = interpreter.interpreter_builder, Counter()
    spans = sorted((t.data_ptr(), t.nbytes, name) for name, t in tensors.items() if t.numel())
    starts, sizes = (np.array([span[at] for span in spans], np.int64) for at in (0, 1))

    def counted(access, mask_at):
        def checked(pointers, *rest, **options):
            size = pointers.get_element_ty().primitive_bitwidth // 8
            mask = np.broadcast_to(rest[mask_at].data != 0, pointers.data.shape)
            addresses = pointers.data[mask].astype(np.int64)
            if addresses.size:
                at = np.searchsorted(starts, addresses.min(), "right") - 1
                assert at >= 0, "an access before all tensors"
                assert addresses.max() + size <= starts[at] + sizes[at], f"past {spans[at][2]}"
                counts[spans[at][2]] += size * addresses.size
            return access(pointers, *rest, **options)

        return checked

    def launch(executor, *args, **options):
        counts["launches"] += 1
        return run(executor, *args, **options)

    run = interpreter.GridExecutor.__call__
    with (
        mock.patch.object(builder, "create_masked_load", counted(builder.create_masked_load, 0)),
        mock.patch.object(builder, "create_masked_store", counted(builder.create_masked_store, 1)),
        mock.patch.object(interpreter.GridExecutor, "__call__", launch),
    ):
        yield counts
