"""Decides, from what the hosts have said, whether an attempt is over."""

import re
from collections.abc import Sequence
from typing import Literal, get_args

from prefect_horovod.model.evidence import Trigger
from prefect_horovod.model.job import Job
from prefect_horovod.supervise.host_monitor import HostMonitor
from prefect_horovod.supervise.progress import ProgressTracker

Verdict = Trigger | Literal["finished"]

# Hosts report a little apart, so these signs must last this long before they count.
_PAUSE_SPREAD = 0.4
_CLEAN_EXIT_SPREAD = 3
# An error in the script strikes all ranks, a moment apart. The first of them isn't to blame.
_START_UP_SPREAD = 1


class FailureDetector:
    def __init__(self, monitors: Sequence[HostMonitor], job: Job, tracker: ProgressTracker) -> None:
        self._hosts, self._job, self._tracker = monitors, job, tracker
        self._since: dict[str, float] = {}

    def is_finished(self, now: float) -> bool:
        """Whether every rank has exited with 0 by itself. For those that we can't see, mpirun can tell."""
        first = self._hosts[0]
        vouched = first.is_finished and first.report.has_finished(first.report.states.get("mpirun"))
        return all(
            monitor.is_finished
            or (vouched and self._is_unseen(monitor, now) and not self._has_ended_badly(monitor))
            for monitor in self._hosts
        )

    def from_processes(self, now: float) -> Verdict | None:
        """Hard evidence, which doesn't wait for a timeout."""
        ranks = [
            (monitor.report, monitor.report.rank(rank))
            for monitor in self._hosts
            for rank in monitor.host.ranks
        ]
        if any(state and state.inner_launcher for _, state in ranks):
            return "inner_launcher"
        unfinished = [monitor for monitor in self._hosts if not monitor.is_finished]
        if self.is_finished(now):
            return (
                None if any(self._may_yet_send_logs(monitor, now) for monitor in unfinished) else "finished"
            )
        if any("cancelled" in (monitor.report.ending, monitor.report.stopped_for) for monitor in self._hosts):
            return "cancelled"
        failed = [state for report, state in ranks if state and report.has_failed(state)]
        if not failed and any(monitor.report.ending for monitor in self._hosts):
            return "lease_ended"
        if any(monitor.report.restarted for monitor in unfinished) and self._has_heard_mpirun(now):
            return "host_lost"
        running = [state for _, state in ranks if not (state and state.is_over)]
        if failed:
            may_spread = running and not self._tracker.trained and all(state.exit_code for state in failed)
            waited = self._has_lasted("failed", True, _START_UP_SPREAD, now)
            return "rank_failed" if waited or not may_spread else None
        if stopping := [
            monitor.report.stopped_for for monitor in self._hosts if monitor.report.stopping is not None
        ]:
            # The last launcher had begun to stop it.
            return next((each for each in get_args(Trigger) if each in stopping), "no_progress")
        forgotten = all(monitor.report.forgotten for monitor in unfinished)
        if self._has_lasted("forgotten", forgotten, _CLEAN_EXIT_SPREAD, now):
            return "forgotten"
        # A scheduler that suspends a job stops every rank, and will let them go on.
        paused = sum(bool(state and state.paused) for state in running)
        if self._has_lasted("paused", 0 < paused < max(2, len(running)), _PAUSE_SPREAD, now):
            return "rank_paused"
        return "mpi_failed" if self._has_mpi_ended(now) else None

    def from_hosts(self, now: float) -> Verdict | None:
        stalled = self._tracker.silence(now) >= self._job.host_timeout / 2
        for monitor in (monitor for monitor in self._hosts if not monitor.is_finished):
            unheard = now - monitor.heard - monitor.heartbeat
            if monitor.cut_off and stalled and unheard >= self._job.host_timeout:
                return "host_lost"
            # After we have slept, the first request fails on a connection that died meanwhile.
            if monitor.failures > 1 and unheard >= self._job.lease + self._job.grace:
                return "out_of_reach"
        return None

    def from_silence(self, now: float) -> Trigger | None:
        """A rank that we can't see may be the one that makes progress. Its host's lease bounds the doubt."""
        unfinished = [monitor for monitor in self._hosts if not monitor.is_finished]
        if now < hang_moment(self._job, self._tracker) or all(
            self._is_unseen(monitor, now) for monitor in unfinished
        ):
            return None
        if any(self._may_hide_progress(monitor, now) for monitor in unfinished):
            return None
        return "no_start" if self._tracker.last is None else "no_progress"

    def _is_unseen(self, monitor: HostMonitor, now: float) -> bool:
        return monitor.report.forgotten or not monitor.is_in_touch(now)

    def _has_ended_badly(self, monitor: HostMonitor) -> bool:
        states = (monitor.report.rank(rank) for rank in monitor.host.ranks if rank not in monitor.finished)
        return any(state and state.is_over for state in states)

    def _may_yet_send_logs(self, monitor: HostMonitor, now: float) -> bool:
        return (
            not (monitor.report.forgotten or monitor.cut_off) and now - monitor.heard < self._job.host_timeout
        )

    def _has_heard_mpirun(self, now: float) -> bool:
        """On an attach, its host may be about to say that the job had finished before the restart."""
        first = self._hosts[0]
        return first.is_in_touch(now) or first.failures > 0

    def _may_hide_progress(self, monitor: HostMonitor, now: float) -> bool:
        if monitor.is_in_touch(now) or monitor.cut_off:
            return False
        return self._tracker.last is None or monitor.name in self._tracker.by_host

    def _has_mpi_ended(self, now: float) -> bool:
        """When all is well it ends after the ranks, but their hosts may not have told us yet."""
        for monitor in self._hosts:
            daemon = monitor.report.states.get("daemon")
            if daemon and monitor.report.has_failed(daemon) and not monitor.is_finished:
                return True
        mpirun = self._hosts[0].report.states.get("mpirun")
        if not mpirun or not mpirun.is_over:
            return False
        if mpirun.exit_code != 0 and not self._hosts[0].is_finished:
            return True
        in_touch = all(
            monitor.is_in_touch(now) or monitor.cut_off or monitor.is_finished for monitor in self._hosts
        )
        return self._has_lasted("mpirun", in_touch, _CLEAN_EXIT_SPREAD, now)

    def _has_lasted(self, sign: str, holds: bool, seconds: float, now: float) -> bool:
        if not holds:
            self._since.pop(sign, None)
        return holds and now - self._since.setdefault(sign, now) >= seconds


QUIET_START = 20 * 60
QUIET_SPELL = 10 * 60
_STRETCH = 3
_FAR_BEYOND, _LEAST_SLOW, _KNOWN_RHYTHM = 5, 10, 10
_LONG_UNMATCHED_SECONDS = 120
_LIKE_A_STEP = re.compile(r"(?:step|iter|loss)\w*\W{1,3}\d", re.IGNORECASE)


def hang_moment(job: Job, tracker: ProgressTracker) -> float:
    """When the present silence becomes a hang."""
    moment = _by_progress(job, tracker)
    # A pattern that has never matched may be mistyped, so it takes a limit of the user's to act on it.
    if tracker.unmatched and not (job.start_timeout if tracker.last is None else job.hang_timeout):
        return max(moment, tracker.unmatched.last + QUIET_SPELL)
    return moment


def is_pattern_in_doubt(job: Job, tracker: ProgressTracker) -> bool:
    """Whether enough output has flowed, with no match, to say so."""
    if not (unmatched := tracker.unmatched):
        return False
    if unmatched.count >= _KNOWN_RHYTHM and _LIKE_A_STEP.search(unmatched.line):
        return True
    return unmatched.last - unmatched.first >= min(
        _LONG_UNMATCHED_SECONDS, (job.start_timeout or QUIET_START) / 4
    )


def _by_progress(job: Job, tracker: ProgressTracker) -> float:
    if tracker.last is None:
        return tracker.began + (job.start_timeout or QUIET_START)
    if job.hang_timeout:
        return tracker.last + job.hang_timeout
    # The progress so far may be no more than an import's warning.
    started_up = tracker.began + max(QUIET_START, job.start_timeout or 0)
    return max(started_up, tracker.last + max(QUIET_SPELL, _STRETCH * tracker.longest_gap))


def is_slow(tracker: ProgressTracker, now: float) -> bool:
    """Whether the present silence is far beyond the job's own rhythm."""
    return tracker.moments >= _KNOWN_RHYTHM and tracker.silence(now) >= max(
        _LEAST_SLOW, _FAR_BEYOND * tracker.longest_gap
    )
