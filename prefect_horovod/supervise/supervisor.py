"""Watches one attempt until it is over, then gathers evidence, stops everything and confirms it."""

import asyncio
import ipaddress
import math
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field

from prefect_horovod.model.concurrency import alongside
from prefect_horovod.model.errors import Superseded
from prefect_horovod.model.events import Observer
from prefect_horovod.model.evidence import Evidence, Trigger
from prefect_horovod.model.run_folder import RunFolder
from prefect_horovod.remote.connection import AgentConnection
from prefect_horovod.remote.pool import ask_all
from prefect_horovod.remote.session import JobSession, is_cut_off
from prefect_horovod.supervise import evidence
from prefect_horovod.supervise.detector import FailureDetector, Verdict, is_slow
from prefect_horovod.supervise.host_monitor import HostMonitor
from prefect_horovod.supervise.launch import Launch, start_mpi
from prefect_horovod.supervise.logs import AttemptLogs
from prefect_horovod.supervise.notices import Notices
from prefect_horovod.supervise.progress import ProgressTracker

_TICK, _SHORTEST_TICK = 0.2, 0.005
_STOP_TIMEOUT = 20
_TIDY_EXIT = 2
# Nothing is wrong with the ranks, and a crash would cost them their last checkpoint.
_NO_STACKS_NEEDED: tuple[Trigger, ...] = ("cancelled", "deadline", "lease_ended", "out_of_reach", "nan_loss")


@dataclass
class Ending:
    evidence: Evidence | None
    """None if every rank finished."""
    unconfirmed: list[str] = field(default_factory=list)
    reached_any: bool = True


class Supervisor:
    """Cancelling `watch` leaves the job running. Only `end` signals anything."""

    def __init__(
        self,
        session: JobSession,
        launch: Launch,
        folder: RunFolder,
        tracker: ProgressTracker,
        observer: Observer,
    ) -> None:
        self.launch = launch
        self.tracker = tracker
        self.logs = AttemptLogs(folder, launch.number, session.job.log_cap)
        self.on_stall: Callable[[Evidence, bool], Awaitable[None]] | None = None
        """Hears of a silence that doesn't end the attempt: a slow one, or a hang under `warn_only`."""
        self.find_spares: Callable[[], Awaitable[list[AgentConnection]]] | None = None
        """Gives machines that can look for the hosts, when we reach none of them."""
        self._job = session.job
        self._changed = asyncio.Event()
        self.monitors = [
            HostMonitor(
                session.host(host),
                plan,
                launch.number,
                session.job,
                self.logs,
                tracker,
                observer,
                self._changed.set,
            )
            for host, plan in zip(launch.hosts, launch.plan.hosts, strict=True)
        ]
        for monitor in self.monitors:
            monitor.boot = launch.boots.get(monitor.name)
        self._detector = FailureDetector(self.monitors, session.job, tracker)
        self._notices = Notices(self.monitors, session.job, tracker, self.logs.disk, observer)
        self._spare_witnesses: list[str] = []
        self._evidence: Evidence | None = None

    async def attach(self) -> None:
        """Go on from the logs that another launcher has copied."""
        monitors = {monitor.name: monitor for monitor in self.monitors}
        for (host, name), (offset, tail) in (await self.logs.copied(list(monitors))).items():
            monitors[host].go_on_from(name, offset, tail)
        self.tracker.note_blindness()

    async def watch(self, ends_at: float = math.inf) -> Verdict:
        """Start mpirun unless it is there. Raises Failure if it or a daemon can't be started."""
        pause = min(1.0, max(0.05, len(self.monitors) / 100), (self._job.hang_timeout or 10) / 10)
        return await alongside(
            self._await_verdict(ends_at),
            start_mpi(self.monitors, self.launch),
            self._ask_peers(),
            self._report_stalls(),
            *(monitor.follow(pause) for monitor in self.monitors),
        )

    async def end(self, verdict: Verdict, grace: float) -> Ending:
        """May be called again after it was cancelled, with a shorter grace."""
        if verdict != "finished" and self._evidence is None:
            self._evidence = await self._gather(verdict)
        for monitor in self.monitors:
            if monitor.cut_off:
                # It may look open yet, and each later request would wait on it.
                monitor.host_session.connection.drop()
        why = {"reason": verdict, "silence": self.tracker.silence(time.monotonic())}
        reachable = [monitor for monitor in self.monitors if not monitor.cut_off]
        stopped = await ask_all(
            reachable,
            lambda monitor: monitor.host_session.call_within(
                grace + _STOP_TIMEOUT / 2, "stop.ranks", grace=grace, **why
            ),
        )
        answering = [monitor for monitor in reachable if monitor.name in stopped.values]
        swept = await ask_all(
            answering, lambda monitor: monitor.host_session.call_within(_STOP_TIMEOUT, "stop.the_rest")
        )
        await ask_all(answering, HostMonitor.drain)
        for monitor in self.monitors:
            monitor.join_logs()
        await self.logs.disk.flushed()
        self.tracker.take_last_lines(time.monotonic())
        self._notices.of_the_end()
        # Whatever timer or request brought us here, only now have the hosts had their say.
        finished = verdict == "finished" or (
            verdict != "inner_launcher" and self._detector.is_finished(math.inf)
        )
        unconfirmed = [monitor.name for monitor in self.monitors if swept.values.get(monitor.name) != []]
        return Ending(None if finished else self._evidence, unconfirmed, bool(answering))

    async def _await_verdict(self, ends_at: float) -> Verdict:
        while True:
            now = time.monotonic()
            verdict = (
                self._detector.from_processes(now)
                or self._detector.from_hosts(now)
                or self._overdue(now, ends_at)
            )
            if verdict == "finished":
                await self._let_mpirun_leave()
            if verdict:
                return verdict
            self._notices.of_disks_and_pattern()
            # With thousands of ranks, judging must leave time for listening.
            await asyncio.sleep(max(_SHORTEST_TICK, 10 * (time.monotonic() - now)))
            await self._next_change(_TICK)

    def _overdue(self, now: float, ends_at: float) -> Trigger | None:
        if now >= ends_at:
            return "deadline"
        if self.tracker.diverged and self._job.progress and self._job.progress.stop_on_nan:
            return "nan_loss"
        return None if self._job.warn_only else self._detector.from_silence(now)

    async def _next_change(self, timeout: float) -> None:
        timer = asyncio.get_running_loop().call_later(timeout, self._changed.set)
        try:
            await self._changed.wait()
        finally:
            timer.cancel()
        self._changed.clear()

    async def _let_mpirun_leave(self) -> None:
        """It removes its own temporary files, and may have a last word."""
        until = time.monotonic() + _TIDY_EXIT
        while (mpirun := self.monitors[0].report.states.get("mpirun")) and not mpirun.is_over:
            if time.monotonic() >= until:
                break
            await self._next_change(_TICK)

    async def _ask_peers(self) -> None:
        while True:
            await asyncio.sleep(self.monitors[0].heartbeat / 2)
            now = time.monotonic()
            unheard = [monitor for monitor in self.monitors if not monitor.is_in_touch(now)]
            await self._probe(unheard)
            self._notices.of_unheard_hosts(unheard, now)

    async def _probe(self, unheard: Sequence[HostMonitor]) -> None:
        names = {monitor.name for monitor in unheard}
        witnesses = [
            monitor.host_session.connection
            for monitor in self.monitors
            if monitor.name not in names and not monitor.cut_off
        ]
        if unheard and not witnesses and self.find_spares and all(monitor.failures for monitor in unheard):
            witnesses = [
                connection
                for connection in await self.find_spares()
                if self._should_reach_the_hosts(connection)
            ]
            self._spare_witnesses = [connection.name for connection in witnesses]

        async def probe(monitor: HostMonitor) -> None:
            heard = monitor.heard
            cut_off = await is_cut_off(self.launch.address_of(monitor.host), witnesses)
            monitor.cut_off = cut_off and monitor.heard == heard

        await asyncio.gather(*map(probe, unheard))

    def _should_reach_the_hosts(self, spare: AgentConnection) -> bool:
        """The spare of a job on one host need never talk to that host, and may lie in another network."""
        address = self.launch.address_of(self.monitors[0].host)
        if len(self.monitors) > 1 or address is None:
            return True
        return any(ipaddress.ip_address(address) in each.network for each in spare.machine.interfaces)

    async def _report_stalls(self) -> None:
        reported = None
        while self.on_stall:
            await asyncio.sleep(0.5)
            now = time.monotonic()
            is_hang = self._job.warn_only and self._detector.from_silence(now) is not None
            is_stall = is_hang or (
                is_slow(self.tracker, now) and all(monitor.is_in_touch(now) for monitor in self.monitors)
            )
            if is_stall and reported not in ((is_hang, self.tracker.last), (True, self.tracker.last)):
                reported = is_hang, self.tracker.last
                try:
                    found = await evidence.gather(
                        self.monitors, self.launch.number, "no_progress", self.tracker, False
                    )
                    await self.on_stall(found, is_hang)
                except Superseded:
                    raise
                except Exception as error:  # No warning is worth leaving the job without its supervisor.
                    self._notices.warn(f"The job is unusually quiet, and we couldn't look into it: {error!r}")

    async def _gather(self, trigger: Trigger) -> Evidence:
        asked, may_signal = time.monotonic(), trigger not in _NO_STACKS_NEEDED
        found = await evidence.gather(self.monitors, self.launch.number, trigger, self.tracker, may_signal)
        await self._probe(
            [monitor for monitor in self.monitors if monitor.heard < asked and not monitor.cut_off]
        )
        for host, monitor in zip(found.hosts, self.monitors, strict=True):
            host.lost |= monitor.cut_off
        found.witnesses = self._spare_witnesses
        return found
