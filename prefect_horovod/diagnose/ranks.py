"""Plain facts about how a rank ended, and words for a group of ranks."""

from collections.abc import Sequence

from prefect_horovod.diagnose import wording
from prefect_horovod.diagnose.signals import shell_signal
from prefect_horovod.model.cause import Category, Cause
from prefect_horovod.model.evidence import RankEvidence

Ranks = Sequence[RankEvidence]


def status_of(rank: RankEvidence) -> int | None:
    return rank.exiting_with if rank.exit_code is None else rank.exit_code


def signal_of(rank: RankEvidence) -> str | None:
    return rank.signal or (None if rank.raised else shell_signal(rank.exit_code))


def ended_badly(rank: RankEvidence) -> bool:
    return bool(rank.signal or status_of(rank) or (rank.raised and rank.exit_code != 0))


def has_left(rank: RankEvidence) -> bool:
    """Its script came to an end without complaint."""
    return not ended_badly(rank) and (rank.exit_code == 0 or rank.exiting)


def hosts_of(ranks: Ranks) -> list[str]:
    return list(dict.fromkeys(rank.host for rank in ranks))


def numbers_of(ranks: Ranks) -> list[int]:
    return [rank.rank for rank in ranks]


def name(ranks: Ranks) -> str:
    return wording.who(numbers_of(ranks), hosts_of(ranks))


def blame(ranks: Ranks, category: Category, summary: str, fix: str, lines: Sequence[str] = ()) -> Cause:
    return wording.cause(category, summary, fix, numbers_of(ranks), hosts_of(ranks), lines)


def last_lines(log: str, count: int = 8) -> list[str]:
    return [line for line in log[-4000:].splitlines() if line.strip("- ")][-count:]
