"""Which artifacts a run has, and what is in each."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, Literal

from prefect_horovod.artifacts.api_sender import Artifact
from prefect_horovod.model.result import Attempt, Result
from prefect_horovod.model.run_folder import RunFolder
from prefect_horovod.preflight import Report
from prefect_horovod.report.findings import findings_verdict, preflight_page
from prefect_horovod.report.pages import pages
from prefect_horovod.report.phrases import progress
from prefect_horovod.report.ranks import rank_rows, role_counts
from prefect_horovod.report.summary import headline, summary
from prefect_horovod.report.tails import tail_pages
from prefect_horovod.report.text import escaped

MOST_PAGES = 20


def progress_artifact(name: str, result: Result, note: str = "") -> Artifact:
    done, line = progress(result)
    return Artifact(f"{name}-progress", "progress", done, escaped(f"{line}{note}"))


def summary_artifact(name: str, result: Result, folder: RunFolder, stored_at: str | None) -> Artifact:
    text = summary(result, folder, stored_at)
    return Artifact(f"{name}-summary", "markdown", text, headline(result), subject(result))


def rank_artifacts(name: str, result: Result) -> Iterator[Artifact]:
    if result.attempts:
        last = result.attempts[-1]
        about = escaped(f"Attempt {last.number}. {role_counts(last)}")
        yield from paged(f"{name}-ranks", "table", pages(rank_rows(result.attempts)), about, subject(result))


def tail_artifacts(name: str, attempt: Attempt, folder: RunFolder) -> Iterator[Artifact]:
    outcome = f"{attempt.cause.category}: {attempt.cause.summary}" if attempt.cause else "finished"
    about = escaped(f"Log tails. Attempt {attempt.number}, {outcome}", 200)
    key, started = f"{name}-attempt-{attempt.number}-logs", attempt.started_at.isoformat()
    return paged(key, "markdown", tail_pages(attempt, folder), about, started, keeps_earlier=True)


def preflight_artifact(name: str, report: Report) -> Artifact:
    # A failure stays on record beside a later pass.
    outcome = "passed" if report.ok else "failed"
    verdict = findings_verdict(report.findings)
    return Artifact(f"{name}-preflight", "markdown", preflight_page(report), verdict, outcome)


def subject(result: Result) -> str:
    """A launcher that lacks the earlier attempts writes new artifacts, and so leaves their record alone."""
    return result.attempts[0].started_at.isoformat() if result.attempts else "not launched"


def paged(
    key: str,
    kind: Literal["markdown", "table"],
    contents: Iterable[Any],
    description: str,
    about: str,
    keeps_earlier: bool = False,
) -> Iterator[Artifact]:
    found = list(islice(contents, MOST_PAGES + 1))
    for number, data in enumerate(found[:MOST_PAGES], 1):
        rest = ", and the rest is in the run folder" if len(found) > MOST_PAGES else ""
        part = f"Part {number} of {min(len(found), MOST_PAGES)}{rest}. " if len(found) > 1 else ""
        page_key = f"{key}-part-{number}" if number > 1 else key
        yield Artifact(page_key, kind, data, part + description, about, keeps_earlier)
