"""Finds the hosts that make a trial fail, by trying parts of the cluster."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence

Passes = Callable[[list[str]], Awaitable[bool]]

# When this many disjoint parts of several hosts all fail, the fault is common to all.
_ENOUGH_PARTS = 4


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
