"""Notices that DeepSpeed ZeRO has put flat partitions in the place of an optimizer's parameters."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from basalt_npu.optim._checks import describe
from basalt_npu.optim._options import Group
from basalt_npu.optim._sharding import deepspeed
from basalt_npu.optim._sharding.deepspeed import Partition


@dataclass
class _Added:
    """A group and its own list of parameters.

    ZeRO gives the group another list and leaves this one as it is. It is no copy, so that it keeps
    no parameter alive that a trainer replaces in it.
    """

    group: Group
    params: list[Tensor]


class Partitions:
    """Remembers the parameters that were added, and finds out from them what the partitions hold.

    Attributes:
        found: All partitions, by the ``id`` of their flat tensors; none before :meth:`look`.
    """

    def __init__(self) -> None:
        self.found: dict[int, Partition] = {}
        self._added: list[_Added] = []

    def add(self, group: Group) -> None:
        self._added.append(_Added(group, group["params"]))

    def replace_groups(self, old: Sequence[Group], new: Sequence[Group]) -> None:
        """Follow ``load_state_dict``, which makes new dicts of the groups."""
        successors = dict(zip(map(id, old), new, strict=True))
        for added in self._added:
            added.group = successors.get(id(added.group), added.group)

    def look(self, groups: Sequence[Group], states: Mapping[Tensor, object]) -> None:
        """Find the partitions, if there are any. All are checked now, before the first steps."""
        if self.found:
            return
        given = [deepspeed.Given(each.params, each.group["params"]) for each in self._added]
        found = deepspeed.partitions(given, self.describe)
        if not found:  # Let go of the parameters that have been taken out.
            self._added = [_Added(group, group["params"]) for group in groups]
        elif any(states.get(param) for each in self._added for param in each.params):
            raise ValueError(
                "CAME: the optimizer must have no state when deepspeed.initialize is called, or "
                "ZeRO would drop it. Make a new one, and resume with the engine's load_checkpoint"
            )
        self.found = {id(partition.flat): partition for partition in found}

    def group_of(self, partition: Partition) -> Group:
        return self._added[partition.group].group

    def describe(self, group: int, position: int) -> str:
        """Name one of the parameters that were added, for an error message."""
        added = self._added[group]
        return describe(added.group | {"params": added.params}, group, position)

    def name(self, group: int, position: int) -> str:
        """A parameter's own name if it has one, or else its description."""
        added = self._added[group]
        names = added.group.get("param_names", ())
        return (
            names[position] if len(names) == len(added.params) else self.describe(group, position)
        )
