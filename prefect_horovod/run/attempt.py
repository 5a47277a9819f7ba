"""One attempt's entry in the result, kept up to date from its supervisor."""

import time
from collections.abc import Sequence
from datetime import datetime, timedelta

from prefect_horovod.model.events import now
from prefect_horovod.model.job import Job
from prefect_horovod.model.result import Attempt, Rank, Unstopped
from prefect_horovod.model.run_folder import RunFolder
from prefect_horovod.run.diagnosis import Diagnosis
from prefect_horovod.supervise.launch import Launch
from prefect_horovod.supervise.supervisor import Ending, Supervisor

# For a request of ours that reached the host though its answer was lost, and for the host's own sweep.
_LEASE_MARGIN_SECONDS = 30


def new_attempt(
    launch: Launch, folder: RunFolder, started_at: datetime, earlier: Sequence[Attempt]
) -> Attempt:
    return Attempt(
        number=launch.number,
        hosts=[host.name for host in launch.hosts],
        started_at=started_at,
        longest_gap=max((attempt.longest_gap for attempt in earlier), default=0),
        ranks=[
            Rank(
                rank=rank,
                host=host.name,
                local_rank=local_rank,
                gpu=local_rank if local_rank < host.gpus else None,
                log=folder.log_name(launch.number, host.name, f"rank-{rank}"),
            )
            for host in launch.plan.hosts
            for local_rank, rank in enumerate(host.ranks)
        ],
    )


def refresh(attempt: Attempt, supervisor: Supervisor) -> None:
    tracker, moment = supervisor.tracker, time.monotonic()
    monitors = {monitor.name: monitor for monitor in supervisor.monitors}
    for rank in attempt.ranks:
        monitor = monitors[rank.host]
        if state := monitor.report.rank(rank.rank):
            rank.exit_code, rank.signal = state.exit_code, state.signal_name
            rank.duration = round(
                (state.ended or monitor.host_time(min(moment, monitor.heard))) - state.started, 3
            )
        if rank.rank in monitor.finished:
            rank.role = "finished"
    attempt.files = [
        log
        for monitor in supervisor.monitors
        for name, log in monitor.log_names().items()
        if not name.startswith("rank-")
    ]
    attempt.first_step, attempt.last_step, attempt.losses = tracker.first_step, tracker.step, tracker.losses
    attempt.highest_step, attempt.stride = tracker.highest_step, tracker.stride or attempt.stride
    attempt.steps_per_second, attempt.longest_gap = tracker.steps_per_second, round(tracker.longest_gap, 3)
    attempt.trained |= tracker.trained
    if tracker.first is not None and tracker.last is not None:
        timing = attempt.timing
        timing.starting = timing.starting or _since_start(attempt, tracker.first)
        # Output that we collect long after the job has ended isn't training until now.
        lived = max((rank.duration or 0 for rank in attempt.ranks), default=0)
        timing.training = max(0.0, min(_since_start(attempt, tracker.last) - timing.starting, lived))


def finish(
    attempt: Attempt, supervisor: Supervisor, ending: Ending, diagnosis: Diagnosis | None, job: Job
) -> None:
    """All but its cause."""
    refresh(attempt, supervisor)
    attempt.unconfirmed_hosts, attempt.ended_at = ending.unconfirmed, now()
    attempt.unstopped = _unstopped(supervisor, ending, job)
    if not ending.evidence or not diagnosis:
        return mark_finished(attempt)
    for rank in attempt.ranks:
        rank.role = diagnosis.roles.get(rank.rank, "unknown")
    attempt.stacks = diagnosis.stacks
    if ending.evidence.made_progress:
        attempt.timing.undetected = round(ending.evidence.silence, 3)
    else:
        attempt.timing.starting = round(ending.evidence.silence, 3)


def mark_finished(attempt: Attempt) -> None:
    """mpirun has seen every rank exit with 0, if we haven't."""
    attempt.cause, attempt.action, attempt.next_step, attempt.may_have_finished = None, None, None, False
    for rank in attempt.ranks:
        rank.role, rank.exit_code, rank.signal = "finished", 0, None


def may_have_finished(supervisor: Supervisor, ending: Ending, has_marker: bool) -> bool:
    """Whether all the ranks that aren't known to have finished are ones whose end nobody saw.

    A host that was lost while we watched took its ranks along. If we weren't watching, the marker of the
    checkpoint folder can tell before the next launch.
    """
    unfinished = [monitor for monitor in supervisor.monitors if not monitor.is_finished]
    if any(monitor.name not in ending.unconfirmed and not monitor.report.forgotten for monitor in unfinished):
        return False
    if any(
        monitor.report.has_failed(state) for monitor in unfinished for state in monitor.report.states.values()
    ):
        return False
    if not all(monitor.cut_off or monitor.report.restarted for monitor in unfinished):
        return True
    was_watched = all(monitor.report.states for monitor in unfinished)
    mpi_has_left = any(
        monitor.report.has_finished(monitor.report.states.get("daemon")) for monitor in supervisor.monitors
    )
    return not has_marker and (mpi_has_left or not was_watched)


def has_lease_ended(attempt: Attempt, job: Job) -> bool:
    """By the record alone: a rank's duration is counted until we last heard from its host."""
    last_heard = attempt.timing.starting + max(rank.duration or 0 for rank in attempt.ranks)
    unheard = (now() - attempt.started_at).total_seconds() - last_heard
    return unheard > _outlives_contact(job)


def _outlives_contact(job: Job) -> float:
    """For how many seconds ranks can run on a host that hears from no launcher."""
    return job.lease + job.grace + _LEASE_MARGIN_SECONDS


def _unstopped(supervisor: Supervisor, ending: Ending, job: Job) -> list[Unstopped]:
    launch, lasts = supervisor.launch, _outlives_contact(job)
    return [
        Unstopped(
            host=host,
            address=launch.address_of(monitor.host),
            lease_ends=now() + timedelta(seconds=min(1e9, monitor.heard + lasts - time.monotonic())),
            marks_folder=bool(launch.boots and job.checkpoints),
        )
        for host, monitor in zip(launch.hosts, supervisor.monitors, strict=True)
        if monitor.name in ending.unconfirmed
    ]


def _since_start(attempt: Attempt, moment: float) -> float:
    return round((now() - attempt.started_at).total_seconds() - (time.monotonic() - moment), 3)
