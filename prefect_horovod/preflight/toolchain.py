"""What the job's own Python and MPI say of themselves."""

import difflib
import re
from collections.abc import Collection
from importlib import resources

from prefect_horovod.agent import protocol
from prefect_horovod.agent.protocol import Programs
from prefect_horovod.launch.mpi.options import mca_settings
from prefect_horovod.model.cause import Finding
from prefect_horovod.preflight.facts import Toolchain
from prefect_horovod.preflight.findings import finding, unchecked
from prefect_horovod.preflight.inspection import MARGIN_SECONDS, Inspection
from prefect_horovod.remote.connection import AgentConnection
from prefect_horovod.remote.pool import ask_all
from prefect_horovod.ssh.errors import RemoteError

FRAMEWORKS = ("mxnet", "torch", "tensorflow")
_BANNER_TIMEOUT = 20


def agent_source(module: str) -> str:
    """For the job's Python to run, which is not the agent's."""
    return (
        resources.files("prefect_horovod.agent.inject").joinpath(f"{module}.py").read_text(encoding="utf-8")
    )


async def describe(inspection: Inspection, connections: list[AgentConnection]) -> list[Finding]:
    """Fills in the inspection's `toolchains`."""
    probe, module, timeout = agent_source("packages"), inspection.command.module, inspection.checks.timeout
    expected = [distribution(name) for name in inspection.checks.expect]
    mpirun = inspection.job.mpirun if inspection.method == "mpi" else None
    done = 0

    async def ask(connection: AgentConnection) -> Toolchain:
        nonlocal done
        facts = inspection.facts[connection.name]
        found = facts.programs or Programs()
        script = found.script if found.runs_python else None
        request = protocol.DescribeSoftware(
            environment=inspection.environment,
            python=found.python,
            mpirun=mpirun,
            probe=probe,
            arguments=[f"-m{module}" if module else script or "", str(facts.gpus), *expected],
            timeout=timeout,
        )
        software = await connection.call(request, timeout + _BANNER_TIMEOUT + MARGIN_SECONDS)
        done += 1
        inspection.progress("Comparing toolchains", done, len(connections))
        return Toolchain(programs=found, gpus=facts.gpus, **vars(software))

    inspection.progress("Comparing toolchains", 0, len(connections))
    answers = await ask_all(connections, ask)
    inspection.toolchains = answers.values
    return unchecked("toolchain", "toolchain", {name: str(error) for name, error in answers.errors.items()})


async def check_mca(inspection: Inspection) -> list[Finding]:
    """One host's Open MPI speaks for all: a host with another is a finding already."""
    for name, toolchain in inspection.toolchains.items() if not inspection.reference else []:
        names = mca_settings(inspection.job.mpirun_options, inspection.facts[name].variables)
        if names and toolchain.mpi and toolchain.mpi.family == "Open MPI" and toolchain.programs.mpirun:
            request = protocol.ListMcaParameters(
                environment=inspection.environment, mpirun=toolchain.programs.mpirun, timeout=_BANNER_TIMEOUT
            )
            try:
                known = await inspection.connections[name].call(request, 3 * _BANNER_TIMEOUT + MARGIN_SECONDS)
            except RemoteError as error:
                return unchecked("mca", "toolchain", {name: str(error)})
            return mca_findings(names, set(known), str(toolchain.mpi))
    return []


def distribution(name: str) -> str:
    """As package indexes spell it."""
    return re.sub(r"[-_.]+", "-", name).lower()


def mca_findings(names: Collection[str], known: Collection[str], mpi: str) -> list[Finding]:
    """Of unknown names. Only a warning: a setting for a part that this build lacks does no harm."""
    findings = []
    for name in names:
        # Version 5 takes the runtime's parameters under their old names too.
        if name not in known and name.replace("orte_", "prte_").replace("plm_rsh_", "plm_ssh_") not in known:
            close = difflib.get_close_matches(name[:100], known, 1, 0.75)
            summary = f"{mpi} lists no MCA parameter {name}, and ignores a name that it doesn't know"
            summary += f": did you mean {close[0]}?" if close else "."
            fix = f"Write {close[0]}." if close else "Remove it, or find its name in `ompi_info --all`."
            findings.append(finding("mca", "warning", "toolchain", summary, fix))
    return findings
