"""The work of the `preflight` task."""

import os
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from prefect import task

from prefect_horovod.artifacts import publish_preflight
from prefect_horovod.artifacts.context import RunContext
from prefect_horovod.hosts import Allocation
from prefect_horovod.model.errors import PreflightFailed
from prefect_horovod.model.job import Job
from prefect_horovod.model.result import Result
from prefect_horovod.preflight import Checks, Passed, Report
from prefect_horovod.run import api
from prefect_horovod.tasks import keys, stores
from prefect_horovod.tasks.loop_thread import LoopThread

CACHE_LASTS = timedelta(days=7)

Compute = Callable[[], Awaitable[Passed]]


@dataclass
class Handover:
    """What a preflight leaves for the `train` of the same job."""

    asked: Allocation
    checks: Checks
    result: api.PreflightResult | None
    """None if the job was already there."""


handovers: dict[str, Handover] = {}
"""By the job's key. Flows don't pass the preflight's report on, and nothing here is needed to attach."""


def check_hosts(
    hosts: Allocation, job: Job, checks: Checks, fresh: bool, run_dir: str | os.PathLike[str] | None
) -> Report:
    task_run, log = keys.this_task_run(), RunContext.here().logger
    key = keys.next_key(task_run, hosts, job)
    found = api.find_own_state(keys.folder_for(key, run_dir), key, job)
    own_key, quarantine = found.result.key if found else key, stores.quarantine()
    family = keys.prefix(task_run) if keys.run_count() > 1 else None
    slow_checks = _slow_checks.with_options(refresh_cache=True) if fresh else _slow_checks

    async def cache(key: str, compute: Compute) -> Passed:
        return Passed.model_validate(await slow_checks(key, compute))

    async def check() -> api.PreflightResult | None:
        if (found and found.has_open_attempt) or (family and await _is_under_way(hosts, own_key, family)):
            return None
        return await api.check_hosts(hosts, job, checks, own_key, quarantine=quarantine, cache=cache)

    with LoopThread() as loop:
        checked = loop.call(check())
    handovers[key] = Handover(hosts, checks, checked)
    if checked is None:
        log.info("This run has a job on the hosts already, so they aren't checked again.")
        return Report(hosts=[host.name for host in hosts.hosts])
    report = checked.report
    for finding in report.findings:
        emit = {"error": log.error, "warning": log.warning, "unchecked": log.info}[finding.severity]
        emit("%s (%s): %s %s", finding.check, finding.severity, finding.summary, finding.fix)
    publish_preflight(job.name, report)
    if report.cause:
        if fresh and report.cache_key:
            stores.Records().expire_preflight(report.cache_key)
        result = Result(
            status="failed", cause=report.cause, key=own_key, name=job.name, findings=report.findings
        )
        raise PreflightFailed(report.cause, result)
    return report


async def _is_under_way(hosts: Allocation, key: str, family: str) -> bool:
    """This job, or a later one of a flow run that crashed. Checks would take it for a stranger's."""
    listed, _ = await api.jobs_on([*hosts.hosts, *hosts.spares], hosts.ssh, wait=0)
    jobs = (job for held in listed.values() for job in held)
    return any(job.key == key or (job.running and job.key.startswith(family)) for job in jobs)


@task(
    name="preflight-slow-checks",
    cache_key_fn=lambda _, arguments: stores.preflight_key(arguments["key"]),
    cache_expiration=CACHE_LASTS,
    persist_result=True,
    result_serializer="json",
    cache_result_in_memory=False,
)
async def _slow_checks(key: str, compute: Compute) -> dict[str, Any]:
    """The toolchain and the trial launch."""
    return (await compute()).model_dump(mode="json")
