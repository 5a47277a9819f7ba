"""Whether Airflow may try a failed task again."""

import sys

from prefect_horovod.model.errors import Failure, TrainingFailed
from prefect_horovod.model.job import Job
from prefect_horovod.run import Policy
from prefect_horovod.run.policy import decide

# Of failures before a launch, these may pass by themselves, or another host may be listed by then.
_MAY_PASS = ("ssh", "gpu", "host_lost")


def may_run_again(job: Job, policy: Policy) -> bool:
    """Whether a second launch is safe.

    A DAG's `default_args` often set retries, and a script that can't resume overwrites its checkpoints.
    """
    return job.checkpoints is not None or bool(policy.retries)


def is_worth_a_retry(failure: Failure, job: Job, policy: Policy) -> bool:
    """True if only the policy's budget ended the run, and not its cause."""
    attempts = failure.result.attempts if failure.result else []
    if not isinstance(failure, TrainingFailed) or not attempts or failure.cause != attempts[-1].cause:
        return failure.cause.category in _MAY_PASS and (not attempts or may_run_again(job, policy))
    unlimited = policy.model_copy(update={"retries": sys.maxsize, "max_attempts": sys.maxsize})
    undecided = [attempt.model_copy(update={"action": None}) for attempt in attempts]
    step = decide(undecided, unlimited, resumable=True, spares=False)
    return step.action != "stop" and may_run_again(job, policy)
