"""The check that all ranks are stepping the same thing. It travels with the step's own sums."""

import hashlib
from collections.abc import Mapping

import torch

from basalt_npu._common.torch_private import has_values
from basalt_npu.optim._collectives import Axis, Term

_DIGEST_BYTES = 4


class Agreement:
    """Each rank sends a one and the bytes of a digest; equal digests add up to a multiple of each.

    Args:
        descriptions: For each axis, what this rank is about to step along it.
        confirmed: The digests on which this optimizer's ranks have agreed before. Reading sums on
            a device waits for it, so there they are read only when this rank's digest is new.
    """

    def __init__(self, descriptions: Mapping[Axis, str], confirmed: set[bytes]) -> None:
        self._digests = {
            axis: hashlib.blake2b(text.encode(), digest_size=_DIGEST_BYTES).digest()
            for axis, text in descriptions.items()
        }
        self._confirmed = confirmed
        self._terms: list[Term] = []
        self._broken = False

    def terms(self, axes: list[Axis]) -> list[Term]:
        """What to send along some axes. A rank that has seen a difference sends NaN for its one."""
        count = torch.nan if self._broken else 1
        self._terms = []
        for axis in axes:
            values = torch.tensor([count, *self._digests[axis]], dtype=torch.float32, device="cpu")
            self._terms.append(Term(axis, values.to(axis.device, non_blocking=True)))
        return self._terms

    def check(self, *, last: bool) -> None:
        """Read the sums. With several axes, raise only once the next round has told every rank."""
        for axis, values, _ in self._terms:
            digest = self._digests[axis]
            if has_values(values) and (values.is_cpu or digest not in self._confirmed):
                ranks, *sums = values.tolist()
                self._broken |= sums != [ranks * byte for byte in digest]
        if self._broken and (last or len(self._digests) == 1):
            raise RuntimeError(
                "CAME: the ranks disagree about what is being stepped. All ranks of a mesh must "
                "list the same DTensor parameters in the same order, with the same options, and "
                "have gradients for the same ones. No parameter has been changed"
            )
        if last:
            self._confirmed.update(self._digests.values())
