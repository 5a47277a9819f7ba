"""Logs in to the hosts and gathers their facts, each host at its own pace."""

import asyncio
import hashlib
import json
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from prefect_horovod.hosts import Allocation
from prefect_horovod.launch.mpi.options import parse_options
from prefect_horovod.model.cause import Finding
from prefect_horovod.model.host import Host
from prefect_horovod.model.job import Job
from prefect_horovod.preflight import gpus
from prefect_horovod.preflight.command import read_command
from prefect_horovod.preflight.facts import Facts, Mounts
from prefect_horovod.preflight.findings import from_cause, unchecked
from prefect_horovod.preflight.report import OnProgress
from prefect_horovod.preflight.resources import Clock
from prefect_horovod.preflight.settings import Checks
from prefect_horovod.remote.connection import AgentConnection
from prefect_horovod.remote.errors import AgentError, NoAnswer
from prefect_horovod.remote.failures import causes_of
from prefect_horovod.remote.pool import ConnectionPool, ask_all
from prefect_horovod.ssh.errors import RemoteError

_MOST_PATHS = 50
MOUNT_TIMEOUT = 4
# Added to what the agent is allowed, for a request's way there and back on a busy launcher.
MARGIN = 10


class Timeouts(NamedTuple):
    """Seconds."""

    login: float | None
    facts: float
    network: float


# A lost first packet is sent again after 1 s and 3 s.
THOROUGH = Timeouts(login=None, facts=25, network=3.2)
BRIEF = Timeouts(login=3, facts=4, network=1.5)


@dataclass
class Inspection:
    """One look at some hosts. Those that failed on the way are missing from the later dictionaries."""

    pool: ConnectionPool
    allocation: Allocation
    job: Job
    checks: Checks
    key: str | None
    timeouts: Timeouts = THOROUGH
    on_progress: OnProgress | None = None

    connections: dict[str, AgentConnection] = field(default_factory=dict)
    clocks: dict[str, Clock] = field(default_factory=dict)
    mounts: dict[str, Mounts] = field(default_factory=dict)
    facts: dict[str, Facts] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    notes: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        parse_options(self.job.mpirun_options)  # Bad input is refused before any log-in.
        self.command = read_command(self.job.command)
        described = json.dumps([self.job.workdir, self.job.setup, self.job.env, sorted(self.job.secrets)])
        self.environment = "preflight-" + hashlib.sha256(described.encode()).hexdigest()[:16]

    @property
    def ready(self) -> list[AgentConnection]:
        """The hosts on which the job's environment is prepared."""
        return [self.connections[name] for name in self.facts]

    def progress(self, doing: str, done: int = 0, total: int = 0) -> None:
        if self.on_progress:
            self.on_progress(doing, done, total)

    async def gather(self, hosts: Sequence[Host]) -> None:
        done = 0

        async def counted(host: Host) -> None:
            nonlocal done
            try:
                await self._gather_from(host)
            finally:
                done += 1
                self.progress("Logging in and looking around", done, len(hosts))

        self.progress("Logging in and looking around", 0, len(hosts))
        errors = (await ask_all(hosts, counted)).errors
        names = [host.name for host in hosts]
        self.connections = {name: self.connections[name] for name in names if name in self.connections}
        self.facts = {name: self.facts[name] for name in names if name in self.facts}
        refusals: dict[str, RemoteError] = {n: e for n, e in errors.items() if isinstance(e, AgentError)}
        logins = causes_of({name: error for name, error in errors.items() if name not in refusals})
        self.findings += [from_cause("login", cause) for cause in logins]
        busy: dict[str, RemoteError] = {
            n: e for n, e in refusals.items() if isinstance(e, AgentError) and e.kind == "busy"
        }
        others = {name: error for name, error in refusals.items() if name not in busy}
        self.findings += [from_cause("environment", cause) for cause in causes_of(others)]
        if not self.job.busy_timeout:
            self.findings += [from_cause("busy", cause) for cause in causes_of(busy)]
        why = "the set-up command isn't run while another job does"
        self.findings += unchecked("environment", "placement", dict.fromkeys(busy, why))

    async def _gather_from(self, host: Host) -> None:
        connection = await self._log_in(host)
        job, timeouts = self.job, self.timeouts
        paths = [word.rpartition("=")[2] for word in job.command if "/" in word and len(word) < 1000]
        paths = [job.checkpoints.folder, *paths] if job.checkpoints else paths
        mounts = {"paths": paths[:_MOST_PATHS], "workdir": job.workdir or "~", "timeout": MOUNT_TIMEOUT}
        asked = time.time()
        begun = await connection.call(
            "facts.begin",
            deadline=MOUNT_TIMEOUT + MARGIN,
            name=self.environment,
            mounts=mounts if self.checks.wants("mounts") else None,
        )
        self.connections[host.name] = connection
        self.clocks[host.name] = Clock(least=begun["time"] - time.time(), most=begun["time"] - asked)
        self.mounts[host.name] = Mounts.model_validate(begun["mounts"] or {})
        if self.mounts[host.name].blocked:
            if "mounts" in self.checks.warn:  # Else its error says it all.
                self.findings += unchecked("environment", "disk", {host.name: "a mount doesn't answer"})
            return
        if not (begun["prepared"] and timeouts is BRIEF):
            await connection.prepare_environment(self.environment, job, self.key)
        program, python, script, _ = self.command
        answer = await connection.call(
            "facts.gather",
            deadline=timeouts.facts + MARGIN,
            name=self.environment,
            key=self.key,
            command={"program": program, "python": python, "script": script, "mpirun": job.mpirun},
            checkpoints=job.checkpoints.folder if job.checkpoints else None,
            gpu_fields=gpus.FIELDS,
            skip=[check for check in self.checks.skip if not self._builds_on(check)],
            timeout=timeouts.facts,
        )
        facts = self.facts[host.name] = Facts.model_validate(answer)
        facts.granted_gpus = self.allocation.slurm.gpus.get(host.name) if self.allocation.slurm else None
        facts.gpus = gpus.count(facts)

    def _builds_on(self, check: str) -> bool:
        """Whether other checks need this one's facts, even if it is skipped."""
        return check in ("busy", "programs", "fabric") or (check == "gpu" and self.checks.wants("slots"))

    async def _log_in(self, host: Host) -> AgentConnection:
        limit = self.timeouts.login
        try:
            answers = await asyncio.wait_for(self.pool.connect([host], None if limit is None else 0), limit)
        except TimeoutError:
            raise NoAnswer(f"no log-in within {limit} s") from None
        for error in answers.errors.values():
            raise error
        return answers.values[host.name]
