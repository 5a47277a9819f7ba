"""The Prefect tasks. They are synchronous, and work in any flow, called or submitted."""

import logging
import os
from datetime import timedelta
from typing import Any

from prefect import Task, task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas import State, TaskRun
from prefect.context import TaskRunContext

from prefect_horovod.artifacts.storage import LogStorage
from prefect_horovod.blocks import Cluster
from prefect_horovod.hosts import Allocation
from prefect_horovod.model.errors import HorovodError, TrainingFailed
from prefect_horovod.model.job import Job
from prefect_horovod.model.result import Result
from prefect_horovod.prefect_compat import state_result
from prefect_horovod.preflight import Checks, Report
from prefect_horovod.run import Policy
from prefect_horovod.tasks import keys
from prefect_horovod.tasks.checking import check_hosts
from prefect_horovod.tasks.loop_thread import LoopThread
from prefect_horovod.tasks.training import Training

__all__ = ["launch", "preflight", "provision_hosts", "should_retry", "train"]

RunDir = str | os.PathLike[str] | None


# Never persisted: the result holds the cluster's SSH secrets.
@task(cache_policy=NO_CACHE, persist_result=False)
def provision_hosts(cluster: Cluster) -> Allocation:
    """The hosts and spares that the cluster's source lists now."""
    with LoopThread() as bridge:
        return bridge.call(cluster.provision())


@task(cache_policy=NO_CACHE, persist_result=False)
def preflight(
    hosts: Allocation, job: Job, checks: Checks | None = None, *, fresh: bool = False, run_dir: RunDir = None
) -> Report:
    """Check that the job can run on the hosts, or raise PreflightFailed. The slow checks are cached.

    `fresh` runs them all the same. `train` goes on with the spares and the network that this chose.
    Give both the same `run_dir`, if any.
    """
    return check_hosts(hosts, job, checks or Checks(), fresh, run_dir)


def _once_in_a_flow_run(context: TaskRunContext, arguments: dict[str, Any]) -> str:
    return f"horovod-finished-{keys.assign(context.task_run, arguments['hosts'], arguments['job'])}"


_SKIPPED_ONCE_FINISHED: dict[str, Any] = {
    "cache_key_fn": _once_in_a_flow_run,
    "cache_expiration": timedelta(days=365),
    "persist_result": True,
    "result_serializer": "json",
    "task_run_name": "{job.name}",
}


@task(**_SKIPPED_ONCE_FINISHED)
def train(
    hosts: Allocation,
    job: Job,
    *,
    retries: int | None = None,
    policy: Policy | None = None,
    checks: Checks | None = None,
    run_dir: RunDir = None,
    log_storage: LogStorage | None = None,
) -> Result:
    """Run the job until it succeeds, one task run an attempt, or raise TrainingFailed.

    `retries` is short for the policy's. `checks` are those between attempts: unset, the preflight's.
    `log_storage` is a storage block, or its slug, for the whole logs.
    """
    policy = policy or Policy()
    if retries is not None:
        policy = Policy(**{**policy.model_dump(), "retries": retries})
    with Training(hosts, job, policy, checks, run_dir, log_storage) as training:
        return training.all_attempts()


@task(**_SKIPPED_ONCE_FINISHED)
def launch(
    hosts: Allocation,
    job: Job,
    *,
    policy: Policy | None = None,
    checks: Checks | None = None,
    run_dir: RunDir = None,
    log_storage: LogStorage | None = None,
) -> Result:
    """One attempt, for use with Prefect's own `retries=` and with `retry_condition_fn=should_retry`."""
    policy = policy or Policy()
    if policy.retries is None:
        policy = policy.model_copy(update={"retries": policy.max_attempts})  # Prefect does the counting.
    with Training(hosts, job, policy, checks, run_dir, log_storage) as training:
        return training.one_attempt()


def should_retry(task: Task[..., Any], task_run: TaskRun, state: State[Any]) -> bool:
    """A retry condition for `launch`: true unless another attempt would end in the same way."""
    error = state_result(state)
    return isinstance(error, TrainingFailed) and error.retryable


def _without_our_traceback(record: logging.LogRecord) -> bool:
    """Our errors say all in their message. A traceback through this package would bury it."""
    if record.exc_info and isinstance(record.exc_info[1], HorovodError):
        record.exc_info = None
    return True


for _logger in ("prefect.task_runs", "prefect.flow_runs", "prefect.engine"):
    logging.getLogger(_logger).addFilter(_without_our_traceback)
