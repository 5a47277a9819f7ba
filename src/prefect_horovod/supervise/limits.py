"""How long a job may be silent."""

import re

from prefect_horovod.records.job import Job
from prefect_horovod.supervise.progress import Pace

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
