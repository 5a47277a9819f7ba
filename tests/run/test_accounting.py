from datetime import timedelta

import pytest
from support.results import START

from prefect_horovod import Cause, Result
from prefect_horovod.model.result import Attempt, Rank, Timing
from prefect_horovod.run.attempt_record import account

CRASH = Cause(category="crash", summary="", fix="")


def attempt(began, ended, timing, **fields):
    start, end = (START + timedelta(seconds=seconds) for seconds in (began, ended))
    ranks = [Rank(rank=0, host="n1", log="")]
    return Attempt(number=1, hosts=[], ranks=ranks, started_at=start, ended_at=end, timing=timing, **fields)


def accounted(*attempts):
    result = Result(key="k", attempts=list(attempts))
    account(result, START)
    return result


def test_steps_past_the_checkpoint_are_lost_and_all_time_is_placed():
    result = accounted(
        attempt(0, 122, Timing(starting=10, training=100, undetected=10), last_step=100, cause=CRASH),
        attempt(130, 200, Timing(starting=10, training=60), resumed_from=80, last_step=140),
    )
    assert [each.steps_lost for each in result.attempts] == [20, 0]
    assert [each.timing.recovering for each in result.attempts] == [10, 0]
    assert result.effective_time == pytest.approx((80 + 60) / 200)


def test_going_back_a_further_checkpoint_loses_those_steps_too():
    result = accounted(
        attempt(0, 100, Timing(training=100), last_step=100, saved_step=80, cause=CRASH),
        attempt(100, 110, Timing(starting=10), resumed_from=80, cause=CRASH),
        attempt(110, 200, Timing(training=90), resumed_from=40, last_step=130),
    )
    assert result.attempts[0].steps_lost == 60
    assert result.effective_time == pytest.approx((40 + 90) / 200)


def test_a_run_that_failed_with_nothing_saved_kept_nothing():
    assert accounted(attempt(0, 100, Timing(training=100), last_step=100, cause=CRASH)).effective_time == 0
