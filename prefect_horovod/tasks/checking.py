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
from prefect_horovod.model.events import Event
from prefect_horovod.model.job import Job
from prefect_horovod.model.result import Result
from prefect_horovod.preflight import Checks, Passed, Report
from prefect_horovod.remote.pool import ConnectionPool, ask_all
from prefect_horovod.remote.session import JobSession
from prefect_horovod.run.host_pool import HostPool
from prefect_horovod.run.preflight import prepare_hosts
from prefect_horovod.run.recorder import find_own_result
from prefect_horovod.tasks import keys, stores
from prefect_horovod.tasks.loop_thread import LoopThread

CACHE_LASTS = timedelta(days=7)

Compute = Callable[[], Awaitable[Passed]]


@dataclass
class Clearance:
    """What a preflight leaves for the `train` of the same job."""

    asked: Allocation
    cleared: Allocation
    checks: Checks
    report: Report | None
    """None if the job was already there."""
    events: list[Event]


clearances: dict[str, Clearance] = {}


def check_hosts(
    hosts: Allocation, job: Job, checks: Checks, fresh: bool, run_dir: str | os.PathLike[str] | None
) -> Report:
    task_run, log = keys.this_task_run(), RunContext.here().logger
    key = keys.next_key(task_run, hosts, job)
    found = find_own_result(keys.folder_for(key, run_dir), key, job)
    session = JobSession(ConnectionPool(hosts.ssh), job, found.key if found else key, job.name)
    events: list[Event] = []
    host_pool = HostPool(session, hosts, checks, stores.quarantine(), events.append)
    attempt_is_open = bool(found and found.attempts and not found.attempts[-1].ended_at)
    family = keys.prefix(task_run) if keys.run_count() > 1 else None

    slow_checks = _slow_checks.with_options(refresh_cache=True) if fresh else _slow_checks

    async def cache(key: str, compute: Compute) -> Passed:
        return Passed.model_validate(await slow_checks(key, compute))

    async def check() -> Report | None:
        async with session.pool:
            if attempt_is_open or (family and await _is_under_way(session, hosts, family)):
                return None
            return await prepare_hosts(session, host_pool, cache)

    with LoopThread() as bridge:
        report = bridge.call(check())
    clearances[key] = Clearance(hosts, host_pool.allocation, checks, report, events)
    if report is None:
        log.info("This run has a job on the hosts already, so they aren't checked again.")
        return Report(hosts=[host.name for host in hosts.hosts])
    for finding in report.findings:
        tell = {"error": log.error, "warning": log.warning, "unchecked": log.info}[finding.severity]
        tell("%s (%s): %s %s", finding.check, finding.severity, finding.summary, finding.fix)
    publish_preflight(job.name, report)
    if report.cause:
        if fresh and report.cache_key:
            stores.Records().expire_preflight(report.cache_key)
        result = Result(
            status="failed", cause=report.cause, key=session.key, name=job.name, findings=report.findings
        )
        raise PreflightFailed(report.cause, result)
    return report


async def _is_under_way(session: JobSession, hosts: Allocation, family: str) -> bool:
    """This job, or a later one of a flow run that crashed. Checks would take it for a stranger's."""
    connections = (await session.pool.connect([*hosts.hosts, *hosts.spares], wait=0)).values.values()
    listed = await ask_all(connections, lambda connection: connection.call("custody.jobs"))
    return any(
        job["key"] == session.key or (job["running"] and job["key"].startswith(family))
        for jobs in listed.values.values()
        for job in jobs
    )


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
