"""Starting an attempt. Each step is safe to repeat, so a launcher that attaches can finish another's."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from prefect_horovod.launch.mpi.command import hostfile, mpirun_command, relayed_command
from prefect_horovod.launch.plan import HostPlan, Plan
from prefect_horovod.model.base import Record
from prefect_horovod.model.concurrency import alongside
from prefect_horovod.model.errors import Failure
from prefect_horovod.model.host import Host
from prefect_horovod.model.job import Job
from prefect_horovod.remote.errors import AgentError
from prefect_horovod.remote.failures import cause_of, raise_for
from prefect_horovod.remote.pool import ask_all
from prefect_horovod.remote.session import HostSession
from prefect_horovod.ssh.errors import RemoteError
from prefect_horovod.supervise.host_monitor import HostMonitor

ATTEMPT_VARIABLE = "PREFECT_HOROVOD_ATTEMPT"
# A fork may fail for a moment, while the last attempt's processes are being reaped.
_MOST_REFUSALS = 6


class Launch(Record):
    """All that it takes to watch an attempt. It holds no secret, and is stored for other launchers."""

    number: int
    hosts: list[Host]
    plan: Plan
    mpirun: list[str]
    boots: dict[str, str] = {}
    """Each host's, at the launch. Only another one shows that it has restarted."""
    addresses: dict[str, str] = {}
    """At which our log-in arrived on each."""

    def address_of(self, host: HostPlan) -> str | None:
        """At which other machines can look for it."""
        return host.interface.address if host.interface else self.addresses.get(host.name)


async def prepare_attempt(
    host_sessions: Sequence[HostSession],
    job: Job,
    plan: Plan,
    number: int,
    resume: Sequence[str],
    launch_id: str,
) -> Launch:
    """Make the attempt's files on its hosts. `resume` is added to the command. Raises Failure."""
    host_plans = {host.name: host for host in plan.hosts}
    used = [host_session for host_session in host_sessions if host_session.name in host_plans]

    def prepare(host_session: HostSession) -> Any:
        orders = _orders(job, host_plans[host_session.name], number, resume) | {"launch_id": launch_id}
        return host_session.call(
            "launch.prepare", number=number, plan=orders, blob=host_session.connection.launch_files
        )

    paths = raise_for(await ask_all(used, prepare))[plan.hosts[0].name]
    return Launch(
        number=number,
        hosts=[host_session.connection.host for host_session in used],
        plan=plan,
        mpirun=mpirun_command(plan, job.mpirun_options, paths["relay"], paths["hostfile"]),
        boots={host_session.name: host_session.connection.machine.boot for host_session in used},
        addresses={
            host_session.name: address
            for host_session in used
            if (address := host_session.connection.machine.ssh_address)
        },
    )


async def start_mpi(monitors: Sequence[HostMonitor], launch: Launch) -> None:
    """Start mpirun, then each daemon that it asks for. Raises Failure if a host refuses."""
    loop = asyncio.get_running_loop()
    commands: dict[str, asyncio.Future[str]] = {monitor.name: loop.create_future() for monitor in monitors}

    async def relay() -> None:
        await _start(
            monitors[0], launch, "launch.start_mpirun", argv=launch.mpirun, hostfile=hostfile(launch.plan)
        )
        while True:
            request = relayed_command(await monitors[0].requests.get(), launch.plan)
            if request and not commands[request[0]].done():
                commands[request[0]].set_result(request[1])

    async def start_daemon(monitor: HostMonitor) -> None:
        await _start(monitor, launch, "launch.start_daemon", command=await commands[monitor.name])

    async def release_relays() -> None:
        while not all(monitor.report.rank(monitor.host.ranks[0]) for monitor in monitors):
            await asyncio.sleep(0.05)
        while True:
            with suppress(RemoteError):
                await monitors[0].host_session.call("launch.release_relays", number=launch.number)
                return
            await asyncio.sleep(0.5)

    await alongside(relay(), release_relays(), *map(start_daemon, monitors))


async def _start(monitor: HostMonitor, launch: Launch, function: str, **arguments: Any) -> None:
    """A silent host is tried for as long as the attempt lasts: the judge says when it is lost."""
    refusals = 0
    while not monitor.report.restarted:
        try:
            await monitor.host_session.call(
                function, number=launch.number, unset=launch.plan.unset, **arguments
            )
            return
        except AgentError as error:
            refusals += 1
            # If it runs already, the request was only a repetition.
            if refusals >= _MOST_REFUSALS and not any(map(monitor.report.rank, monitor.host.ranks)):
                raise Failure(cause_of(error, [monitor.name])) from None
        except RemoteError:
            pass
        await asyncio.sleep(0.5)


def _orders(job: Job, host: HostPlan, number: int, resume: Sequence[str]) -> dict[str, Any]:
    orders = {
        "ranks": host.ranks,
        "command": [*job.command, *resume],
        "variables": {**host.variables, ATTEMPT_VARIABLE: str(number)},
        "defaults": host.defaults,
        "daemon_variables": host.daemon_variables,
        "log_cap": job.log_cap,
        "grace": job.grace,
        "files": job.progress.files if job.progress else [],
        "checkpoint_folder": job.checkpoints.folder if job.checkpoints else None,
    }
    if limits := [limit for limit in (job.start_timeout, job.hang_timeout) if limit]:
        orders["look_every"] = min(limits) / 4  # A newly opened file must be found well within them.
    return orders
