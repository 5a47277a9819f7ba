"""A job from its first launch to its verdict. Each orchestrator drives one of these, an attempt at a time."""

import asyncio
import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import NoReturn

from prefect_horovod.checkpoints.folder import CheckpointFolder
from prefect_horovod.checkpoints.resume import AlreadyFinished, FolderUnseen, Resumer
from prefect_horovod.diagnose import diagnose
from prefect_horovod.hosts import Allocation
from prefect_horovod.model.cause import Cause
from prefect_horovod.model.concurrency import alongside
from prefect_horovod.model.errors import Failure, Superseded, TrainingFailed
from prefect_horovod.model.events import Event, EventKind, now
from prefect_horovod.model.evidence import Evidence, Trigger
from prefect_horovod.model.folding import fold_hosts
from prefect_horovod.model.job import Job
from prefect_horovod.model.result import Attempt, Result, launch_id
from prefect_horovod.preflight import Checks, Report
from prefect_horovod.remote.pool import ConnectionPool
from prefect_horovod.remote.session import HostSession, JobSession
from prefect_horovod.run import attempt as entry
from prefect_horovod.run.diagnosis import diagnose_safely
from prefect_horovod.run.host_pool import HostPool
from prefect_horovod.run.launching import open_attempt
from prefect_horovod.run.pending import PendingCleanup
from prefect_horovod.run.policy import Decision, Policy, decide, since_last_stop
from prefect_horovod.run.postmortem import Postmortem
from prefect_horovod.run.quarantine import Quarantine
from prefect_horovod.run.readiness import make_ready
from prefect_horovod.run.recorder import RunRecorder
from prefect_horovod.run.snapshot import RunSnapshot, catch_up, leave_snapshot
from prefect_horovod.supervise.checkpoint_monitor import CheckpointMonitor
from prefect_horovod.supervise.detector import Verdict
from prefect_horovod.supervise.launch import Launch
from prefect_horovod.supervise.progress import ProgressTracker
from prefect_horovod.supervise.supervisor import Supervisor

# Prefect kills a cancelled run after 30 s.
CANCEL_GRACE = 15
_BEFORE_THE_SCHEDULER = 10
_ASK_HOSTS_EVERY_SECONDS = 2


class _AskedToStop(Exception):
    pass


class Run:
    """Cancelling one of its coroutines leaves the job running. Only `cancel` ends it. Always `close` it."""

    def __init__(
        self,
        allocation: Allocation,
        job: Job,
        recorder: RunRecorder,
        *,
        label: str,
        policy: Policy,
        checks: Checks | None,
        quarantine: Quarantine,
    ) -> None:
        self.recorder = recorder
        self.session = JobSession(
            ConnectionPool(allocation.ssh), job, recorder.result.key, label, allocation.ends_at
        )
        self.host_pool = HostPool(self.session, allocation, checks, quarantine, recorder.event)
        self.pending = PendingCleanup(self.session, lambda: self.result.attempts, recorder.event)
        self._job, self._policy = job, policy
        self._folder = CheckpointFolder(self.session, job.checkpoints) if job.checkpoints else None
        self._resumer = (
            Resumer(self._folder, self.session.key, policy.fallbacks, recorder.event)
            if self._folder
            else None
        )
        self._postmortem = Postmortem(job, policy, recorder, self.host_pool, self._resumer)
        self._supervisor: Supervisor | None = None
        self._checkpoint_monitor: CheckpointMonitor | None = None
        self._decision: Decision | None = None
        self._fresh_check: Report | None = None
        self._is_asked_to_stop = False
        self._failed_stop: Cause | None = None
        self._has_all_logs = True

    @property
    def result(self) -> Result:
        return self.recorder.result

    @property
    def _should_stop(self) -> bool:
        return self._is_asked_to_stop or self.recorder.is_asked_to_stop

    async def look_for_job(self) -> bool:
        """Whether an attempt is under way, or has ended unseen. If so, the next `attempt` attaches to it.

        Raises BadInput if one is, and nothing says where.
        """
        await catch_up(self.session, self.host_pool.allocation, self.recorder)
        self.pending.complete_old_record([*self.host_pool.hosts, *self.host_pool.allocation.spares])
        current = since_last_stop(self.result.attempts)
        if current and not self.recorder.launch and self.result.status == "running":
            # The last launcher left off between two attempts.
            self.host_pool.restore_placement(current[-1])
            if current[-1].cause:
                self._decision = replace(self._decide(), delay=0)
            else:
                self._succeed()
        return self.recorder.launch is not None or self.result.status == "succeeded"

    def take_preflight(self, report: Report) -> None:
        self.host_pool.reference = self._fresh_check = report
        self.result.findings = report.findings

    async def attempt(self) -> None:
        """Attach or launch, and see it through. Raises TrainingFailed, which says whether to call again."""
        try:
            if self._should_stop:
                raise _AskedToStop
            if self.result.status == "running":
                await alongside(self._attempt(), self._keep_record(), self.pending.keep_sweeping())
        except _AskedToStop:
            await self.cancel(CANCEL_GRACE if self._is_asked_to_stop else self._job.grace)
        if self.result.status == "succeeded":
            return
        cause = self._failed_stop or self.result.cause or self.result.attempts[-1].cause
        assert cause
        failure = TrainingFailed(cause, self.result)
        failure.retryable = self.result.status == "running" and not self._failed_stop
        raise failure

    async def attempts(self, on_ending: Callable[[TrainingFailed | None], None] = lambda _: None) -> None:
        """One after another, until the job succeeds or the policy says stop."""
        while True:
            try:
                await self.attempt()
                return on_ending(None)
            except TrainingFailed as failure:
                on_ending(failure)
                if not failure.retryable:
                    raise

    def ask_to_stop(self) -> None:
        """From any thread. The attempt then ends as cancelled."""
        self._is_asked_to_stop = True

    async def cancel(self, grace: float = CANCEL_GRACE) -> None:
        """If no host can be reached, nothing is stopped, and the run stays as it is."""
        if self.result.status != "running" or self._failed_stop:
            return
        if self.recorder.launch:
            self._supervisor = self._supervisor or await self._supervise(self.recorder.launch, attached=True)
            await self._end("cancelled", min(grace, self._job.grace))
        if self.result.status == "running" and not self._failed_stop:
            self._give_up(_cause_of("cancelled"))

    async def close(self) -> None:
        """Let go of the hosts. A job that hasn't ended goes on there, under its lease."""
        try:
            with suppress(Superseded):
                if self.result.status != "running":
                    await self._leave_hosts()
        finally:
            await self.session.pool.close()
            await self.recorder.let_go()

    def give_up_for_now(self) -> None:
        """For a caller that may or may not try again, in a `Run` of its own."""
        if self.result.status == "running" and self.result.attempts and not self.recorder.launch:
            self.recorder.conclude("failed", self.result.attempts[-1].cause)

    async def _leave_hosts(self) -> None:
        is_stored = await self.recorder.flushed() and self._has_all_logs
        # Whoever runs the job next must know of ranks that may still run, with or without our folder.
        if self.pending.is_dangerous and self.result.status != "succeeded":
            return await leave_snapshot(self._hosts_up(), RunSnapshot(result=self.result, launch=None))
        if self._folder:
            await self._folder.release([launch_id(each.started_at) for each in self.result.attempts])
        if is_stored:
            await self.session.release_hosts()

    async def _attempt(self) -> None:
        if self.recorder.launch:
            self._supervisor = await self._supervise(self.recorder.launch, attached=True)
            self._emit("attached", f"Attached to attempt {self.recorder.launch.number}.")
        else:
            holds_folder = any(attempt.ranks for attempt in self.result.attempts)
            holding = [self._folder.keep_holding(self._hosts_up)] if self._folder and holds_folder else []
            try:
                await alongside(self._recover(), self._hear_stop_by_key(), *holding)
            except Failure as failure:
                return self._give_up(self._deepest(failure.cause))
            try:
                self._supervisor = await self._launch()
            except AlreadyFinished:
                return self._finished_unseen()
            except Failure as failure:
                return self._after_failure(self._unlaunched(failure))
        watching = [self._checkpoint_monitor.run()] if self._checkpoint_monitor else []
        try:
            verdict = await alongside(
                self._supervisor.watch(time.monotonic() + self._seconds_left()), *watching
            )
        except Failure as failure:
            return await self._end("mpi_failed", self._job.grace, failure.cause)
        await self._end(verdict, self._job.grace)

    async def _recover(self) -> None:
        decision, wait = self._decision, self._policy.host_wait
        if decision is None:
            if not self._fresh_check:
                await self.session.pool.connect(self.host_pool.hosts)
            self._fresh_check, wait = self._fresh_check or Report(), wait if any(self.pending) else 0
        else:
            if decision.delay:
                await asyncio.sleep(min(decision.delay, self._seconds_left()))
            if decision.hosts and (cause := self.result.attempts[-1].cause):
                await self.host_pool.in_quarantine()
                for name in decision.hosts:
                    await self.host_pool.replace(name, cause, unfit=decision.hosts)
            if decision.delay or decision.hosts:
                self._fresh_check = None
        wait = min(wait, self._seconds_left())
        self._fresh_check = await make_ready(
            self.host_pool, self.pending, self._folder, self._fresh_check, wait, self.recorder.event
        )
        if not self._seconds_left():
            raise Failure(_cause_of("deadline"))

    async def _launch(self) -> Supervisor:
        network = self._fresh_check.network if self._fresh_check else None
        launch = await open_attempt(
            self.session, self.host_pool.allocation, network, self._resumer, self.recorder
        )
        await self.session.release_all_but([*(host.name for host in launch.hosts), *self.pending])
        return await self._supervise(launch, attached=False)

    async def _supervise(self, launch: Launch, attached: bool) -> Supervisor:
        attempt = self.result.attempts[-1]
        tracker = ProgressTracker(self._job.progress, time.monotonic(), attempt.longest_gap)
        tracker.first_step, tracker.step, tracker.losses = (
            attempt.first_step,
            attempt.last_step,
            attempt.losses,
        )
        tracker.highest_step = attempt.highest_step
        tracker.has_matched = any(each.last_step is not None for each in self.result.attempts)
        supervisor = Supervisor(self.session, launch, self.recorder.folder, tracker, self.recorder)
        supervisor.on_stall, supervisor.find_spares = self._on_stall, self.host_pool.spare_connections
        finished = {each.rank for each in attempt.ranks if each.role == "finished"}
        for monitor in supervisor.monitors:
            monitor.finished = finished.intersection(monitor.host.ranks)
        if attached:
            await supervisor.attach()
        if self._folder:
            self._checkpoint_monitor = CheckpointMonitor(
                self._folder, supervisor, self._job, self.recorder.event
            )
        self.host_pool.restore_placement(attempt, launch.hosts)
        return supervisor

    async def _end(self, verdict: Verdict, grace: float, cause: Cause | None = None) -> None:
        supervisor, attempt = self._supervisor, self.result.attempts[-1]
        assert supervisor
        ending = await supervisor.end(verdict, grace)
        answering = [
            monitor.host_session for monitor in supervisor.monitors if monitor.name not in ending.unconfirmed
        ]
        is_unreached = ending.evidence is not None and not ending.reached_any
        if verdict == "cancelled" and is_unreached and self._may_still_run(attempt):
            return self._fail_to_stop(attempt)
        check = await self._postmortem.complete(supervisor, ending, cause, self._checkpoint_monitor)
        self._supervisor, self._fresh_check = None, None if ending.unconfirmed else check
        self._has_all_logs = supervisor.logs.disk.is_idle
        self.pending.harmless.update(monitor.name for monitor in supervisor.monitors if monitor.cut_off)
        if attempt.cause is None:
            self._succeed()
        else:
            if verdict == "cancelled" and attempt.cause.category == "unfinished":
                attempt.cause = _cause_of("cancelled")
            self._after_failure(attempt)
        self.recorder.set_launch(None)
        if self.result.status == "running":
            await leave_snapshot(answering, RunSnapshot(result=self.result, launch=None))

    def _may_still_run(self, attempt: Attempt) -> bool:
        assert self._supervisor
        is_cut_off = all(monitor.cut_off for monitor in self._supervisor.monitors)
        return not is_cut_off and not entry.has_lease_ended(attempt, self._job)

    def _fail_to_stop(self, attempt: Attempt) -> None:
        attempt.unconfirmed_hosts = attempt.hosts
        self._failed_stop = Cause(
            category="ssh",
            summary=f"The job wasn't stopped: we can't reach {fold_hosts(attempt.hosts)}.",
            fix="Run `prefect-horovod stop` once they answer, with any SSH options that it takes.",
            hosts=attempt.hosts,
        )
        self._emit("warning", f"{self._failed_stop.summary} {self._failed_stop.fix}", self._failed_stop)
        self.recorder.keep_stop_request()
        self.recorder.save()

    def _succeed(self) -> None:
        self.recorder.conclude("succeeded", None, Event(kind="finished", message="The job has finished."))

    def _finished_unseen(self) -> None:
        """The last launch had finished before its hosts were lost."""
        attempt = [each for each in self.result.attempts if each.ranks][-1]
        del self.result.attempts[attempt.number :]
        entry.mark_finished(attempt)
        self._postmortem.judge_exit(attempt, read_all=False)
        if attempt.cause:
            self._after_failure(attempt)
        else:
            self._succeed()

    def _unlaunched(self, failure: Failure) -> Attempt:
        attempts, self._fresh_check = self.result.attempts, None
        hosts = [host.name for host in self.host_pool.hosts]
        attempts.append(
            Attempt(
                number=len(attempts) + 1,
                hosts=hosts,
                cause=failure.cause,
                started_at=now(),
                ended_at=now(),
                checkpoint_fault="unseen" if isinstance(failure, FolderUnseen) else None,
            )
        )
        return attempts[-1]

    def _after_failure(self, attempt: Attempt) -> None:
        cause = attempt.cause
        assert cause
        self._decision = self._decide()
        attempt.action, attempt.next_step = self._decision.action, self._decision.reason
        if cause.category == "unfinished" and attempt.action != "stop":
            self._emit("notice", f"{cause.summary} {attempt.next_step}")
        elif cause.category != "cancelled":
            kind: EventKind = cause.category if cause.category in ("hang", "host_lost") else "failed"
            self._emit(kind, f"Attempt {attempt.number} failed. {cause.summary} {attempt.next_step}", cause)
        if attempt.action == "stop":
            self._give_up(cause)
        else:
            self.recorder.save()

    def _decide(self) -> Decision:
        resumable, spares = self._resumer is not None, self.host_pool.has_spares
        return decide(self.result.attempts, self._policy, resumable=resumable, spares=spares)

    def _give_up(self, cause: Cause) -> None:
        if self.result.attempts:
            self.result.attempts[-1].action = "stop"
        cancelled = cause.category == "cancelled"
        event = Event(
            kind="cancelled" if cancelled else "gave_up",
            message=f"{cause.summary} {cause.fix}",
            hosts=cause.hosts,
            ranks=cause.ranks,
        )
        self.recorder.conclude("cancelled" if cancelled else "failed", cause, event)

    def _deepest(self, problem: Cause) -> Cause:
        """A host that we waited for in vain is still told by what it did to the last attempt."""
        if self._decision is None or problem.category in ("timeout", "cancelled"):
            return problem
        last = self.result.attempts[-1]
        last.next_step = f"Stopped: the hosts weren't fit in time, and there was no spare. {problem.summary}"
        if self.pending.is_dangerous:  # The user must confirm that it has stopped, and `problem` says how.
            return problem
        return last.cause if last.cause and set(problem.hosts) & set(self._decision.hosts) else problem

    def _seconds_left(self) -> float:
        left, current = math.inf, since_last_stop(self.result.attempts)
        if self._job.deadline:
            left = self._job.deadline - ((now() - current[0].started_at).total_seconds() if current else 0)
        if ends_at := self.host_pool.allocation.ends_at:
            left = min(left, ends_at.timestamp() - time.time() - self._job.grace - _BEFORE_THE_SCHEDULER)
        return max(0, left)

    async def _keep_record(self) -> NoReturn:
        while not self._should_stop:
            await asyncio.sleep(0.9)
            self.recorder.look_at_folder()
            await asyncio.sleep(0.1)
            if self._supervisor:
                entry.refresh(self.result.attempts[-1], self._supervisor)
            self.recorder.save_if_due()
        raise _AskedToStop

    async def _hear_stop_by_key(self) -> NoReturn:
        """Between attempts. During one, the hosts' news tells of it."""
        while not await self.session.was_stopped_by_key(
            [host_session.connection for host_session in self._hosts_up()]
        ):
            await asyncio.sleep(_ASK_HOSTS_EVERY_SECONDS)
        await self.session.reclaim(
            self._hosts_up()
        )  # So that they are dismissed, and the stop holds only once.
        raise Failure(_cause_of("cancelled"))

    def _hosts_up(self) -> list[HostSession]:
        pending = set(self.pending)
        return [
            self.session.host(connection.host)
            for connection in self.host_pool.connections_up()
            if connection.name not in pending
        ]

    async def _on_stall(self, evidence: Evidence, is_hang: bool) -> None:
        diagnosis = await diagnose_safely(evidence, self._job.signs)
        self.result.attempts[-1].stacks = diagnosis.stacks
        opening = (
            "The job hangs, and warn_only leaves it running." if is_hang else "The job is unusually quiet."
        )
        self._emit("hang" if is_hang else "slow", f"{opening} {diagnosis.cause.summary}", diagnosis.cause)

    def _emit(self, kind: EventKind, message: str, cause: Cause | None = None) -> None:
        hosts, ranks = (cause.hosts, cause.ranks) if cause else ([], [])
        self.recorder.event(Event(kind=kind, message=message, hosts=hosts, ranks=ranks))


def _cause_of(trigger: Trigger) -> Cause:
    return diagnose(Evidence(trigger=trigger))
