"""What a way of starting ranks must provide.

Under each, the first host runs a *leader*, which exits with 0 once every rank of the job has, and other hosts
run a *daemon*. Agents start both under wrappers, so the lease, the logs and stopping are the same for all.
"""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar, Protocol

from prefect_horovod.agent.protocol import AttemptPaths, HostReport, HostSurvey, StartProcess
from prefect_horovod.agent.stored import HostSpec
from prefect_horovod.launch.placement import Placement
from prefect_horovod.launch.plan import HostPlan, Launch, Plan
from prefect_horovod.model.errors import Failure
from prefect_horovod.model.job import Job, configures_mpi
from prefect_horovod.model.result import Method
from prefect_horovod.remote.errors import RequestRefused, cause_of
from prefect_horovod.remote.session import HostSession
from prefect_horovod.ssh.errors import RemoteError

Surveys = Mapping[str, HostSurvey]
"""By host name, the first host's first."""

# A fork may fail for a moment, while the last attempt's processes are being reaped.
_MOST_REFUSALS = 6


class WatchedHost(Protocol):
    """A host of an attempt, with the supervisor's latest news of it."""

    plan: HostPlan
    session: HostSession
    report: HostReport
    relayed: asyncio.Queue[list[str]]


class LaunchMethod(ABC):
    """A way of starting ranks. It keeps no state, so that one launcher can finish another's start."""

    leader: ClassVar[str]
    """The leader's name, and its log's."""
    ranks_need_it: ClassVar[bool]
    """Whether the job can't go on without its leader and daemons."""

    def place(self, job: Job, surveys: Surveys, slots: Mapping[str, int], placed: Placement) -> Placement:
        """Where it will put the ranks that we have `placed`. Raises Failure or BadInput."""
        return placed

    @abstractmethod
    def complete(self, plan: Plan, job: Job, surveys: Surveys) -> None:
        """Add its own settings and variables to the plan."""

    @abstractmethod
    def prepare(self, plan: Plan, specs: Sequence[HostSpec]) -> None:
        """Add what its processes must find on each host's disk."""

    @abstractmethod
    def leader_command(self, plan: Plan, job: Job, paths: AttemptPaths) -> list[str]:
        """`paths` are on the first host."""

    @abstractmethod
    async def start(self, launch: Launch, hosts: Sequence[WatchedHost]) -> None:
        """Start whatever hasn't started. It is cancelled when the attempt ends. Raises Failure."""

    @abstractmethod
    def describe(self, plan: Plan, job: Job, paths: AttemptPaths) -> Iterator[str]:
        """The lines of a dry run that say how the ranks would start."""


def choose_method(job: Job, has_mpirun: bool, before: Method | None = None) -> Method:
    """`has_mpirun` says whether any host has one. A run keeps the method that it has used `before`."""
    if job.launcher != "auto":
        return job.launcher
    return before or ("mpi" if has_mpirun or configures_mpi(job) else "direct")


async def start_process(
    host: WatchedHost, launch: Launch, argv: list[str], leads: bool, hostfile: str | None = None
) -> None:
    """A silent host is tried for as long as the attempt lasts: the supervisor says when it is lost."""
    request = StartProcess(
        key=host.session.key,
        number=launch.number,
        leads=leads,
        argv=argv,
        unset=launch.plan.unset,
        hostfile=hostfile,
    )
    refusals = 0
    while not host.report.restarted:
        try:
            return await host.session.call(request)
        except RemoteError as error:
            refusals += isinstance(error, RequestRefused)
            # If it runs already, the request was only a repetition.
            if refusals >= _MOST_REFUSALS and not host.report.ranks:
                raise Failure(cause_of(error, [host.plan.name])) from None
        await asyncio.sleep(0.5)
