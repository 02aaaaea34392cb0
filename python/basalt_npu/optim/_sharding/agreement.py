"""The check that all ranks are stepping the same thing. It travels with the step's own sums."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from basalt_npu._common.torch_private import has_values
from basalt_npu.optim._options import Numbers
from basalt_npu.optim._sharding.collectives import Axis, Round
from basalt_npu.optim._upload import upload

_DIGEST_BYTES = 4
HEADER_SIZE = 1 + _DIGEST_BYTES
_DISAGREEMENT = (
    "CAME: the ranks disagree about what is being stepped. All ranks must list the same sharded "
    "parameters in the same order, with the same options, and have gradients for the same ones. "
)


class Claim(NamedTuple):
    """What a rank is about to step along an axis: the parameters, and their groups' numbers."""

    parameters: bytes
    numbers: Sequence[Numbers]


def digest(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=_DIGEST_BYTES).digest()


class Agreement:
    """Each rank sends a one and the bytes of a digest; equal digests add up to a multiple of each.

    Reading a sum on a device waits for it. So there the verdict is read at once only for
    parameters on which the ranks have never agreed, and otherwise from a copy, in a later step.

    Attributes:
        broken: The axes along which this step has seen a difference.
    """

    def __init__(self) -> None:
        self.broken: set[Axis] = set()
        self._confirmed: set[bytes] = set()
        self._claims: Mapping[Axis, Claim] = {}
        self._mine: dict[Axis, Tensor] = {}
        self._unread: Tensor | None = None
        self._arriving: tuple[Tensor, Any] | None = None

    def begin(self, claims: Mapping[Axis, Claim]) -> None:
        """Start a step."""
        self._look_back()
        self._claims, self.broken = claims, set()
        self._mine = {axis: _header(claim, axis.device) for axis, claim in claims.items()}

    def add_up(self, axis: Axis, sums: Round) -> None:
        """Run a round with the digest in its header.

        A rank that has seen a difference sends NaN, and so passes the news on to the next axis.
        """
        mine = self._mine[axis]
        sums.header.copy_(mine)
        if self.broken:
            sums.header.fill_(torch.nan)
        sums.add_up()
        if not has_values(mine):
            return
        differ = (sums.header != sums.header[0] * mine).any()
        if mine.is_cpu or self._claims[axis].parameters not in self._confirmed:
            self.broken |= {axis} if differ else set()
        else:
            self._unread = differ if self._unread is None else differ | self._unread.to(mine.device)

    def check(self, *, last: bool) -> None:
        """With several axes, raise only once the next round has told every rank."""
        if self.broken and (last or len(self._claims) == 1):
            raise RuntimeError(_DISAGREEMENT + "No parameter has been changed")
        if last:
            self._confirmed.update(claim.parameters for claim in self._claims.values())

    def _look_back(self) -> None:
        if self._arriving is not None and self._arriving[1].query():
            differ, self._arriving = self._arriving[0], None
            if differ:
                raise RuntimeError(
                    _DISAGREEMENT
                    + "A step was taken before that was seen: resume from a checkpoint"
                )
        if self._arriving is None and self._unread is not None:
            device = self._unread.device
            copy, self._unread = self._unread.to("cpu", non_blocking=True), None
            self._arriving = (
                copy,
                torch.get_device_module(device).current_stream(device).record_event(),
            )


def _header(claim: Claim, device: torch.device) -> Tensor:
    numbers = [
        each._replace(lr=0.0) if isinstance(each.lr, Tensor) else each for each in claim.numbers
    ]
    mine = upload([1, *digest(claim.parameters + repr(numbers).encode())], torch.float32, device)
    for rate in (each.lr for each in claim.numbers if isinstance(each.lr, Tensor)):
        # A rate on the device goes into the digest there.
        rate_bytes = rate.to(device, torch.float32).view(1).view(torch.uint8)
        mine[1:].mul_(3).add_(rate_bytes).remainder_(256)
    return mine
