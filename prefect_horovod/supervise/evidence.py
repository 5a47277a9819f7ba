"""Asks the hosts what they see of an attempt that is going wrong, and puts it together."""

import time
from collections.abc import Sequence
from typing import Any

from prefect_horovod.model.evidence import Evidence, HostEvidence, Raised, RankEvidence, Trigger
from prefect_horovod.model.stacks import Process
from prefect_horovod.remote.pool import ask_all
from prefect_horovod.supervise.host_monitor import HostMonitor
from prefect_horovod.supervise.progress import ProgressTracker
from prefect_horovod.supervise.states import Note, State

_TIMEOUT = 5
_TAIL, _LEAST_TAIL, _ALL_TAILS = 64 << 10, 4 << 10, 32 << 20


async def gather(
    monitors: Sequence[HostMonitor], number: int, trigger: Trigger, tracker: ProgressTracker, may_signal: bool
) -> Evidence:
    """A host that doesn't answer is described by its last news, and isn't yet marked as lost.

    `may_signal` gives more stacks, at a small risk of a crash: it is for ranks that are about to be ended.
    """
    ranks = sum(len(monitor.host.ranks) for monitor in monitors)
    tail_size = max(_LEAST_TAIL, min(_TAIL, _ALL_TAILS // ranks))
    answers = await ask_all(
        (monitor.host_session for monitor in monitors if not monitor.cut_off),
        lambda host_session: host_session.call_within(
            _TIMEOUT, "evidence.gather", number=number, tail_size=tail_size, may_signal=may_signal
        ),
    )
    now = time.monotonic()
    witnesses = [_Witness(monitor, answers.values.get(monitor.name), now) for monitor in monitors]
    mpirun = witnesses[0].report.states.get("mpirun")
    if mpirun and not witnesses[0].report.ended_by_itself(mpirun):
        mpirun = None
    silence, unmatched = tracker.silence(now), tracker.unmatched
    return Evidence(
        trigger=trigger,
        silence=max([silence, *(witness.report.silence or 0 for witness in witnesses)]),
        made_progress=tracker.last is not None,
        unmatched_line=unmatched.line if unmatched and now - unmatched.last < silence / 2 else None,
        ranks=[
            witness.of_rank(rank, tracker, mpirun_ended=mpirun is not None)
            for witness in witnesses
            for rank in witness.monitor.host.ranks
        ],
        hosts=[witness.of_host() for witness in witnesses],
        mpirun_exit_code=mpirun.exit_code if mpirun else None,
        mpirun_signal=_signal(mpirun) if mpirun else None,
        mpirun_log=witnesses[0].tail("mpirun"),
    )


class _Witness:
    def __init__(self, monitor: HostMonitor, answer: dict[str, Any] | None, now: float) -> None:
        self.monitor = monitor
        if answer:
            monitor.take_report(answer["report"], now)
        self.report = monitor.report
        self._answer = answer or {}
        self._now = now
        self._host_now: float = self._answer.get("now", monitor.host_time(now))
        if answer:
            monitor.heard = now

    def tail(self, name: str) -> str:
        return str(self._answer.get("tails", {}).get(name, ""))

    def of_host(self) -> HostEvidence:
        machine = getattr(self.monitor.host_session.connection, "machine", None)
        return HostEvidence(
            name=self.monitor.name,
            aliases=[self.monitor.host.mpi_name, *([machine.hostname] if machine else [])],
            lost=self.report.restarted,
            restarted=self.report.restarted,
            unheard=not self._answer,
            kernel_log=self._answer.get("kernel_log"),
            oom_kills=self._answer.get("oom_kills", 0),
            daemon_failed=self._daemon_failed(),
            daemon_log=self.tail("daemon"),
        )

    def of_rank(self, rank: int, tracker: ProgressTracker, mpirun_ended: bool) -> RankEvidence:
        state = self.report.rank(rank)
        found = RankEvidence(
            rank=rank,
            host=self.monitor.name,
            started=state is not None,
            silent_for=self._now - tracker.by_rank[rank] if rank in tracker.by_rank else None,
            processes=[Process(**each) for each in self._answer.get("stacks", {}).get(f"rank-{rank}", [])],
            log_tail=self.tail(f"rank-{rank}"),
        )
        if state is None:
            if rank in self.monitor.finished:
                found.started, found.exit_code = True, 0
            return found
        found.pids = list(dict.fromkeys([state.child[0], *(process.pid for process in found.processes)]))
        found.paused, found.inner_launcher = state.paused, state.inner_launcher
        found.thread_raised = self._raised(state.thread_raised)
        if self.report.ended_by_itself(state):
            found.exit_code, found.signal = state.exit_code, _signal(state)
            found.ended_ago = None if state.ended is None else self._host_now - state.ended
            found.ended_by_mpi = state.told_to_end or (
                state.vanished and (mpirun_ended or self._daemon_failed())
            )
            if state.exit_code:
                found.raised = self._raised(state.raised)
        elif not state.is_over:
            script = next((process.pid for process in found.processes if process.main), state.child[0])
            own = [
                note if note and note.alive and note.pid == script else None
                for note in (state.raised, state.exiting_with, state.exiting)
            ]
            found.raised = self._raised(own[0])
            found.exiting_with = own[1].status if own[1] else None
            found.exiting = any(own)
        return found

    def _daemon_failed(self) -> bool:
        daemon = self.report.states.get("daemon")
        return bool(daemon and self.report.has_failed(daemon))

    def _raised(self, note: Note | None) -> Raised | None:
        if note is None or note.at > (self.report.stopping or self._host_now):
            return None
        return Raised(
            type=note.type,
            message=note.message,
            traceback=note.traceback,
            thread=note.thread,
            ago=self._host_now - note.at,
        )


def _signal(state: State) -> str | None:
    """A wrapper outlives every other signal that is in common use."""
    return "SIGKILL" if state.vanished else state.signal_name
