"""Decides, from what the hosts have said, whether an attempt is over."""

import re
from collections.abc import Sequence
from typing import Literal, get_args

from prefect_horovod.model.evidence import Trigger
from prefect_horovod.model.job import Job
from prefect_horovod.supervise.host_monitor import Feed
from prefect_horovod.supervise.progress import Pace

Verdict = Trigger | Literal["finished"]

# Hosts report a little apart, so these signs must last this long before they count.
_PAUSE_SPREAD = 0.4
_CLEAN_EXIT_SPREAD = 3
# An error in the script strikes all ranks, a moment apart. The first of them isn't to blame.
_START_UP_SPREAD = 1


class Judge:
    def __init__(self, feeds: Sequence[Feed], job: Job, pace: Pace) -> None:
        self._feeds, self._job, self._pace = feeds, job, pace
        self._since: dict[str, float] = {}

    def is_finished(self, now: float) -> bool:
        """Whether every rank has exited with 0 by itself. For those that we can't see, mpirun can tell."""
        first = self._feeds[0]
        vouched = first.is_finished and first.report.has_finished(first.report.states.get("mpirun"))
        return all(
            feed.is_finished or (vouched and self._is_unseen(feed, now) and not self._has_ended_badly(feed))
            for feed in self._feeds
        )

    def from_processes(self, now: float) -> Verdict | None:
        """Hard evidence, which doesn't wait for a timeout."""
        ranks = [(feed.report, feed.report.rank(rank)) for feed in self._feeds for rank in feed.host.ranks]
        if any(state and state.inner_launcher for _, state in ranks):
            return "inner_launcher"
        unfinished = [feed for feed in self._feeds if not feed.is_finished]
        if self.is_finished(now):
            return None if any(self._may_yet_send_logs(feed, now) for feed in unfinished) else "finished"
        if any("cancelled" in (feed.report.ending, feed.report.stopped_for) for feed in self._feeds):
            return "cancelled"
        failed = [state for report, state in ranks if state and report.has_failed(state)]
        if not failed and any(feed.report.ending for feed in self._feeds):
            return "lease_ended"
        if any(feed.report.restarted for feed in unfinished) and self._has_heard_mpirun(now):
            return "host_lost"
        running = [state for _, state in ranks if not (state and state.is_over)]
        if failed:
            may_spread = running and not self._pace.trained and all(state.exit_code for state in failed)
            waited = self._has_lasted("failed", True, _START_UP_SPREAD, now)
            return "rank_failed" if waited or not may_spread else None
        if stopping := [feed.report.stopped_for for feed in self._feeds if feed.report.stopping is not None]:
            # The last launcher had begun to stop it.
            return next((each for each in get_args(Trigger) if each in stopping), "no_progress")
        forgotten = all(feed.report.forgotten for feed in unfinished)
        if self._has_lasted("forgotten", forgotten, _CLEAN_EXIT_SPREAD, now):
            return "forgotten"
        # A scheduler that suspends a job stops every rank, and will let them go on.
        paused = sum(bool(state and state.paused) for state in running)
        if self._has_lasted("paused", 0 < paused < max(2, len(running)), _PAUSE_SPREAD, now):
            return "rank_paused"
        return "mpi_failed" if self._has_mpi_ended(now) else None

    def from_hosts(self, now: float) -> Verdict | None:
        stalled = self._pace.silence(now) >= self._job.host_timeout / 2
        for feed in (feed for feed in self._feeds if not feed.is_finished):
            unheard = now - feed.heard - feed.heartbeat
            if feed.cut_off and stalled and unheard >= self._job.host_timeout:
                return "host_lost"
            # After we have slept, the first request fails on a connection that died meanwhile.
            if feed.failures > 1 and unheard >= self._job.lease + self._job.grace:
                return "out_of_reach"
        return None

    def from_silence(self, now: float) -> Trigger | None:
        """A rank that we can't see may be the one that makes progress. Its host's lease bounds the doubt."""
        unfinished = [feed for feed in self._feeds if not feed.is_finished]
        if now < hang_moment(self._job, self._pace) or all(self._is_unseen(feed, now) for feed in unfinished):
            return None
        if any(self._may_hide_progress(feed, now) for feed in unfinished):
            return None
        return "no_start" if self._pace.last is None else "no_progress"

    def _is_unseen(self, feed: Feed, now: float) -> bool:
        return feed.report.forgotten or not feed.is_in_touch(now)

    def _has_ended_badly(self, feed: Feed) -> bool:
        states = (feed.report.rank(rank) for rank in feed.host.ranks if rank not in feed.finished)
        return any(state and state.is_over for state in states)

    def _may_yet_send_logs(self, feed: Feed, now: float) -> bool:
        return not (feed.report.forgotten or feed.cut_off) and now - feed.heard < self._job.host_timeout

    def _has_heard_mpirun(self, now: float) -> bool:
        """On an attach, its host may be about to say that the job had finished before the restart."""
        first = self._feeds[0]
        return first.is_in_touch(now) or first.failures > 0

    def _may_hide_progress(self, feed: Feed, now: float) -> bool:
        if feed.is_in_touch(now) or feed.cut_off:
            return False
        return self._pace.last is None or feed.name in self._pace.by_host

    def _has_mpi_ended(self, now: float) -> bool:
        """When all is well it ends after the ranks, but their hosts may not have told us yet."""
        for feed in self._feeds:
            daemon = feed.report.states.get("daemon")
            if daemon and feed.report.has_failed(daemon) and not feed.is_finished:
                return True
        mpirun = self._feeds[0].report.states.get("mpirun")
        if not mpirun or not mpirun.is_over:
            return False
        if mpirun.exit_code != 0 and not self._feeds[0].is_finished:
            return True
        in_touch = all(feed.is_in_touch(now) or feed.cut_off or feed.is_finished for feed in self._feeds)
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


def hang_moment(job: Job, pace: Pace) -> float:
    """When the present silence becomes a hang."""
    moment = _by_progress(job, pace)
    # A pattern that has never matched may be mistyped, so it takes a limit of the user's to act on it.
    if pace.unmatched and not (job.start_timeout if pace.last is None else job.hang_timeout):
        return max(moment, pace.unmatched.last + QUIET_SPELL)
    return moment


def is_pattern_in_doubt(job: Job, pace: Pace) -> bool:
    """Whether enough output has flowed, with no match, to say so."""
    if not (unmatched := pace.unmatched):
        return False
    if unmatched.count >= _KNOWN_RHYTHM and _LIKE_A_STEP.search(unmatched.line):
        return True
    return unmatched.last - unmatched.first >= min(
        _LONG_UNMATCHED_SECONDS, (job.start_timeout or QUIET_START) / 4
    )


def _by_progress(job: Job, pace: Pace) -> float:
    if pace.last is None:
        return pace.began + (job.start_timeout or QUIET_START)
    if job.hang_timeout:
        return pace.last + job.hang_timeout
    # The progress so far may be no more than an import's warning.
    started_up = pace.began + max(QUIET_START, job.start_timeout or 0)
    return max(started_up, pace.last + max(QUIET_SPELL, _STRETCH * pace.longest_gap))


def is_slow(pace: Pace, now: float) -> bool:
    """Whether the present silence is far beyond the job's own rhythm."""
    return pace.moments >= _KNOWN_RHYTHM and pace.silence(now) >= max(
        _LEAST_SLOW, _FAR_BEYOND * pace.longest_gap
    )
