import pytest

from prefect_horovod.airflow.retries import is_worth_a_retry
from prefect_horovod.model.cause import Cause
from prefect_horovod.model.checkpoints import Checkpoints
from prefect_horovod.model.errors import PreflightFailed, TrainingFailed
from prefect_horovod.model.events import now
from prefect_horovod.model.job import Job
from prefect_horovod.model.result import Attempt, Result
from prefect_horovod.run import Policy

PLAIN = Job(["train"])
RESUMABLE = Job(["train"], checkpoints=Checkpoints.gluonnlp("saved"))


def cause(category):
    return Cause(category=category, summary="", fix="")


def failed_with(*categories):
    attempts = [
        Attempt(number=number, hosts=["n1"], cause=cause(category), started_at=now(), action="stop")
        for number, category in enumerate(categories, 1)
    ]
    return TrainingFailed(attempts[-1].cause, Result(key="key", status="failed", attempts=attempts))


@pytest.mark.parametrize(
    ("failure", "job", "policy", "expected"),
    [
        (failed_with("hang"), RESUMABLE, Policy(), True),
        (failed_with("host_lost"), RESUMABLE, Policy(), True),
        (failed_with("hang"), RESUMABLE, Policy(actions={"hang": "stop"}), False),
        (failed_with("hang"), PLAIN, Policy(), False),
        (failed_with("hang"), PLAIN, Policy(retries=1), True),
        (failed_with("disk"), RESUMABLE, Policy(), False),
        (failed_with("cancelled"), RESUMABLE, Policy(), False),
        (failed_with("gpu_memory"), RESUMABLE, Policy(), False),
        (failed_with("user_code"), RESUMABLE, Policy(), True),
        (failed_with("user_code", "user_code"), RESUMABLE, Policy(), False),
        (TrainingFailed(cause("timeout"), failed_with("hang").result), RESUMABLE, Policy(), False),
        (PreflightFailed(cause("ssh")), PLAIN, Policy(), True),
        (PreflightFailed(cause("toolchain")), RESUMABLE, Policy(), False),
    ],
)
def test_airflow_retries_only_what_may_pass_and_is_safe_to_run_again(failure, job, policy, expected):
    assert is_worth_a_retry(failure, job, policy) is expected
