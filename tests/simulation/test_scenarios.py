"""Schedules that once broke an invariant, written out so that they outlast any change to the seeds."""

import pytest

from simulation.runner import play
from simulation.schedule import Fault, Schedule


def endings(*faults, **settings):
    """The status of each verdict, with the cause of each of its attempts."""
    run = play(Schedule(faults=faults, **settings))
    assert not run.violation, run.trace()
    return [
        (result.status, *(attempt.cause.category for attempt in result.attempts if attempt.cause))
        for result in run.results
    ]


@pytest.mark.parametrize("awaits", range(12))
def test_a_launcher_that_was_stopped_blames_no_host_for_the_time(awaits):
    stopped = Fault("launcher_sleeps", "SurveyHost", count=2, seconds=31, choice=2 * awaits)
    assert endings(stopped) == [("succeeded",)]
