"""Puts a cause into words. Text from logs is bounded here, and loses its control characters."""

import re
from collections.abc import Iterable, Sequence
from itertools import takewhile

from prefect_horovod.diagnose.matches import Match
from prefect_horovod.diagnose.signs.endings import EXITED, RAISED, signal_fix
from prefect_horovod.diagnose.signs.signature import Weight
from prefect_horovod.diagnose.signs.toolchain import MISSING_PROGRAM
from prefect_horovod.diagnose.tracebacks import frames_in, users_frame
from prefect_horovod.model.cause import Category, Cause
from prefect_horovod.model.evidence import RankEvidence
from prefect_horovod.model.folding import fold_hosts
from prefect_horovod.model.stacks import Frame
from prefect_horovod.model.text import LONGEST_LINE, MOST_LINES, clip, who

_PASSWORD_IN_URL = re.compile(r"(://[^/\s:@]*:)[^/\s@]+@")

Ranks = Sequence[RankEvidence]


def at(frames: Sequence[Frame]) -> str:
    frame = users_frame(frames)
    return f" in {clip(str(frame), 200)}" if frame else ""


def duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:.0f} min"


def cause(
    category: Category,
    summary: str,
    fix: str,
    ranks: Iterable[int] = (),
    hosts: Iterable[str] = (),
    evidence: Iterable[str] = (),
) -> Cause:
    summary = " ".join(clip(_masked(summary), 700).split())
    if not summary.startswith(("mpirun", "cuDNN")):
        summary = summary[:1].upper() + summary[1:]
    lines = [line for line in evidence if line.strip()]
    if len(lines) > MOST_LINES:
        lines = [*lines[:8], "...", *lines[9 - MOST_LINES :]]
    return Cause(
        category=category,
        summary=summary + ("" if summary.endswith((".", "!", "?")) else "."),
        fix=fix,
        ranks=sorted(set(ranks)),
        hosts=list(dict.fromkeys(hosts)),
        evidence=[clip(_masked(line)) for line in lines],
    )


def _masked(text: str) -> str:
    return _PASSWORD_IN_URL.sub(r"\1***@", text[: 4 * LONGEST_LINE])


def _sentence(clue: Match) -> str:
    """Open MPI wraps its banners in mid-sentence."""
    if clue.raised or clue.text not in clue.lines:
        return clue.text.strip().removesuffix(":")
    rest = takewhile(lambda line: not line[:1].isupper(), clue.lines[clue.lines.index(clue.text) + 1 :])
    return " ".join([clue.text, *rest]).partition(". ")[0].removesuffix(":")


def cause_from(clue: Match, ranks: Sequence[int], hosts: Sequence[str], more: Iterable[str] = ()) -> Cause:
    """The cause that a clue names, with these culprits."""
    sign, said = clue.sign, clip(_masked(_sentence(clue)), 200)
    category, fix, subject = sign.category, sign.fix, who(ranks, hosts)
    if clue.signal and sign.local:
        victim = f"a loader of {subject}" if "DataLoader" in said else subject
        were = "were" if victim.startswith("ranks") else "was"
        category, fix, summary = "crash", signal_fix(clue.signal), f"{victim} {were} killed by {clue.signal}"
    elif sign is EXITED:
        summary = f"{subject} exited with status {clue.status}"
        if clue.status in (126, 127):
            category, fix = MISSING_PROGRAM.category, MISSING_PROGRAM.fix
    elif clue.raised and sign.local:
        thread = "a thread of " if clue.side_thread else ""
        meaning = "" if sign is RAISED else f"{sign.summary.rstrip('.')}: "
        summary = f"{meaning}{thread}{subject} failed{at(frames_in(clue.lines))} with {said}"
    else:
        blamed = f" ({subject if ranks else clip(fold_hosts(hosts), 80)})" if ranks or hosts else ""
        quoted = "" if sign.weight == Weight.ECHO else f": {said}"
        summary = f"{sign.summary.rstrip('.')}{blamed}{quoted}"
    return cause(category, summary, fix, ranks, hosts, [*(clue.lines or [clue.text]), *more])


def hosts_of(ranks: Ranks) -> list[str]:
    return list(dict.fromkeys(rank.host for rank in ranks))


def numbers_of(ranks: Ranks) -> list[int]:
    return [rank.rank for rank in ranks]


def name(ranks: Ranks) -> str:
    return who(numbers_of(ranks), hosts_of(ranks))


def blame(ranks: Ranks, category: Category, summary: str, fix: str, lines: Sequence[str] = ()) -> Cause:
    return cause(category, summary, fix, numbers_of(ranks), hosts_of(ranks), lines)


def last_lines(log: str, count: int = 8) -> list[str]:
    return [line for line in log[-4000:].splitlines() if line.strip("- ")][-count:]
