"""Whose fault a failure between hosts is: by which connections failed, or by trying parts of the cluster."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Sequence
from typing import Literal, NamedTuple

Pair = tuple[str, str]
"""A connection's source and its destination."""
Direction = Literal["inbound", "outbound"]

MOST_FOR_ALL_PAIRS = 64
Passes = Callable[[list[str]], Awaitable[bool]]

# When this many disjoint parts of several hosts all fail, the fault is common to all.
_ENOUGH_PARTS = 4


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


async def isolate(hosts: Sequence[str], passes: Passes) -> list[str]:
    """`hosts` failed together. Gives those that fail alone or beside a sound host; none if it can't tell.

    Disjoint parts are tried at once, so it takes about log2(hosts) trials' time.
    """
    culprits: list[str] = []
    sound: list[str] = []  # They have worked with another host.
    alone: list[str] = []  # They have worked, but only by themselves, which tries no network.
    failing = [list(hosts)]
    while failing:
        culprits += [group[0] for group in failing if len(group) == 1]
        parts = [half for group in failing if (cut := len(group) // 2) for half in (group[:cut], group[cut:])]
        failing = []
        for part, passed in zip(parts, await asyncio.gather(*map(passes, parts)), strict=True):
            if passed:
                (sound if len(part) > 1 else alone).extend(part)
            else:
                failing.append(part)
        if len(failing) >= _ENOUGH_PARTS and not sound and not alone and len(failing[0]) > 1:
            return []
    if not culprits:
        culprits = await _with_partners(alone, sound, passes)
    return [name for name in hosts if name in culprits]


async def _with_partners(suspects: list[str], sound: list[str], passes: Passes) -> list[str]:
    if not sound:
        # Of two hosts, either may be at fault.
        for position in range(len(suspects) if len(suspects) > 2 else 0):
            pair = [suspects[position - 1], suspects[position]]
            if await passes(pair):
                return await _with_partners([name for name in suspects if name not in pair], pair, passes)
        return []
    culprits = []
    for start in range(0, len(suspects), len(sound)):
        pairs = [list(pair) for pair in zip(sound, suspects[start:], strict=False)]
        outcomes = await asyncio.gather(*map(passes, pairs))
        culprits += [pair[1] for pair, passed in zip(pairs, outcomes, strict=True) if not passed]
    return culprits
