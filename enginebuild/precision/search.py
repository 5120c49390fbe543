"""Find few nodes to keep in higher precision, in a bounded number of trials.

The bound is a count and not a clock, so that every machine finds the same nodes.
"""

import bisect
import math
from collections.abc import Callable, Mapping

Names = frozenset[str]

_GROUPS = 12
_SECOND_THOUGHTS = 6


def rank(names: list[str], harm: Callable[[Names], float], trials: int) -> dict[str, float]:
    """The harm of lowering each node alone, the worst first.

    With more nodes than trials, runs of neighbours are tried together, and the worst runs are halved.
    """
    size = 1 if len(names) <= trials else math.ceil(len(names) / min(_GROUPS, trials))
    groups = [tuple(names[start : start + size]) for start in range(0, len(names), size)]
    harms = {group: harm(frozenset(group)) for group in groups}
    for _ in range((trials - len(groups)) // 2):
        worst = max((group for group in harms if len(group) > 1), key=harms.__getitem__, default=None)
        if worst is None:
            break
        del harms[worst]
        for half in (worst[: len(worst) // 2], worst[len(worst) // 2 :]):
            harms[half] = harm(frozenset(half))
    each = {name: found / math.sqrt(len(group)) for group, found in harms.items() for name in group}
    return dict(sorted(each.items(), key=lambda item: -item[1]))


def fewest(
    harms: Mapping[str, float], sizes: Mapping[str, int], room: float, enough: Callable[[Names], bool]
) -> Names | None:
    """Few nodes that it is `enough` to keep, whose sizes add up to at most `room`; None if none are found."""
    by_weight = sorted(harms, key=lambda name: -(harms[name] ** 2) / max(sizes[name], 1))
    for order in (_affordable(list(harms), sizes, room), _affordable(by_weight, sizes, room)):
        if enough(frozenset(order)):
            return _shortest(order, enough)
    return None


def _affordable(order: list[str], sizes: Mapping[str, int], room: float) -> list[str]:
    chosen = []
    for name in order:
        if sizes[name] <= room:
            chosen.append(name)
            room -= sizes[name]
    return chosen


def _shortest(order: list[str], enough: Callable[[Names], bool]) -> Names:
    count = bisect.bisect_left(range(len(order)), True, key=lambda n: enough(frozenset(order[:n])))
    kept = frozenset(order[:count])
    for name in order[:count][-2::-1][:_SECOND_THOUGHTS]:  # the last is known to be needed
        if enough(kept - {name}):
            kept -= {name}
    return kept
