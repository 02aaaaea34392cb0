"""Tells the user of the parameters that were left out of a step for a non-finite gradient."""

import warnings
from collections import Counter
from collections.abc import Sequence

from basalt_npu.optim._options import Group
from basalt_npu.optim._survey import Entry, Place

_MOST_NAMES = 3


class Skips:
    """Counts skips, and collects those that are due a warning or an error."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._to_warn_of: dict[str, Place] = {}
        self._to_raise_for: dict[str, Place] = {}

    @property
    def will_raise(self) -> bool:
        return bool(self._to_raise_for)

    def add(self, entry: Entry, count: int, groups: Sequence[Group]) -> None:
        """Note that a parameter was skipped. Its 1st, 2nd, 4th, 8th ... skip gets a warning."""
        if not entry.counts_skips:
            return
        # A device reports late, and a group may have been taken out meanwhile.
        group = groups[min(entry.place.group, len(groups) - 1)]
        group["nonfinite_count"] = group.get("nonfinite_count", 0) + count
        before = self._counts[entry.name]
        self._counts[entry.name] += count
        if entry.slot and entry.slot.settings.nonfinite == "raise":
            self._to_raise_for[entry.name] = entry.place
        elif (before + count).bit_length() > before.bit_length():
            self._to_warn_of[entry.name] = entry.place

    def report(self, another_rank_raises: bool) -> None:
        """Warn or raise. This comes after the step, since a filter can make errors of warnings."""
        to_warn_of, self._to_warn_of = self._to_warn_of, {}
        to_raise_for, self._to_raise_for = self._to_raise_for, {}
        if to_warn_of:
            most = max(self._counts[name] for name in to_warn_of)
            warnings.warn(
                f"CAME: skipped {_names(to_warn_of)} for a non-finite gradient or state, "
                f"{'once' if most == 1 else f'{most} times'} so far. The others have taken their "
                "steps. This is said again when that count has doubled",
                stacklevel=1,
            )
        if to_raise_for or another_rank_raises:
            raise FloatingPointError(
                "CAME: non-finite gradient or state for "
                f"{_names(to_raise_for) or 'a parameter on another rank'}. Such a parameter and "
                "its state are unchanged; the others have taken their step"
            )


def _names(places: dict[str, Place]) -> str:
    names = sorted(places, key=places.__getitem__)
    more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(names[:_MOST_NAMES]) + more
