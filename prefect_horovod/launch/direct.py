"""Ranks started by the agents themselves. They meet through MASTER_ADDR, and hosts need no MPI."""

import asyncio
import secrets
from collections.abc import Iterator, Sequence

from prefect_horovod.agent.protocol import AttemptPaths
from prefect_horovod.agent.stored import DAEMON, ExitBarrier, HostSpec
from prefect_horovod.launch.method import LaunchMethod, Surveys, WatchedHost, start_process
from prefect_horovod.launch.plan import Launch, Plan
from prefect_horovod.model.cause import Cause
from prefect_horovod.model.concurrency import all_of
from prefect_horovod.model.errors import Failure
from prefect_horovod.model.folding import fold_numbers
from prefect_horovod.model.job import Job
from prefect_horovod.model.text import who

# With no mpirun, MPI_Init gives each rank a world of its own, and all would train alone over the same files.
# These name a component that doesn't exist, so Open MPI and MPICH fail instead. A sign knows the name.
_NO_SUCH_COMPONENT = "prefect-horovod-found-no-mpirun"
NO_MPI_INIT = {
    "OMPI_MCA_pml": _NO_SUCH_COMPONENT,
    "OMPI_MCA_ess_singleton_isolated": "1",  # Or Open MPI 4 fails sooner, for want of its daemon.
    "MPIR_CVAR_CH4_NETMOD": _NO_SUCH_COMPONENT,
    "MPIR_CVAR_COLL_SELECTION_TUNING_JSON_FILE": _NO_SUCH_COMPONENT,  # Or MPICH fails without a word.
}


class DirectLaunch(LaunchMethod):
    """One process on each host forks its ranks' wrappers: see `agent.runtime.direct`."""

    leader = "leader"
    ranks_need_it = False

    def complete(self, plan: Plan, job: Job, surveys: Surveys) -> None:
        if len(plan.hosts) > 1:
            plan.barrier_port = surveys[plan.hosts[0].name].free_ports[1]
        if job.launcher == "auto" and plan.size > 1:
            for host in plan.hosts:
                host.variables |= NO_MPI_INIT

    def prepare(self, plan: Plan, specs: Sequence[HostSpec]) -> None:
        address, token = plan.hosts[0].address, secrets.token_hex(16)
        for position, spec in enumerate(specs):
            if plan.barrier_port:
                spec.exit_barrier = ExitBarrier(
                    address=address, port=plan.barrier_port, token=token, position=position, hosts=len(specs)
                )

    def leader_command(self, plan: Plan, job: Job, paths: AttemptPaths) -> list[str]:
        return []

    async def start(self, launch: Launch, hosts: Sequence[WatchedHost]) -> None:
        await all_of(self._start_on(host, launch, leads=host is hosts[0]) for host in hosts)

    def describe(self, plan: Plan, job: Job, paths: AttemptPaths) -> Iterator[str]:
        yield "# Each host's agent starts its ranks directly, with no MPI."
        for host in plan.hosts:
            yield f"# {host.name}: rank{'s' * (len(host.ranks) > 1)} {fold_numbers(host.ranks)}"

    async def _start_on(self, host: WatchedHost, launch: Launch, leads: bool) -> None:
        await start_process(host, launch, launch.leader_command, leads)
        while unstarted := [rank for rank in host.plan.ranks if rank not in host.report.ranks]:
            if host.report.has_failed(host.report.leader if leads else host.report.daemon):
                name, log = host.plan.name, self.leader if leads else DAEMON
                summary = f"We couldn't start {who(unstarted, [name])}."
                fix = f"Read {log}.log of {name} in the run folder."
                raise Failure(Cause(category="unknown", summary=summary, fix=fix, hosts=[name]))
            await asyncio.sleep(0.2)
