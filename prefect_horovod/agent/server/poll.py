"""Tells the launcher what an attempt is doing here. A request waits for news, so a quiet job costs little."""

import os
import select
import time
from contextlib import suppress
from typing import Any, BinaryIO, Dict, List, Optional, Tuple

from ..errors import AgentError
from ..runtime import processes
from ..runtime.processes import look_up, read_bytes
from ..runtime.state import AttemptFolder, list_folder
from .activity import Activity
from .session import Bulk, Session

MOST_BYTES = 2 << 20
# Long enough for a profiler's pause, or for a rank that is merely on its way out.
PAUSE_LIMIT = 1.75
EXIT_LIMIT = 1.5
# For what rings no bell: a rank that is stopped, a wrapper that was killed, a file that has grown.
_LOOK_EVERY = 0.25


class Watcher:
    def __init__(self, session: Session, attempt: AttemptFolder) -> None:
        self.attempt = attempt
        self.restarted = bool(attempt.plan) and not attempt.is_from_this_boot()
        self.activity = Activity(attempt, session.environments.get(attempt.job.key))
        self._paused_since: Dict[str, float] = {}
        self._bells: List[BinaryIO] = []
        with suppress(OSError):  # A restart may have emptied the folder.
            self._bells.append(open(attempt.open_bell(), "rb", buffering=0))  # noqa: SIM115 (it lasts as we do)

    def wait_for_bell(self, timeout: float) -> None:
        for bell in select.select(self._bells, [], [], timeout)[0]:
            bell.read(1 << 16)

    def report(self) -> Dict[str, Any]:
        """All but the logs' bytes. It stays the same for as long as nothing happens."""
        states = {name: self._describe(name) for name in self.attempt.names()}
        phase = self.attempt.phase.read()
        return {
            "restarted": self.restarted,
            "forgotten": not self.attempt.plan,
            "ending": self.attempt.job.ending.read().get("reason"),
            "stopping": self.attempt.stopping_since(),
            "stopped_for": phase.get("reason"),
            "silence": phase.get("silence"),
            "states": {name: state for name, state in states.items() if state},
        }

    def log_ends(self) -> Dict[str, int]:
        ends: Dict[str, int] = {}
        for entry in list_folder(self.attempt.path):
            name, is_log, start = entry.rpartition(".log")
            if is_log:
                try:
                    end = int(start[1:] or 0) + os.stat(os.path.join(self.attempt.path, entry)).st_size
                except (OSError, ValueError):
                    continue
                ends[name] = max(ends.get(name, 0), end)
        return ends

    def relay_requests(self, known: List[str]) -> Dict[str, List[str]]:
        requests = {}
        for name in set(list_folder(self.attempt.relay)).difference(known):
            *arguments, last = read_bytes(os.path.join(self.attempt.relay, name))[:-1].split(b"\0")
            if last == b"END":
                requests[name] = [argument.decode("utf-8", "surrogateescape") for argument in arguments]
        return requests

    def _describe(self, name: str) -> Dict[str, Any]:
        state = self.attempt.state(name).read()
        if state and name in self.activity.inner_launchers:
            state["inner_launcher"] = self.activity.inner_launchers[name]
        if not state or "ended" in state or self.restarted:
            return state
        child = look_up(*state["child"])
        if not look_up(*state["wrapper"]) and (not child or name.startswith("rank-")):
            state = self.attempt.state(name).read()  # It may have ended between our two looks.
            return state if "ended" in state else dict(state, vanished=True)
        if child and name.startswith("rank-"):
            script = self.activity.scripts.get(name, child)
            paused = self._is_paused(name, [child, child if script.pid == child.pid else look_up(script.pid)])
            state.update(paused=paused, stuck_exiting=self._is_stuck_exiting(state))
        return state

    def _is_paused(self, name: str, leaders: List[Optional[processes.Process]]) -> bool:
        if not any(process and process.state == "T" for process in leaders):
            self._paused_since.pop(name, None)
            return False
        return time.monotonic() - self._paused_since.setdefault(name, time.monotonic()) >= PAUSE_LIMIT

    def _is_stuck_exiting(self, state: Dict[str, Any]) -> bool:
        """Only the rank's own script counts. A tool that it runs may fail, and be forgiven."""
        return any(
            time.monotonic() - note["at"] >= EXIT_LIMIT
            and not note["forked"]
            and (note["pid"] == state["child"][0] or processes.has_loaded_mpi(note["pid"]))
            for note in (state.get("raised"), state.get("exiting_with"))
            if note
        )


def watcher_of(session: Session, key: str, number: int) -> Watcher:
    attempt = session.job(key).attempt(number)
    if not attempt.plan and attempt.job.has_processes():
        raise AgentError("files", f"the job runs, but its files in {attempt.job.path} have been deleted")
    if key not in session.watchers or session.watchers[key].attempt.plan != attempt.plan:
        session.watchers[key] = Watcher(session, attempt)
    return session.watchers[key]


def news(
    session: Session,
    key: str,
    number: int,
    offsets: Dict[str, int],
    relayed: List[str],
    seen: Optional[Dict[str, Any]],
    wait: float,
) -> Bulk:
    """Answer when there is more than the launcher has `seen`, or after `wait` seconds."""
    watcher = watcher_of(session, key, number)
    deadline = time.monotonic() + wait
    while True:
        watcher.activity.keep_going()
        # States first: once a rank shows as ended, all its output is within the ends taken after.
        report = watcher.report()
        ends, requests, growth = watcher.log_ends(), watcher.relay_requests(relayed), watcher.activity.take()
        behind = {name: end for name, end in ends.items() if end > offsets.get(name, 0)}
        now = time.monotonic()
        if behind or requests or growth or report != seen or now >= deadline:
            break
        watcher.wait_for_bell(min(_LOOK_EVERY, deadline - now))
    chunks, blob = _read_logs(watcher.attempt, behind, offsets)
    answer = {
        "report": report,
        "now": now,
        "ends": ends,
        "chunks": chunks,
        "relay": requests,
        "growth": growth,
    }
    return Bulk(answer, blob)


def collect_files(session: Session, key: str, number: int) -> None:
    """Read the job's own log files to their ends, now that the ranks have stopped."""
    watcher_of(session, key, number).activity.follow_to_the_end()


def _read_logs(
    attempt: AttemptFolder, behind: Dict[str, int], offsets: Dict[str, int]
) -> Tuple[List[Tuple[str, int, int]], bytes]:
    chunks, parts = [], []
    for name in behind:
        offset, data = attempt.log(name).read(offsets.get(name, 0), MOST_BYTES // len(behind))
        chunks.append((name, offset, len(data)))
        parts.append(data)
    return chunks, b"".join(parts)
