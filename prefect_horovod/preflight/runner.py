"""The three occasions for checking: before a job, after a failed attempt, and before a spare is used."""

import time

from prefect_horovod.hosts import Allocation, EC2Instances
from prefect_horovod.launch.network import Network
from prefect_horovod.model.cause import Finding
from prefect_horovod.model.errors import PreflightFailed
from prefect_horovod.model.host import Host
from prefect_horovod.model.job import Job
from prefect_horovod.preflight import gpus, versions
from prefect_horovod.preflight.inspection import BRIEF, Inspection
from prefect_horovod.preflight.report import Cache, OnProgress, Outcome, Passed, Report
from prefect_horovod.preflight.settings import BUILT_IN, ESSENTIAL, QUICK, SLOW, Checks
from prefect_horovod.preflight.stages import cache_key, quick_checks, slow_checks
from prefect_horovod.remote.pool import ConnectionPool

_SEVERITIES = ("error", "warning", "unchecked")
# With two, a trial that fails can be pinned on the spare or cleared of it.
_COMPANIONS = 2
_WITHOUT_ENVIRONMENT = ("login", "network", "mounts", "clocks", "security_groups")


async def run_preflight(
    pool: ConnectionPool,
    allocation: Allocation,
    job: Job,
    checks: Checks = Checks(),  # noqa: B008 (it is frozen)
    *,
    cache: Cache | None = None,
    on_progress: OnProgress | None = None,
    key: str | None = None,
) -> Report:
    """All checks on `allocation.hosts`. A host's fault is a finding, never an exception.

    `key` is the job's own, which doesn't make its hosts busy.
    """
    began = time.monotonic()
    inspection = Inspection(pool, allocation, job, checks, key, on_progress=on_progress)
    await inspection.gather(allocation.hosts)
    network = await quick_checks(inspection)
    fresh: Passed | None = None

    async def compute() -> Passed:
        nonlocal fresh
        fresh = await slow_checks(inspection, network)
        if cause := Report(findings=fresh.findings).cause:
            raise PreflightFailed(cause)
        return fresh

    is_whole = len(inspection.facts) == len(allocation.hosts) and all(
        f.programs for f in inspection.facts.values()
    )
    entry = cache_key(inspection, network) if is_whole and not checks.errors(inspection.findings) else None
    try:
        slow = await (cache(entry, compute) if cache is not None and entry else compute())
    except PreflightFailed:
        if fresh is None:
            raise
        slow = fresh
    ran = [*BUILT_IN, *(check.name for check in checks.extra)]
    report = _report(inspection, ran, network, slow, began, cached=fresh is None)
    report.cache_key = entry
    return report


async def recheck(
    pool: ConnectionPool, allocation: Allocation, job: Job, checks: Checks, *, key: str | None
) -> Report:
    """Only what can change by the minute, with short deadlines."""
    began = time.monotonic()
    inspection = Inspection(pool, allocation, job, checks, key, BRIEF)
    await inspection.gather(allocation.hosts)
    return _report(inspection, [*ESSENTIAL, *QUICK], await quick_checks(inspection), Passed(), began)


async def check_spare(
    pool: ConnectionPool,
    allocation: Allocation,
    spare: Host,
    job: Job,
    checks: Checks,
    reference: Report | None,
    *,
    key: str | None,
) -> list[Finding]:
    """What is wrong with `spare` as one more of `allocation.hosts`. Only those that are connected count."""
    connections = [
        connection
        for connection in map(pool.connection, allocation.hosts)
        if connection.is_up and connection.name != spare.name
    ]
    companions = {connection.name for connection in connections[:_COMPANIONS]}
    hosts = [*(host for host in allocation.hosts if host.name in companions), spare]
    inspection = Inspection(
        pool, allocation.model_copy(update={"hosts": hosts, "spares": []}), job, checks, key
    )
    await inspection.gather(hosts)

    def of_the_spare(findings: list[Finding]) -> list[Finding]:
        return [f.model_copy(update={"hosts": [spare.name]}) for f in findings if spare.name in f.hosts]

    if spare.name in inspection.connections:
        prefer = reference.network if reference else None
        network = await quick_checks(inspection, connections[_COMPANIONS:], spare.name, prefer)
        inspection.findings[:] = of_the_spare(inspection.findings)
        if spare.name in inspection.facts:
            # The spare must match what the job started with, whichever of those hosts are left.
            usual = versions.usual(reference.versions) if reference else {}
            known = dict.fromkeys((host.name for host in hosts[:-1]), usual) if usual else {}
            slow = await slow_checks(inspection, network, known)
            # A failed trial that blames nobody is still no reason to trust the spare.
            inspection.findings += [
                f.model_copy(update={"hosts": f.hosts or [spare.name]}) for f in slow.findings
            ]
    return _ordered(checks.applied_to(of_the_spare(inspection.findings)))


def _report(
    inspection: Inspection,
    ran: list[str],
    network: Network | None,
    slow: Passed,
    began: float,
    cached: bool = False,
) -> Report:
    checks, notes = inspection.checks, {**inspection.notes, **slow.notes}
    findings = _ordered(checks.applied_to(inspection.findings) + slow.findings)
    names = [host.name for host in inspection.allocation.hosts]

    def outcome(check: str) -> Outcome:
        if not checks.wants(check):
            return Outcome(check=check, status="skipped")
        reached = inspection.connections if check in _WITHOUT_ENVIRONMENT else inspection.facts
        if check == "interfaces" and not network and len(names) > 1:
            reached = {}
        worst = next((f.severity for f in findings if f.check == check), None)
        partial = not worst and len(reached) < len(names)
        return Outcome(
            check=check,
            status=worst or ("unchecked" if partial else "passed"),
            cached=cached and check in SLOW,
            note=f"ran on {len(reached)} of {len(names)} hosts" if partial else notes.get(check, ""),
        )

    applies = {
        "checkpoints": inspection.job.checkpoints is not None,
        "security_groups": isinstance(inspection.allocation.source, EC2Instances),
    }
    devices = {name: gpus.versions(facts) for name, facts in inspection.facts.items()}
    return Report(
        hosts=names,
        findings=findings,
        outcomes=[outcome(check) for check in ran if applies.get(check, True)],
        versions={**slow.versions, **versions.fold(devices)},
        network=network,
        seconds=time.monotonic() - began,
    )


def _ordered(findings: list[Finding]) -> list[Finding]:
    """By severity, then causes before what may follow from them."""
    order = {check: position for position, check in enumerate(BUILT_IN)}
    return sorted(findings, key=lambda f: (_SEVERITIES.index(f.severity), order.get(f.check, len(order))))
