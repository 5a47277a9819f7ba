"""What follows the stop of an attempt: finding out how it went, and completing its entry in the record."""

from dataclasses import dataclass

from prefect_horovod.checkpoints.resume import Resumer
from prefect_horovod.model.cause import Cause
from prefect_horovod.model.events import Event
from prefect_horovod.model.evidence import Evidence
from prefect_horovod.model.folding import fold_hosts
from prefect_horovod.model.job import Job
from prefect_horovod.model.result import Attempt
from prefect_horovod.preflight import Report
from prefect_horovod.remote.session import HostSession
from prefect_horovod.run import attempt as entry
from prefect_horovod.run import completion
from prefect_horovod.run.diagnosis import Diagnosis, diagnose_safely
from prefect_horovod.run.host_pool import HostPool
from prefect_horovod.run.load_failures import judge_load
from prefect_horovod.run.policy import Policy, followed_the_rank
from prefect_horovod.run.recorder import RunRecorder
from prefect_horovod.supervise.checkpoint_monitor import CheckpointMonitor
from prefect_horovod.supervise.supervisor import Ending, Supervisor

# The ranks were well, so the hosts needn't be looked at.
_NO_FAULT_OF_THE_HOSTS = ("cancelled", "deadline", "lease_ended", "forgotten", "inner_launcher")


@dataclass
class Postmortem:
    job: Job
    policy: Policy
    recorder: RunRecorder
    host_pool: HostPool
    resumer: Resumer | None

    async def complete(
        self, supervisor: Supervisor, ending: Ending, known: Cause | None, watch: CheckpointMonitor | None
    ) -> Report | None:
        """Fill in the last attempt, with its cause. Gives the check of the hosts, if one was made."""
        attempts, attempt = self.recorder.result.attempts, self.recorder.result.attempts[-1]
        host_sessions = [
            monitor.host_session for monitor in supervisor.monitors if monitor.name not in ending.unconfirmed
        ]
        entry.refresh(attempt, supervisor)
        if self.resumer:
            plan = supervisor.launch.plan
            attempt.saved_step, is_finished = await self.resumer.look_afterwards(
                host_sessions, plan, attempts
            )
            if is_finished and not (ending.evidence and ending.evidence.trigger == "inner_launcher"):
                ending = Ending(None, ending.unconfirmed)
        if watch and host_sessions:
            await watch.look_once_more(host_sessions[0])
        check, diagnosis = None, None
        if evidence := ending.evidence:
            if evidence.trigger not in _NO_FAULT_OF_THE_HOSTS:
                check = await self.host_pool.check(without=ending.unconfirmed)
            diagnosis = await self._diagnose(supervisor, evidence, check, known, host_sessions)
        # Nothing is awaited from here on, so a cancel finds the attempt either open or whole.
        entry.finish(attempt, supervisor, ending, diagnosis, self.job)
        if diagnosis:
            attempt.cause = diagnosis.cause
            attempt.may_have_finished = entry.may_have_finished(supervisor, ending, self.resumer is not None)
        else:
            self._warn_of_missing_logs(supervisor)
            self.judge_exit(attempt, _has_read_all(supervisor))
        return check

    def judge_exit(self, attempt: Attempt, read_all: bool) -> None:
        """Its ranks have all exited with 0. Short of its last step, that is a cause or a warning."""
        progress, result = self.job.progress, self.recorder.result
        launched = [each for each in result.attempts if each.ranks]
        step = completion.short_at(launched, progress, read_all)
        if step is None or not progress or not progress.total_steps:
            return
        if progress.until_done:
            attempt.cause = completion.unfinished(step, progress.total_steps)
        else:
            result.stopped_short_at = step
            advice = "It may have stopped early on purpose. With --until-done we would resume it."
            self._warn(f"{completion.in_words(step, progress.total_steps)} {advice}")

    async def _diagnose(
        self,
        supervisor: Supervisor,
        evidence: Evidence,
        check: Report | None,
        known: Cause | None,
        host_sessions: list[HostSession],
    ) -> Diagnosis:
        attempts, attempt = self.recorder.result.attempts, self.recorder.result.attempts[-1]
        evidence.resumed_from = attempt.resumed_from
        for host in evidence.hosts:
            host.findings = [each for each in check.findings if host.name in each.hosts] if check else []
        self.recorder.write_evidence(attempt.number, evidence)
        diagnosis = await diagnose_safely(evidence, self.job.signs, known)
        if self.resumer:
            plan, folder = supervisor.launch.plan, self.resumer.folder
            diagnosis.cause = await judge_load(
                folder, host_sessions, plan, attempts, diagnosis.cause, self.job.signs
            )
            if attempt.checkpoint_fault == "damaged":
                attempt.saved_step, _ = await self.resumer.look_afterwards(host_sessions, plan, attempts)
        judged = [*attempts[:-1], attempt.model_copy(update={"cause": diagnosis.cause})]
        # A fault that goes with the rank from host to host would take one spare after another.
        if self.policy.quarantine_for and not followed_the_rank(judged):
            await self.host_pool.quarantine(
                diagnosis.broken_hosts, diagnosis.cause, self.policy.quarantine_for
            )
        return diagnosis

    def _warn_of_missing_logs(self, supervisor: Supervisor) -> None:
        if names := [monitor.name for monitor in supervisor.monitors if not monitor.is_drained]:
            self._warn(
                f"Every rank has exited with 0, but we lack the end of the logs from {fold_hosts(names)}."
            )

    def _warn(self, message: str) -> None:
        self.recorder.event(Event(kind="warning", message=message))


def _has_read_all(supervisor: Supervisor) -> bool:
    """Of the output that has the steps in it. Ranks go in step, so one host's will do."""
    tracker = supervisor.tracker
    drained = [monitor.name for monitor in supervisor.monitors if monitor.is_drained]
    is_whole = len(drained) == len(supervisor.monitors) or any(
        name in tracker.hosts_with_steps for name in drained
    )
    return is_whole and not tracker.has_unread_steps
