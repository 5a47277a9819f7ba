"""Runs preflight on a sandbox, and boils its findings down to what tests compare."""

from prefect_horovod.hosts import Allocation
from prefect_horovod.model.host import Host
from prefect_horovod.model.job import Job
from prefect_horovod.preflight import Checks, run_preflight
from prefect_horovod.preflight.runner import Target
from prefect_horovod.remote.pool import ConnectionPool

PYTHON = "/usr/bin/python3"


def allocation(box, names=None, slots=None, spares=()):
    hosts = [Host(name=name, slots=slots) for name in names or box.names]
    return Allocation(hosts=hosts, spares=[Host(name=name) for name in spares], ssh=box.ssh)


async def preflight(box, job=None, *, names=None, slots=None, spares=(), cache=None, **checks):
    """Without the trial allreduce, unless `skip` is given."""
    checks = Checks(**{"skip": ["collective"], **checks})
    async with ConnectionPool(box.ssh) as pool:
        hosts = allocation(box, names, slots, spares)
        return await run_preflight(Target(pool, hosts, job or Job([PYTHON]), checks), cache)


def found(findings, *checks):
    """(severity, category, hosts) of those checks' findings, or of all."""
    listed = getattr(findings, "findings", findings)
    return [(f.severity, f.category, f.hosts) for f in listed if not checks or f.check in checks]


def only(report, check):
    (finding,) = (finding for finding in report.findings if finding.check == check)
    return finding


def statuses(report):
    return {outcome.check: outcome.status for outcome in report.outcomes}


def install(host, folder, name, version):
    """A package as pip leaves it."""
    host.write(f"{folder}/{name}/__init__.py", "")
    host.write(f"{folder}/{name}-{version}.dist-info/METADATA", "")
