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
    pace, moment = supervisor.pace, time.monotonic()
    feeds = {feed.name: feed for feed in supervisor.feeds}
    for rank in attempt.ranks:
        feed = feeds[rank.host]
        if state := feed.report.rank(rank.rank):
            rank.exit_code, rank.signal = state.exit_code, state.signal_name
            rank.duration = round((state.ended or feed.host_time(min(moment, feed.heard))) - state.started, 3)
        if rank.rank in feed.finished:
            rank.role = "finished"
    attempt.files = [
        log
        for feed in supervisor.feeds
        for name, log in feed.log_names().items()
        if not name.startswith("rank-")
    ]
    attempt.first_step, attempt.last_step, attempt.losses = pace.first_step, pace.step, pace.losses
    attempt.highest_step, attempt.stride = pace.highest_step, pace.stride or attempt.stride
    attempt.steps_per_second, attempt.longest_gap = pace.steps_per_second, round(pace.longest_gap, 3)
    attempt.trained |= pace.trained
    if pace.first is not None and pace.last is not None:
        timing = attempt.timing
        timing.starting = timing.starting or _since_start(attempt, pace.first)
        # Output that we collect long after the job has ended isn't training until now.
        lived = max((rank.duration or 0 for rank in attempt.ranks), default=0)
        timing.training = max(0.0, min(_since_start(attempt, pace.last) - timing.starting, lived))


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
    unfinished = [feed for feed in supervisor.feeds if not feed.is_finished]
    if any(feed.name not in ending.unconfirmed and not feed.report.forgotten for feed in unfinished):
        return False
    if any(feed.report.has_failed(state) for feed in unfinished for state in feed.report.states.values()):
        return False
    if not all(feed.cut_off or feed.report.restarted for feed in unfinished):
        return True
    was_watched = all(feed.report.states for feed in unfinished)
    mpi_has_left = any(
        feed.report.has_finished(feed.report.states.get("daemon")) for feed in supervisor.feeds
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
            address=launch.address_of(feed.host),
            lease_ends=now() + timedelta(seconds=min(1e9, feed.heard + lasts - time.monotonic())),
            marks_folder=bool(launch.boots and job.checkpoints),
        )
        for host, feed in zip(launch.hosts, supervisor.feeds, strict=True)
        if feed.name in ending.unconfirmed
    ]


def _since_start(attempt: Attempt, moment: float) -> float:
    return round((now() - attempt.started_at).total_seconds() - (time.monotonic() - moment), 3)
