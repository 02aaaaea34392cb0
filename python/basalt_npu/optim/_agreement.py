"""The check that all ranks are stepping the same thing. It travels with the step's own sums."""

import hashlib
from collections.abc import Mapping

import torch
from torch import Tensor

from basalt_npu._common.torch_private import has_values
from basalt_npu.optim._collectives import Axis, Term
from basalt_npu.optim._upload import upload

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
        self._sent: list[tuple[Term, Tensor]] = []
        self._broken = False

    def term(self, axis: Axis) -> Term:
        """What to send along an axis, once the earlier axes of this round have been added up.

        A rank that has seen a difference sends NaN, and so passes the news on to the next axis.
        """
        count = torch.nan if self._broken else 1
        mine = upload([count, *self._digests[axis]], torch.float32, axis.device)
        values = mine.clone()
        if self._sent:
            values.masked_fill_(_differ(*self._sent[-1]).to(axis.device), torch.nan)
        self._sent.append((Term(axis, values), mine))
        return self._sent[-1][0]

    def check(self, *, last: bool) -> None:
        """Read the sums. With several axes, raise only once the next round has told every rank."""
        sent, self._sent = self._sent, []
        for term, mine in sent:
            is_new = self._digests[term.axis] not in self._confirmed
            if has_values(mine) and (mine.is_cpu or is_new):
                self._broken |= bool(_differ(term, mine))
        if self._broken and (last or len(self._digests) == 1):
            raise RuntimeError(
                "CAME: the ranks disagree about what is being stepped. All ranks of a mesh must "
                "list the same DTensor parameters in the same order, with the same options, and "
                "have gradients for the same ones. No parameter has been changed"
            )
        if last:
            self._confirmed.update(self._digests.values())


def _differ(total: Term, mine: Tensor) -> Tensor:
    return (total.values != total.values[0] * mine).any()
