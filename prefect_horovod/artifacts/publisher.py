"""Publishes a run's artifacts, logs and events to Prefect, from other threads than the supervisor's."""

import logging
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from prefect.settings import get_current_settings

from prefect_horovod.artifacts.api_sender import ApiSender, Artifact, paged, subject
from prefect_horovod.artifacts.context import RunContext, logger
from prefect_horovod.artifacts.storage import LogArchive, LogStorage
from prefect_horovod.model.concurrency import start_thread
from prefect_horovod.model.events import Event, Observer
from prefect_horovod.model.result import Attempt, Result
from prefect_horovod.model.run_folder import RunFolder
from prefect_horovod.preflight import Report
from prefect_horovod.report.log_observer import OutputFilter
from prefect_horovod.report.phrases import progress, rank_rows, role_counts
from prefect_horovod.report.summary import findings_verdict, headline, preflight_page, summary
from prefect_horovod.report.tails import tail_pages
from prefect_horovod.report.text import escaped, one_line, pages

_TICK_SECONDS = 0.5
_PREFLIGHT_TIMEOUT = 3
# Between updates while nothing happens but training. A new attempt or a failure shows at once.
_PROGRESS_SECONDS, _RANKS_SECONDS, _SUMMARY_SECONDS = 2, 5, 30
_RANKS_A_SECOND = 100


class _Snapshot(NamedTuple):
    """A result as it was. Only its last attempt still changes, and a dump is quicker than a copy."""

    shallow: Result
    last: dict[str, Any] | None

    @classmethod
    def of(cls, result: Result) -> "_Snapshot":
        lists = {"attempts": result.attempts[:-1], "findings": [*result.findings], "events": [*result.events]}
        return cls(
            result.model_copy(update=lists), result.attempts[-1].model_dump() if result.attempts else None
        )

    def result(self) -> Result:
        last = [Attempt.model_validate(self.last)] if self.last else []
        return self.shallow.model_copy(update={"attempts": [*self.shallow.attempts, *last]})


class Publisher(Observer):
    """Shows a run in Prefect.

    Make it in the Prefect context of the run, and close it however the run ends.
    """

    def __init__(self, job_name: str, folder: RunFolder, log_storage: LogStorage | None = None) -> None:
        self._name, self._folder = job_name, folder
        self._context = RunContext.here()
        self._logs_go_to_api = get_current_settings().logging.to_api.enabled
        self._sender = ApiSender(self._context)
        self._archive = LogArchive(job_name, folder, log_storage, self._sender.put) if log_storage else None
        self._filter = OutputFilter()
        self._filters = deque([(self._context, self._filter)])
        self._events: deque[tuple[RunContext, Event]] = deque()
        self._snapshot: _Snapshot | None = None
        self._closing = threading.Event()
        # The rest is the thread's alone.
        self._result: Result | None = None
        self._read: _Snapshot | None = None
        self._stage: object = None
        self._due: dict[str, float] = {}
        self._sent: dict[str, Artifact] = {}
        self._settled: set[int] = set()
        self._thread = start_thread(self._run, "publisher")

    def follow_task_run(self) -> None:
        """From now on, log to the task run that calls this."""
        self._context = RunContext.here()
        self._start_filter()

    def output(self, rank: int, data: bytes) -> None:
        self._filter.feed(rank, data)

    def event(self, event: Event) -> None:
        self._events.append((self._context, event))
        if event.kind == "restart":
            self._start_filter()

    def update(self, result: Result) -> None:
        self._snapshot = _Snapshot.of(result)

    def close(self, result: Result | None, timeout: float) -> None:
        """Publish the last state, waiting at most `timeout` seconds for Prefect and the storage."""
        deadline = time.monotonic() + timeout
        with _harmless():
            if result:
                self.update(result)
            self._closing.set()
            self._thread.join(timeout)
            # The storage leaves some of the time for saying how far it got.
            if self._archive and (problem := self._archive.close(0.8 * (deadline - time.monotonic()))):
                self._log(self._context, logging.WARNING, one_line(problem))
            if not self._sender.close(deadline - time.monotonic()):
                logger.warning(
                    "Some artifacts haven't reached Prefect. The record is in %s", self._folder.path
                )

    def _start_filter(self) -> None:
        # An attempt's unfinished last line must not run into the next one's first.
        self._filter = OutputFilter()
        self._filters.append((self._context, self._filter))

    def _run(self) -> None:
        final = False
        while not final:
            final = self._closing.wait(_TICK_SECONDS)
            for step in (self._read_snapshot, self._forward_output, self._forward_events, self._refresh):
                with _harmless():
                    step(final)

    def _read_snapshot(self, final: bool) -> None:
        if (snapshot := self._snapshot) and snapshot is not self._read:
            self._read, self._result = snapshot, snapshot.result()

    def _forward_output(self, final: bool) -> None:
        while len(self._filters) > 1:
            self._log_output(*self._filters.popleft(), final=True)
        # What a rank said as it failed belongs before the news of the failure.
        has_ended = any(event.log_level == logging.ERROR for _, event in list(self._events))
        self._log_output(*self._filters[0], final=final or has_ended)

    def _log_output(self, context: RunContext, output: OutputFilter, final: bool) -> None:
        for level, text in output.take(time.monotonic(), final=final):
            self._log(context, level, text)

    def _forward_events(self, final: bool) -> None:
        while self._events:
            context, event = self._events.popleft()
            self._log(context, event.log_level, one_line(event.message, 2000))
            self._sender.emit(context.event(event, self._name))

    def _log(self, context: RunContext, level: int, text: str) -> None:
        if not context.logger.isEnabledFor(level):
            return
        context.logger.log(level, "%s", text, extra={"send_to_api": False})
        if self._logs_go_to_api and (context.flow_run_id or context.task_run_id):
            self._sender.log(context.log_record(level, text))

    def _refresh(self, final: bool) -> None:
        if not (result := self._result):
            return
        last = result.attempts[-1] if result.attempts else None
        stage = result.status, last and (last.number, last.ended_at, last.cause, last.next_step)
        if final or stage != self._stage:
            self._stage, self._due = stage, {}
        # A summary is known by its first attempt. One from before that would stay beside it for good.
        if (last or result.status != "running") and self._is_due("summary", _SUMMARY_SECONDS):
            stored_at = self._archive.pointer if self._archive else None
            self._put([summary_artifact(self._name, result, self._folder, stored_at)])
        if self._is_due("progress", _PROGRESS_SECONDS):
            note = " · its launcher has left" if final and result.status == "running" else ""
            self._put([progress_artifact(self._name, result, note)])
        if self._is_due(
            "ranks", _RANKS_SECONDS + sum(len(each.ranks) for each in result.attempts) / _RANKS_A_SECOND
        ):
            self._put(rank_artifacts(self._name, result))
        self._publish_ended(result, final)

    def _publish_ended(self, result: Result, final: bool) -> None:
        ended = [
            attempt
            for attempt in result.attempts
            if attempt.number not in self._settled
            and (attempt is not result.attempts[-1] or (attempt.ended_at and (final or attempt.action)))
        ]
        if self._archive and (ended or final):
            self._archive.add(result, ended[::-1])
        for attempt in reversed(ended):
            self._settled.add(attempt.number)
            for artifact in tail_artifacts(self._name, attempt, self._folder):
                self._sender.put(artifact)

    def _is_due(self, what: str, seconds: float) -> bool:
        if time.monotonic() < self._due.get(what, 0):
            return False
        self._due[what] = time.monotonic() + seconds
        return True

    def _put(self, artifacts: Iterable[Artifact]) -> None:
        for artifact in artifacts:
            if artifact != self._sent.get(artifact.key):
                self._sent[artifact.key] = artifact
                self._sender.put(artifact)


def publish_preflight(job_name: str, report: Report) -> None:
    """Publish preflight's report.

    Waits a few seconds at most. If the API is away, the artifact follows when it is back.
    """
    with _harmless():
        artifact = preflight_artifact(job_name, report)
        context = RunContext.here()
        sender = ApiSender(context)
        sender.put(artifact)
        if report.cause:
            sender.emit(context.event(Event.of_failed_preflight(report.cause), job_name))
        sender.close(_PREFLIGHT_TIMEOUT)


@contextmanager
def _harmless() -> Iterator[None]:
    """A fault in the report is never the run's."""
    try:
        yield
    except Exception:
        logger.exception("Couldn't publish a part of the run's report.")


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
