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
from prefect_horovod.remote.connection import Link
from prefect_horovod.remote.pool import ask_all
from prefect_horovod.remote.session import Crew, is_cut_off
from prefect_horovod.supervise import evidence
from prefect_horovod.supervise.detector import Judge, Verdict, is_slow
from prefect_horovod.supervise.host_monitor import Feed
from prefect_horovod.supervise.launch import Launch, start_mpi
from prefect_horovod.supervise.logs import AttemptLogs
from prefect_horovod.supervise.notices import Notices
from prefect_horovod.supervise.progress import Pace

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

    def __init__(self, crew: Crew, launch: Launch, folder: RunFolder, pace: Pace, observer: Observer) -> None:
        self.launch = launch
        self.pace = pace
        self.logs = AttemptLogs(folder, launch.number, crew.job.log_cap)
        self.on_stall: Callable[[Evidence, bool], Awaitable[None]] | None = None
        """Hears of a silence that doesn't end the attempt: a slow one, or a hang under `warn_only`."""
        self.find_spares: Callable[[], Awaitable[list[Link]]] | None = None
        """Gives machines that can look for the hosts, when we reach none of them."""
        self._job = crew.job
        self._changed = asyncio.Event()
        self.feeds = [
            Feed(crew.post(host), plan, launch.number, crew.job, self.logs, pace, observer, self._changed.set)
            for host, plan in zip(launch.hosts, launch.plan.hosts, strict=True)
        ]
        for feed in self.feeds:
            feed.boot = launch.boots.get(feed.name)
        self._judge = Judge(self.feeds, crew.job, pace)
        self._notices = Notices(self.feeds, crew.job, pace, self.logs.disk, observer)
        self._spare_witnesses: list[str] = []
        self._evidence: Evidence | None = None

    async def attach(self) -> None:
        """Go on from the logs that another launcher has copied."""
        feeds = {feed.name: feed for feed in self.feeds}
        for (host, name), (offset, tail) in (await self.logs.copied(list(feeds))).items():
            feeds[host].go_on_from(name, offset, tail)
        self.pace.note_blindness()

    async def watch(self, ends_at: float = math.inf) -> Verdict:
        """Start mpirun unless it is there. Raises Failure if it or a daemon can't be started."""
        pause = min(1.0, max(0.05, len(self.feeds) / 100), (self._job.hang_timeout or 10) / 10)
        return await alongside(
            self._await_verdict(ends_at),
            start_mpi(self.feeds, self.launch),
            self._ask_peers(),
            self._report_stalls(),
            *(feed.follow(pause) for feed in self.feeds),
        )

    async def end(self, verdict: Verdict, grace: float) -> Ending:
        """May be called again after it was cancelled, with a shorter grace."""
        if verdict != "finished" and self._evidence is None:
            self._evidence = await self._gather(verdict)
        for feed in self.feeds:
            if feed.cut_off:
                feed.post.link.drop()  # It may look open yet, and each later request would wait on it.
        why = {"reason": verdict, "silence": self.pace.silence(time.monotonic())}
        reachable = [feed for feed in self.feeds if not feed.cut_off]
        stopped = await ask_all(
            reachable,
            lambda feed: feed.post.call_within(grace + _STOP_TIMEOUT / 2, "stop.ranks", grace=grace, **why),
        )
        answering = [feed for feed in reachable if feed.name in stopped.values]
        swept = await ask_all(answering, lambda feed: feed.post.call_within(_STOP_TIMEOUT, "stop.the_rest"))
        await ask_all(answering, Feed.drain)
        for feed in self.feeds:
            feed.join_logs()
        await self.logs.disk.flushed()
        self.pace.take_last_lines(time.monotonic())
        self._notices.of_the_end()
        # Whatever timer or request brought us here, only now have the hosts had their say.
        finished = verdict == "finished" or (
            verdict != "inner_launcher" and self._judge.is_finished(math.inf)
        )
        unconfirmed = [feed.name for feed in self.feeds if swept.values.get(feed.name) != []]
        return Ending(None if finished else self._evidence, unconfirmed, bool(answering))

    async def _await_verdict(self, ends_at: float) -> Verdict:
        while True:
            now = time.monotonic()
            verdict = (
                self._judge.from_processes(now) or self._judge.from_hosts(now) or self._overdue(now, ends_at)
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
        if self.pace.diverged and self._job.progress and self._job.progress.stop_on_nan:
            return "nan_loss"
        return None if self._job.warn_only else self._judge.from_silence(now)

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
        while (mpirun := self.feeds[0].report.states.get("mpirun")) and not mpirun.is_over:
            if time.monotonic() >= until:
                break
            await self._next_change(_TICK)

    async def _ask_peers(self) -> None:
        while True:
            await asyncio.sleep(self.feeds[0].heartbeat / 2)
            now = time.monotonic()
            unheard = [feed for feed in self.feeds if not feed.is_in_touch(now)]
            await self._probe(unheard)
            self._notices.of_unheard_hosts(unheard, now)

    async def _probe(self, unheard: Sequence[Feed]) -> None:
        names = {feed.name for feed in unheard}
        witnesses = [feed.post.link for feed in self.feeds if feed.name not in names and not feed.cut_off]
        if unheard and not witnesses and self.find_spares and all(feed.failures for feed in unheard):
            witnesses = [link for link in await self.find_spares() if self._should_reach_the_hosts(link)]
            self._spare_witnesses = [link.name for link in witnesses]

        async def probe(feed: Feed) -> None:
            heard = feed.heard
            cut_off = await is_cut_off(self.launch.address_of(feed.host), witnesses)
            feed.cut_off = cut_off and feed.heard == heard

        await asyncio.gather(*map(probe, unheard))

    def _should_reach_the_hosts(self, spare: Link) -> bool:
        """The spare of a job on one host need never talk to that host, and may lie in another network."""
        address = self.launch.address_of(self.feeds[0].host)
        if len(self.feeds) > 1 or address is None:
            return True
        return any(ipaddress.ip_address(address) in each.network for each in spare.machine.interfaces)

    async def _report_stalls(self) -> None:
        reported = None
        while self.on_stall:
            await asyncio.sleep(0.5)
            now = time.monotonic()
            is_hang = self._job.warn_only and self._judge.from_silence(now) is not None
            is_stall = is_hang or (
                is_slow(self.pace, now) and all(feed.is_in_touch(now) for feed in self.feeds)
            )
            if is_stall and reported not in ((is_hang, self.pace.last), (True, self.pace.last)):
                reported = is_hang, self.pace.last
                try:
                    found = await evidence.gather(
                        self.feeds, self.launch.number, "no_progress", self.pace, False
                    )
                    await self.on_stall(found, is_hang)
                except Superseded:
                    raise
                except Exception as error:  # No warning is worth leaving the job without its supervisor.
                    self._notices.warn(f"The job is unusually quiet, and we couldn't look into it: {error!r}")

    async def _gather(self, trigger: Trigger) -> Evidence:
        asked, may_signal = time.monotonic(), trigger not in _NO_STACKS_NEEDED
        found = await evidence.gather(self.feeds, self.launch.number, trigger, self.pace, may_signal)
        await self._probe([feed for feed in self.feeds if feed.heard < asked and not feed.cut_off])
        for host, feed in zip(found.hosts, self.feeds, strict=True):
            host.lost |= feed.cut_off
        found.witnesses = self._spare_witnesses
        return found
