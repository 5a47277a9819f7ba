"""Which connections to try between hosts, and whose fault the failed ones are."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import Literal, NamedTuple

Pair = tuple[str, str]
"""A connection's source and its destination."""
Direction = Literal["inbound", "outbound"]

MOST_FOR_ALL_PAIRS = 64


class Blocked(NamedTuple):
    """These hosts can't take, or can't open, connections with these peers."""

    hosts: list[str]
    direction: Direction
    peers: list[str]


def cover(names: Sequence[str]) -> list[Pair]:
    """Every pair or, for many hosts, 18 peers each: near and far in the list, and mpirun's host."""
    count = len(names)
    if count <= MOST_FOR_ALL_PAIRS:
        return [(source, target) for source in names for target in names if source != target]
    steps = [1, 2, 3, 5, *(count // part for part in (16, 7, 3, 2))]
    to_first = [pair for name in names[1:] for pair in ((name, names[0]), (names[0], name))]
    return list(dict.fromkeys([*ring(names, steps), *to_first]))


def ring(names: Sequence[str], steps: Sequence[int]) -> list[Pair]:
    """Each host to those that are `steps` before and after it."""
    pairs = (
        (name, names[(position + way * step) % len(names)])
        for step in steps
        for way in (1, -1)
        for position, name in enumerate(names)
    )
    return [(source, target) for source, target in dict.fromkeys(pairs) if source != target]


def blame(tried: Collection[Pair], failed: Collection[Pair]) -> list[Blocked]:
    """The fewest hosts that account for the failures.

    A host with which nothing worked comes before one with which something did. Where either end could be at
    fault it is the destination, since firewalls mostly filter what comes in.
    """
    attempts = Counter(end for pair in tried for end in _ends(pair))
    unexplained: dict[tuple[str, Direction], dict[Pair, None]] = {}
    for pair in failed:
        for end in _ends(pair):
            unexplained.setdefault(end, {})[pair] = None
    shut = {end for end, pairs in unexplained.items() if len(pairs) == attempts[end]}
    found: dict[Direction, Blocked] = {}
    while unexplained:
        host, direction = end = max(
            unexplained, key=lambda end: (end in shut, len(unexplained[end]), end[1] == "inbound")
        )
        blocked = found.setdefault(direction, Blocked([], direction, []))
        blocked.hosts.append(host)
        for pair in list(unexplained[end]):
            blocked.peers.append(pair[0] if direction == "inbound" else pair[1])
            for each in _ends(pair):
                del unexplained[each][pair]
                if not unexplained[each]:
                    del unexplained[each]
    order = list(dict.fromkeys(name for pair in tried for name in pair))
    return [
        Blocked(_in_order(order, set(hosts)), direction, _in_order(order, set(peers)))
        for hosts, direction, peers in found.values()
    ]


def _ends(pair: Pair) -> list[tuple[str, Direction]]:
    return [(pair[1], "inbound"), (pair[0], "outbound")]


def _in_order(order: list[str], names: set[str]) -> list[str]:
    return [name for name in order if name in names]
