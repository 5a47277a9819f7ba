"""The table of ranks."""

from collections.abc import Iterable, Iterator
from itertools import groupby

from prefect_horovod.model.folding import fold_numbers
from prefect_horovod.model.result import Attempt, Rank
from prefect_horovod.report.phrases import ROLES, by_interest, duration, ending
from prefect_horovod.report.text import one_line

Row = dict[str, int | str]


def rank_rows(attempts: Iterable[Attempt]) -> Iterator[Row]:
    """A row for each rank. The newest attempt comes first, and in it the culprits."""
    for attempt in sorted(attempts, key=lambda each: -each.number):
        for rank in by_interest(attempt.ranks):
            yield {
                "Attempt": attempt.number,
                "Rank": rank.rank,
                "Host": one_line(rank.host, 253),
                "GPU": "" if rank.gpu is None else rank.gpu,
                "Role": ROLES[rank.role],
                "Ending": one_line(ending(rank), 40),
                "Duration": "" if rank.duration is None else duration(rank.duration),
            }


def alike(ranks: Iterable[Rank]) -> list[list[Rank]]:
    """Ranks that had the same role and ending, the culprits first."""
    ordered = by_interest(list(ranks))
    return [
        list(group)
        for _, in_role in groupby(ordered, lambda rank: rank.role)
        for _, group in groupby(sorted(in_role, key=ending), ending)
    ]


def role_counts(attempt: Attempt) -> str:
    """`culprit: 5; was stopped: 0-4,6-7`."""
    return "; ".join(
        f"{ROLES[role]}: {one_line(fold_numbers(rank.rank for rank in group), 60)}"
        for role, group in groupby(by_interest(attempt.ranks), lambda rank: rank.role)
    )
