"""The ends of an attempt's logs."""

import html
from collections.abc import Iterator, Sequence

from prefect_horovod.model.result import Attempt, Rank
from prefect_horovod.model.run_folder import RunFolder
from prefect_horovod.report.phrases import ROLES, by_interest, ending, ranks_and_hosts
from prefect_horovod.report.text import (
    PAGE_BYTES,
    code_block,
    escaped,
    log_line,
    one_line,
    pages,
    paragraphs,
    stored_size,
)

LONG_TAIL_BYTES = 16_000
_SHORT_TAIL_BYTES = 600
_MOST_LONG_TAILS = 8
_MOST_FILES = 16


def tail(folder: RunFolder, log: str, most_bytes: int = LONG_TAIL_BYTES, most_lines: int = 100) -> list[str]:
    """The last lines of a log, or none if it isn't in the folder. Only an overlong last line is cut."""
    try:
        # More than is shown, since a progress bar's states take room in the file and none on the page.
        data = folder.tail(log, 4 * most_bytes)
    except OSError:
        return []
    raw = data.rstrip().split(b"\n") if data.strip() else []
    if len(data) == 4 * most_bytes and len(raw) > 1:
        del raw[0]
    lines: list[str] = []
    room = most_bytes
    for line in map(log_line, reversed(raw[-most_lines:])):
        if stored_size(line) > room and lines:
            break
        while stored_size(line) > room and len(line) > 20:
            line = "..." + line[len(line) // 3 :]
        lines.append(line)
        room -= stored_size(line)
    return lines[::-1]


def culprits(attempt: Attempt) -> list[Rank]:
    """The ranks that the cause blames, or else those that failed."""
    blamed = set(attempt.cause.ranks if attempt.cause else ())
    found = [rank for rank in attempt.ranks if rank.rank in blamed or rank.role == "culprit"]
    return found or [rank for rank in attempt.ranks if rank.role == "failed"]


def tail_pages(attempt: Attempt, folder: RunFolder) -> list[str]:
    """Markdown with every rank's tail. Ranks whose tails are equal share one; the culprits' come first."""
    title = f"## Log tails of attempt {attempt.number}"
    cause = escaped(attempt.cause.summary) if attempt.cause else None
    return [paragraphs(title, cause, *page) for page in pages(_sections(attempt, folder))]


def _sections(attempt: Attempt, folder: RunFolder) -> Iterator[str]:
    ranks = by_interest(attempt.ranks)
    in_full = {0, *(rank.rank for rank in culprits(attempt)[:_MOST_LONG_TAILS])}
    share = min(LONG_TAIL_BYTES, max(_SHORT_TAIL_BYTES, PAGE_BYTES * 2 // 3 // max(1, len(ranks))))
    groups: dict[tuple[str, str, tuple[str, ...]], list[Rank]] = {}
    for rank in ranks:
        lines = tail(folder, rank.log, LONG_TAIL_BYTES if rank.rank in in_full else share)
        groups.setdefault((ROLES[rank.role], ending(rank), tuple(lines)), []).append(rank)
    for index, ((role, ended, shared), group) in enumerate(groups.items()):
        title = f"{ranks_and_hosts(group)}: {role}{f', {ended}' if ended else ''}"
        yield _section(title, shared, is_open=index == 0 or len(groups) <= 4)
    for file in attempt.files[:_MOST_FILES]:
        if lines := tail(folder, file, LONG_TAIL_BYTES // 4):
            yield _section(file, lines, is_open=False)


def _section(title: str, lines: Sequence[str], is_open: bool) -> str:
    heading = f"<details{' open' if is_open else ''}><summary>{html.escape(one_line(title, 300))}</summary>"
    return paragraphs(heading, code_block(lines) if lines else "No output was collected.", "</details>")
