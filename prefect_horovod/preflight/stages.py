"""The two stages of a preflight: what can change by the minute, and what can be cached."""

import asyncio
import hashlib
import json
from collections.abc import Sequence

from prefect_horovod.hosts import security_group_findings
from prefect_horovod.launch.network import Network
from prefect_horovod.model.cause import Category, Finding
from prefect_horovod.preflight import gpus, placement, resources, toolchain, versions
from prefect_horovod.preflight.builds import build_findings
from prefect_horovod.preflight.checkpoints import check_checkpoints
from prefect_horovod.preflight.extra import run_check
from prefect_horovod.preflight.fabric import fabric_findings
from prefect_horovod.preflight.findings import finding, on_each, unchecked
from prefect_horovod.preflight.inspection import BRIEF, Inspection
from prefect_horovod.preflight.interfaces import interface_findings
from prefect_horovod.preflight.network import check_network
from prefect_horovod.preflight.programs import program_findings
from prefect_horovod.preflight.report import Passed
from prefect_horovod.remote.connection import AgentConnection

_CATEGORIES: dict[str, Category] = {
    **dict.fromkeys(("names", "busy", "leftovers"), "placement"),
    **dict.fromkeys(("limits", "shm", "logind"), "limits"),
    "programs": "toolchain",
    "disk": "disk",
    "gpu": "gpu",
    "fabric": "network",
}
_KEY_FORMAT = 1


async def quick_checks(
    inspection: Inspection,
    peers: Sequence[AgentConnection] = (),
    spare: str | None = None,
    prefer: Network | None = None,
) -> Network | None:
    """Adds to the survey's findings. `peers` weren't surveyed, but the `spare` must fit in with them."""
    job, facts, brief = inspection.job, inspection.facts, inspection.timeouts is BRIEF
    connections = [*peers, *inspection.connections.values()]
    machines = {connection.name: connection.machine for connection in connections}
    findings = inspection.findings
    too_few = placement.assign_ranks(inspection.allocation.hosts, facts, None if spare else job.processes)
    findings += [] if brief else too_few  # A lost host may be missing from the allocation for now.
    findings += placement.name_findings(machines, facts)
    findings += placement.busy_findings(facts, job)
    findings += placement.slot_findings(facts)
    findings += program_findings(facts, job)
    findings += on_each("limits", facts, resources.limit_faults)
    findings += on_each("shm", facts, resources.shm_faults)
    findings += on_each("disk", facts, resources.disk_faults)
    findings += on_each("mounts", inspection.mounts, resources.mount_faults)
    findings += resources.clock_findings(inspection.clocks)
    findings += on_each("leftovers", facts, placement.leftover_faults)
    findings += on_each("logind", facts, resources.logind_faults)
    # Just after an attempt, its ranks' GPU memory may not be back yet.
    findings += gpus.gpu_findings(
        facts, must_be_free=not (job.share_hosts or brief), may_blame_silence=not brief
    )
    inspection.notes["gpu"] = f"{sum(own.gpus for own in facts.values()) or 'no'} GPUs in sight"
    findings += fabric_findings(facts)
    for check, category in _CATEGORIES.items():
        findings += unchecked(
            check, category, {n: f.unknown[check] for n, f in facts.items() if check in f.unknown}
        )

    network, more = await asyncio.gather(
        _network(inspection, connections, spare, prefer), _further_checks(inspection, spare)
    )
    findings += more
    if network:
        findings += interface_findings(network, machines, facts, job.mpirun_options)
    return network


async def _network(
    inspection: Inspection, connections: list[AgentConnection], spare: str | None, prefer: Network | None
) -> Network | None:
    return (
        await check_network(inspection, connections, only=spare, prefer=prefer)
        if inspection.checks.wants("network")
        else None
    )


async def _further_checks(inspection: Inspection, spare: str | None) -> list[Finding]:
    """Those that a restart has no time for."""
    if inspection.timeouts is BRIEF:
        return []
    wants = inspection.checks.wants
    connections = [connection for connection in inspection.ready if spare in (None, connection.name)]
    work = [
        run_check(check, connections, inspection.environment)
        for check in inspection.checks.extra
        if wants(check.name)
    ]
    if wants("checkpoints"):
        work.append(check_checkpoints(inspection))
    if wants("security_groups") and not spare:
        work.append(security_group_findings(inspection.allocation))
    return [found for findings in await asyncio.gather(*work) for found in findings]


async def slow_checks(
    inspection: Inspection, network: Network | None, reference: versions.ByHost | None = None
) -> Passed:
    """Hosts in `reference` aren't asked for their toolchains. The result may hold errors."""
    checks, reference = inspection.checks, reference or {}
    asked = [connection for connection in inspection.ready if connection.name not in reference]
    if not asked or not any(map(checks.wants, ("toolchain", "mca", "collective"))):
        return Passed()
    toolchains, findings = await toolchain.describe(inspection, asked)
    sample = next((each for each in toolchains.values() if each.python), None) or next(
        iter(toolchains.values()), None
    )
    own = {name: versions.versions_of(each) for name, each in toolchains.items()}
    passed = Passed(findings=findings, versions=versions.fold(own))
    if sample:
        passed.findings += build_findings(toolchains, len(inspection.allocation.hosts) > 1)
        passed.findings += versions.difference_findings({**reference, **own}, sample)
        known = {name: {**own[name], **gpus.versions(inspection.facts[name])} for name in own}
        passed.findings += versions.expectation_findings(known, checks.expect)
    if checks.wants("mca") and not reference:
        passed.findings += await toolchain.check_mca(inspection, toolchains)
    if checks.wants("collective"):
        if sample and not checks.errors([*inspection.findings, *passed.findings]):
            from prefect_horovod.preflight.collective import Collective  # It brings the whole supervisor.

            names = [name for name, facts in inspection.facts.items() if facts.ranks]
            found, passed.notes["collective"] = await Collective(inspection, sample, network).check(names)
            passed.findings += found
        else:
            summary = "No trial allreduce was run, because of the other findings."
            fix = "Mend those, and check again."
            passed.findings.append(finding("collective", "unchecked", "network", summary, fix))
    passed.findings = checks.applied_to(passed.findings)
    return passed


def cache_key(inspection: Inspection, network: Network | None) -> str:
    """Covers what the slow checks depend on, which the script's arguments and secrets' values are not."""
    job = inspection.job
    hosts = [
        [
            connection.host.model_dump(),
            connection.machine.instance,
            facts.model_dump(include={"programs", "variables", "fabric", "ranks"}),
            gpus.versions(facts),
            network[connection.name].model_dump() if network and connection.name in network else None,
        ]
        for connection, facts in zip(inspection.ready, inspection.facts.values(), strict=True)
    ]
    settings = [inspection.environment, inspection.command, job.mpirun_options, inspection.pool.ssh.user]
    described = [_KEY_FORMAT, hosts, settings, inspection.checks.model_dump(exclude={"extra"})]
    return "preflight-" + hashlib.sha256(json.dumps(described, sort_keys=True).encode()).hexdigest()[:32]
