"""What the job's own Python and MPI say of themselves."""

import re
from importlib import resources

from prefect_horovod.launch.mpi.flavour import Flavour, detect
from prefect_horovod.model.base import Record
from prefect_horovod.model.cause import Finding
from prefect_horovod.preflight.facts import Programs
from prefect_horovod.preflight.findings import unchecked
from prefect_horovod.preflight.inspection import MARGIN, Inspection
from prefect_horovod.preflight.mca import mca_findings, mca_settings
from prefect_horovod.remote.connection import AgentConnection
from prefect_horovod.remote.pool import ask_all
from prefect_horovod.ssh.errors import RemoteError

FRAMEWORKS = ("mxnet", "torch", "tensorflow")
_BANNER_TIMEOUT = 20


class Imports(Record):
    """Of the script and the job's own modules. Only the training stack's are listed, but in `missing`."""

    needs: list[str] = []
    mentions: list[str] = []
    missing: list[str] = []
    alters_path: bool = False
    uses_libraries: bool = False
    """It imports packages that weren't read, which may import the stack in turn."""
    syntax_error: str | None = None


class Horovod(Record):
    frameworks: list[str] = []
    """Those for which it has an extension."""
    built_against: str = ""
    """Its metadata.json."""
    nccl: bool | None = None


class Python(Record):
    version: str
    conda: str | None = None
    packages: dict[str, str] = {}
    imports: Imports | None = None
    horovod: Horovod | None = None
    libraries: dict[str, str | None] = {}
    """The MPI library that each package would load: a path, a bare name if it is missing, or "" for none."""
    banners: dict[str, str] = {}

    def mpi_of(self, package: str) -> Flavour | None:
        banner = self.banners.get(self.libraries.get(package) or "", "")
        if found := re.match(r"Open MPI v(\d[\w.]*)", banner):
            return Flavour("Open MPI", found[1])
        if found := re.match(r"MPICH Version:\s*(\d[\w.]*)", banner):
            return Flavour("MPICH", found[1])
        return None


class Toolchain(Record):
    programs: Programs
    gpus: int = 0
    banner: str | None = None
    cuda: str | None = None
    nccl: str | None = None
    python: Python | None = None
    python_status: int | None = None
    python_said: str | None = None
    """Why there is no `python`, though the job has one."""

    @property
    def mpi(self) -> Flavour | None:
        return detect(self.banner or "")

    def may_use(self, module: str) -> bool:
        """False if the script was read and doesn't import it, or if the job may run another Python."""
        imports = self.python.imports if self.python else None
        if not imports or (
            imports.uses_libraries and all(_within(name, "numpy") for name in imports.mentions)
        ):
            return self.programs.runs_python
        # Horovod's Keras module runs on its TensorFlow extension.
        return any(_within(name.replace(".keras", ".tensorflow"), module) for name in imports.mentions)

    def needs(self, module: str) -> bool:
        imports = self.python.imports if self.python else None
        return any(_within(name, module) for name in imports.needs) if imports else False


def _within(name: str, module: str) -> bool:
    return name == module or name.startswith(f"{module}.")


def agent_source(module: str) -> str:
    """For the job's Python to run, which is not the agent's."""
    return (
        resources.files("prefect_horovod.agent.inject").joinpath(f"{module}.py").read_text(encoding="utf-8")
    )


async def describe(
    inspection: Inspection, connections: list[AgentConnection]
) -> tuple[dict[str, Toolchain], list[Finding]]:
    probe, module, timeout = agent_source("packages"), inspection.command.module, inspection.checks.timeout
    expected = [distribution(name) for name in inspection.checks.expect]
    done = 0

    async def ask(connection: AgentConnection) -> Toolchain:
        nonlocal done
        facts = inspection.facts[connection.name]
        found = facts.programs or Programs()
        script = found.script if found.runs_python else None
        answer = await connection.call(
            "toolchain.describe",
            deadline=timeout + _BANNER_TIMEOUT + MARGIN,
            name=inspection.environment,
            python=found.python,
            mpirun=inspection.job.mpirun,
            arguments=[f"-m{module}" if module else script or "", str(facts.gpus), *expected],
            probe=probe,
            timeout=timeout,
        )
        done += 1
        inspection.progress("Comparing toolchains", done, len(connections))
        return Toolchain.model_validate({**answer, "programs": found, "gpus": facts.gpus})

    inspection.progress("Comparing toolchains", 0, len(connections))
    answers = await ask_all(connections, ask)
    return answers.values, unchecked("toolchain", "toolchain", {n: str(e) for n, e in answers.errors.items()})


async def check_mca(inspection: Inspection, toolchains: dict[str, Toolchain]) -> list[Finding]:
    """One host's Open MPI speaks for all: a host with another is a finding already."""
    for name, toolchain in toolchains.items():
        names = mca_settings(inspection.job.mpirun_options, inspection.facts[name].variables)
        if names and toolchain.mpi and toolchain.mpi.family == "Open MPI":
            try:
                known = await inspection.connections[name].call(
                    "toolchain.mca_parameters",
                    deadline=3 * _BANNER_TIMEOUT + MARGIN,
                    name=inspection.environment,
                    mpirun=toolchain.programs.mpirun,
                    timeout=_BANNER_TIMEOUT,
                )
            except RemoteError as error:
                return unchecked("mca", "toolchain", {name: str(error)})
            return mca_findings(names, set(known), str(toolchain.mpi))
    return []


def distribution(name: str) -> str:
    """As package indexes spell it."""
    return re.sub(r"[-_.]+", "-", name).lower()
