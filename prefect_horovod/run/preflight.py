"""All that comes before a job's first launch: free hosts, its code on them, and preflight."""

import asyncio
import time

from prefect_horovod.model.errors import Failure
from prefect_horovod.preflight import Cache, Report, run_preflight
from prefect_horovod.preflight.findings import from_cause
from prefect_horovod.remote.session import JobSession
from prefect_horovod.remote.upload import upload
from prefect_horovod.run.host_pool import HostPool

# What is wrong with one machine, and needn't be with the next.
_OF_THE_HOST = ("ssh", "gpu", "toolchain", "network", "limits", "disk")


async def prepare_hosts(session: JobSession, host_pool: HostPool, cache: Cache | None = None) -> Report:
    """Run preflight, with spares in the places of hosts that fail it."""
    assert host_pool.checks
    await session.pool.connect(host_pool.hosts)
    busy = await _wait_until_free(session, host_pool)
    # Without its code, the checks would find the job's script missing, and blame that.
    if busy and session.job.upload:
        return _refusal(host_pool, "busy", busy)
    try:
        await upload(host_pool.connections_up(), session.job)
    except Failure as failure:
        return _refusal(host_pool, "upload", failure)
    job = session.job.model_copy(update={"busy_timeout": 0})  # That wait is over.
    replaced: set[str] = set()
    while True:
        report = await run_preflight(
            session.pool, host_pool.allocation, job, host_pool.checks, cache=cache, key=session.key
        )
        host_pool.reference = report
        errors = [finding for finding in report.findings if finding.severity == "error"]
        blamed = {name: error for error in reversed(errors) for name in error.hosts}
        curable = all(error.hosts and error.category in _OF_THE_HOST for error in errors)
        if (
            not errors
            or not curable
            or len(blamed) > len(host_pool.allocation.spares)
            or replaced & set(blamed)
        ):
            return report
        await host_pool.in_quarantine()
        for name, error in blamed.items():
            if not await host_pool.replace(name, error, unfit=blamed):
                return report
        replaced.update(blamed)


def _refusal(host_pool: HostPool, check: str, failure: Failure) -> Report:
    return Report(hosts=[host.name for host in host_pool.hosts], findings=[from_cause(check, failure.cause)])


async def _wait_until_free(session: JobSession, host_pool: HostPool) -> Failure | None:
    """Checks would mistake another job for a fault, and an upload would change its code under it."""
    until = time.monotonic() + session.job.busy_timeout
    while True:
        try:
            await session.refuse_if_busy(host_pool.connections_up())
            return None
        except Failure as failure:
            if time.monotonic() >= until:
                return failure
        await asyncio.sleep(1)
