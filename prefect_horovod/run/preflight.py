"""All that comes before a job's first launch: free hosts, its code on them, and preflight."""

import asyncio
import time

from prefect_horovod.model.errors import Failure
from prefect_horovod.preflight import Cache, Report, run_preflight
from prefect_horovod.preflight.findings import from_cause
from prefect_horovod.remote.session import Crew
from prefect_horovod.remote.upload import upload
from prefect_horovod.run.host_pool import Roster

# What is wrong with one machine, and needn't be with the next.
_OF_THE_HOST = ("ssh", "gpu", "toolchain", "network", "limits", "disk")


async def clear_hosts(crew: Crew, roster: Roster, cache: Cache | None = None) -> Report:
    """Run preflight, with spares in the places of hosts that fail it."""
    assert roster.checks
    await crew.fleet.connect(roster.hosts)
    busy = await _wait_until_free(crew, roster)
    # Without its code, the checks would find the job's script missing, and blame that.
    if busy and crew.job.upload:
        return _refusal(roster, "busy", busy)
    try:
        await upload(roster.links_up(), crew.job)
    except Failure as failure:
        return _refusal(roster, "upload", failure)
    job = crew.job.model_copy(update={"busy_timeout": 0})  # That wait is over.
    replaced: set[str] = set()
    while True:
        report = await run_preflight(
            crew.fleet, roster.allocation, job, roster.checks, cache=cache, key=crew.key
        )
        roster.reference = report
        errors = [finding for finding in report.findings if finding.severity == "error"]
        blamed = {name: error for error in reversed(errors) for name in error.hosts}
        curable = all(error.hosts and error.category in _OF_THE_HOST for error in errors)
        if not errors or not curable or len(blamed) > len(roster.allocation.spares) or replaced & set(blamed):
            return report
        await roster.in_quarantine()
        for name, error in blamed.items():
            if not await roster.replace(name, error, unfit=blamed):
                return report
        replaced.update(blamed)


def _refusal(roster: Roster, check: str, failure: Failure) -> Report:
    return Report(hosts=[host.name for host in roster.hosts], findings=[from_cause(check, failure.cause)])


async def _wait_until_free(crew: Crew, roster: Roster) -> Failure | None:
    """Checks would mistake another job for a fault, and an upload would change its code under it."""
    until = time.monotonic() + crew.job.busy_timeout
    while True:
        try:
            await crew.refuse_if_busy(roster.links_up())
            return None
        except Failure as failure:
            if time.monotonic() >= until:
                return failure
        await asyncio.sleep(1)
