"""One host's news of an attempt: its processes' states, its logs, and mpirun's requests."""

import asyncio
import sys
import time
from collections.abc import Callable
from typing import Any, NoReturn

from prefect_horovod.launch.plan import HostPlan
from prefect_horovod.model.events import Observer
from prefect_horovod.model.job import Job
from prefect_horovod.remote.errors import NoAnswer
from prefect_horovod.remote.session import HostSession
from prefect_horovod.ssh.errors import RemoteError
from prefect_horovod.supervise.logs import AttemptLogs
from prefect_horovod.supervise.progress import ProgressTracker
from prefect_horovod.supervise.states import HostReport

_ANSWER_TIMEOUT = 8
_LONGEST_PAUSE_TO_RECONNECT = 2
# A new agent needs this long to find the files that the ranks are writing.
_FINDING_ITS_FEET = 1.5


class HostMonitor:
    def __init__(
        self,
        host_session: HostSession,
        host: HostPlan,
        number: int,
        job: Job,
        logs: AttemptLogs,
        tracker: ProgressTracker,
        observer: Observer,
        on_change: Callable[[], None],
    ) -> None:
        self.name = host_session.name
        self.host_session = host_session
        self.host = host
        self.boot: str | None = None
        """The host's at the launch, if that is known."""
        self.report = HostReport()
        self.finished: set[int] = set()
        """Ranks that have exited with 0 by themselves. Nothing that befalls the host later changes that."""
        self.requests: asyncio.Queue[list[str]] = asyncio.Queue()
        """The arguments of mpirun's calls to what it takes for ssh."""
        self.heard = time.monotonic()
        self.failures = 0
        """Requests in a row that got no news."""
        self.heartbeat = min(2.0, job.host_timeout / 10, (job.hang_timeout or 20) / 4, job.lease / 4)
        self.cut_off = False
        """Its peers can't reach it either."""
        self.is_drained = False
        self._number, self._logs = number, logs
        self._tracker, self._observer, self._on_change = tracker, observer, on_change
        self._seen: Any = None
        self._relayed: list[str] = []
        self._clock = (0.0, self.heard)  # The host's time, and ours at that moment.
        self._settled = 0.0
        self._offsets: dict[str, int] = {}
        self._ends: dict[str, int] = {}
        for rank in host.ranks:
            self._start_log(f"rank-{rank}")

    @property
    def is_finished(self) -> bool:
        return self.finished.issuperset(self.host.ranks)

    def is_in_touch(self, now: float) -> bool:
        return self._seen is not None and self._settled <= now and now - self.heard < self.heartbeat + 1

    def host_time(self, now: float) -> float:
        return self._clock[0] + now - self._clock[1]

    def log_names(self) -> dict[str, str]:
        return {name: self._logs.path(self.name, name) for name in self._offsets}

    def go_on_from(self, name: str, offset: int, tail: bytes) -> None:
        """Another launcher has copied that log so far."""
        self._offsets[name] = offset
        self._read(name, tail, time.monotonic())

    async def follow(self, pause: float) -> NoReturn:
        """`pause` lets output gather, so that a chatty job doesn't cost a request a line."""
        while True:
            try:
                behind, printed = await self._fetch(self.heartbeat)
            except RemoteError as error:
                if isinstance(error, NoAnswer):
                    self.host_session.connection.drop()
                await asyncio.sleep(min(self.failures * 0.25, _LONGEST_PAUSE_TO_RECONNECT))
                self.failures += 1
                continue
            if printed and not behind:
                await asyncio.sleep(pause)
            until = time.monotonic() + self.heartbeat
            while self._logs.is_backed_up and time.monotonic() < until:
                await asyncio.sleep(0.01)

    async def drain(self) -> None:
        """Copy the rest, now that nothing writes any more."""
        await self.host_session.call_within(_ANSWER_TIMEOUT, "watch.collect_files", number=self._number)
        while (await self._fetch(0))[0]:
            while self._logs.is_backed_up:
                if self._logs.disk.is_stuck:
                    return
                await asyncio.sleep(0.01)
        self.is_drained = not self.report.forgotten

    def join_logs(self) -> None:
        for name, offset in self._offsets.items():
            state = self.report.states.get(name)
            self._logs.join(self.name, name, max(offset, state.dropped_until if state else 0))

    def take_report(self, seen: Any, now: float) -> None:
        report = HostReport.model_validate(seen)
        if report.forgotten and self.boot:
            report.restarted = self.boot != self.host_session.connection.machine.boot
        report.states = self.report.states | report.states  # A state whose file is deleted still held.
        for rank in self.host.ranks:
            state, before = report.rank(rank), self.report.rank(rank)
            if state and f"rank-{rank}" in seen["states"] and report.has_finished(state):
                self.finished.add(rank)
            # Output that a full disk swallowed is progress that we can't read.
            if state and state.dropped_until > (before.dropped_until if before else 0):
                self._tracker.mark(self.name, rank, now)
        self._seen, self.report = seen, report
        self._on_change()

    async def _fetch(self, wait: float) -> tuple[bool, bool]:
        """Returns whether the host has more output, and whether it sent any."""
        is_held_back = self._logs.is_backed_up
        news, blob = await self.host_session.call_bulk(
            "watch.news",
            deadline=wait + _ANSWER_TIMEOUT,
            number=self._number,
            offsets=dict.fromkeys(self._offsets, sys.maxsize) if is_held_back else self._offsets,
            relayed=self._relayed,
            seen=self._seen,
            wait=0 if is_held_back else wait,
        )
        now = time.monotonic()
        # The gap may be ours too: this machine may have slept.
        if self.failures or now - self.heard > self.heartbeat + 2:
            self._settled = now + _FINDING_ITS_FEET
            self._tracker.note_blindness()
        self.heard, self.failures, self.cut_off, self._clock = now, 0, False, (news["now"], now)
        if is_held_back and news["ends"] != self._ends:
            self._tracker.mark(self.name, None, now)
        self._ends, position = news["ends"], 0
        for name, offset, size in news["chunks"]:
            self._take_output(name, offset, blob[position : position + size], now)
            position += size
        for file in news["growth"]:
            self._tracker.take_growth(self.name, file["path"], int(file["name"][5:]), file["text"], now)
        for name, arguments in news["relay"].items():
            self._relayed.append(name)
            self.requests.put_nowait(arguments)
        if news["report"] != self._seen:
            self.take_report(news["report"], now)
        behind = any(end > self._offsets.get(name, 0) for name, end in self._ends.items())
        return behind and (bool(blob) or is_held_back), bool(blob)

    def _take_output(self, name: str, offset: int, data: bytes, now: float) -> None:
        if name not in self._offsets:
            self._start_log(name)
        self._logs.write(self.name, name, offset, data)
        self._offsets[name] = offset + len(data)
        if (rank := _rank_of(name)) is not None:
            self._observer.output(rank, data)
        self._read(name, data, now)

    def _read(self, name: str, data: bytes, now: float) -> None:
        if name.startswith(("rank-", "file-")):
            self._tracker.take_output(self.name, name, _rank_of(name), data, now)

    def _start_log(self, name: str) -> None:
        self._offsets[name] = 0
        self._logs.start(self.name, name)


def _rank_of(name: str) -> int | None:
    return int(name[5:]) if name.startswith("rank-") else None
