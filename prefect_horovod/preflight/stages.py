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
from prefect_horovod.preflight.interfaces import interface_findings
from prefect_horovod.preflight.network import check_network
from prefect_horovod.preflight.programs import program_findings
from prefect_horovod.preflight.report import Passed
from prefect_horovod.preflight.survey import BRIEF, Survey
from prefect_horovod.remote.connection import Link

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
    survey: Survey, peers: Sequence[Link] = (), spare: str | None = None, prefer: Network | None = None
) -> Network | None:
    """Adds to the survey's findings. `peers` weren't surveyed, but the `spare` must fit in with them."""
    job, facts, brief = survey.job, survey.facts, survey.patience is BRIEF
    links = [*peers, *survey.links.values()]
    machines = {link.name: link.machine for link in links}
    findings = survey.findings
    too_few = placement.assign_ranks(survey.allocation.hosts, facts, None if spare else job.processes)
    findings += [] if brief else too_few  # A lost host may be missing from the allocation for now.
    findings += placement.name_findings(machines, facts)
    findings += placement.busy_findings(facts, job)
    findings += placement.slot_findings(facts)
    findings += program_findings(facts, job)
    findings += on_each("limits", facts, resources.limit_faults)
    findings += on_each("shm", facts, resources.shm_faults)
    findings += on_each("disk", facts, resources.disk_faults)
    findings += on_each("mounts", survey.mounts, resources.mount_faults)
    findings += resources.clock_findings(survey.clocks)
    findings += on_each("leftovers", facts, placement.leftover_faults)
    findings += on_each("logind", facts, resources.logind_faults)
    # Just after an attempt, its ranks' GPU memory may not be back yet.
    findings += gpus.gpu_findings(
        facts, must_be_free=not (job.share_hosts or brief), may_blame_silence=not brief
    )
    survey.notes["gpu"] = f"{sum(own.gpus for own in facts.values()) or 'no'} GPUs in sight"
    findings += fabric_findings(facts)
    for check, category in _CATEGORIES.items():
        findings += unchecked(
            check, category, {n: f.unknown[check] for n, f in facts.items() if check in f.unknown}
        )

    network, more = await asyncio.gather(
        _network(survey, links, spare, prefer), _further_checks(survey, spare)
    )
    findings += more
    if network:
        findings += interface_findings(network, machines, facts, job.mpirun_options)
    return network


async def _network(
    survey: Survey, links: list[Link], spare: str | None, prefer: Network | None
) -> Network | None:
    return (
        await check_network(survey, links, only=spare, prefer=prefer)
        if survey.checks.wants("network")
        else None
    )


async def _further_checks(survey: Survey, spare: str | None) -> list[Finding]:
    """Those that a restart has no time for."""
    if survey.patience is BRIEF:
        return []
    wants = survey.checks.wants
    links = [link for link in survey.ready if spare in (None, link.name)]
    work = [run_check(check, links, survey.environment) for check in survey.checks.extra if wants(check.name)]
    if wants("checkpoints"):
        work.append(check_checkpoints(survey))
    if wants("security_groups") and not spare:
        work.append(security_group_findings(survey.allocation))
    return [found for findings in await asyncio.gather(*work) for found in findings]


async def slow_checks(
    survey: Survey, network: Network | None, reference: versions.ByHost | None = None
) -> Passed:
    """Hosts in `reference` aren't asked for their toolchains. The result may hold errors."""
    checks, reference = survey.checks, reference or {}
    asked = [link for link in survey.ready if link.name not in reference]
    if not asked or not any(map(checks.wants, ("toolchain", "mca", "collective"))):
        return Passed()
    toolchains, findings = await toolchain.describe(survey, asked)
    sample = next((each for each in toolchains.values() if each.python), None) or next(
        iter(toolchains.values()), None
    )
    own = {name: versions.versions_of(each) for name, each in toolchains.items()}
    passed = Passed(findings=findings, versions=versions.fold(own))
    if sample:
        passed.findings += build_findings(toolchains, len(survey.allocation.hosts) > 1)
        passed.findings += versions.difference_findings({**reference, **own}, sample)
        known = {name: {**own[name], **gpus.versions(survey.facts[name])} for name in own}
        passed.findings += versions.expectation_findings(known, checks.expect)
    if checks.wants("mca") and not reference:
        passed.findings += await toolchain.check_mca(survey, toolchains)
    if checks.wants("collective"):
        if sample and not checks.errors([*survey.findings, *passed.findings]):
            from prefect_horovod.preflight.collective import Collective  # It brings the whole supervisor.

            names = [name for name, facts in survey.facts.items() if facts.ranks]
            found, passed.notes["collective"] = await Collective(survey, sample, network).check(names)
            passed.findings += found
        else:
            summary = "No trial allreduce was run, because of the other findings."
            fix = "Mend those, and check again."
            passed.findings.append(finding("collective", "unchecked", "network", summary, fix))
    passed.findings = checks.applied_to(passed.findings)
    return passed


def cache_key(survey: Survey, network: Network | None) -> str:
    """Covers what the slow checks depend on, which the script's arguments and secrets' values are not."""
    job = survey.job
    hosts = [
        [
            link.host.model_dump(),
            link.machine.instance,
            facts.model_dump(include={"programs", "variables", "fabric", "ranks"}),
            gpus.versions(facts),
            network[link.name].model_dump() if network and link.name in network else None,
        ]
        for link, facts in zip(survey.ready, survey.facts.values(), strict=True)
    ]
    settings = [survey.environment, survey.command, job.mpirun_options, survey.fleet.ssh.user]
    described = [_KEY_FORMAT, hosts, settings, survey.checks.model_dump(exclude={"extra"})]
    return "preflight-" + hashlib.sha256(json.dumps(described, sort_keys=True).encode()).hexdigest()[:32]
