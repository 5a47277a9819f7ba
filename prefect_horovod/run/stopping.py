"""Stopping a run from outside, given only its folder."""

import asyncio
import time
from contextlib import suppress

from prefect_horovod.hosts import Allocation
from prefect_horovod.model.errors import BadInput
from prefect_horovod.model.host import Host, SSHSettings
from prefect_horovod.model.result import Result
from prefect_horovod.model.run_folder import RunFolder
from prefect_horovod.remote.pool import ConnectionPool
from prefect_horovod.remote.session import JobSession
from prefect_horovod.run.machine import Run
from prefect_horovod.run.pending import PendingCleanup
from prefect_horovod.run.policy import Policy
from prefect_horovod.run.quarantine import QuarantineFolder
from prefect_horovod.run.recorder import RunRecorder, Stored, read_stored
from prefect_horovod.ssh.errors import RemoteError

_LAUNCHERS_TURN = 45
_HOST_TIMEOUT = 10


async def stop_run(folder: RunFolder, ssh: SSHSettings | None = None) -> None:
    """Ask its launcher. If there is none, or it doesn't respond, take over and do it.

    What is set in `ssh` overrides the run's own settings. It can be repeated while any host is unconfirmed.
    """
    result = folder.read_result()
    if result.status != "running" and not (result.attempts and result.attempts[-1].unconfirmed_hosts):
        return
    stored = read_stored(folder)
    if stored is None:
        raise BadInput(f"{folder.path} has no run.json, so its hosts aren't known; use `stop --hosts`")
    if result.status == "running":
        folder.ask_to_stop()
        until = time.monotonic() + stored.job.grace + _LAUNCHERS_TURN
        while folder.has_launcher() and time.monotonic() < until:
            await asyncio.sleep(0.1)
        result, stored = folder.read_result(), read_stored(folder) or stored
    given = {name: getattr(ssh, name) for name in ssh.model_fields_set} if ssh else {}
    allocation = Allocation(hosts=_hosts_of(result, stored), ssh=stored.ssh.model_copy(update=given))
    if result.status == "running":
        await _take_over(folder, result.key, stored, allocation)
    elif result.attempts and result.attempts[-1].unconfirmed_hosts:
        await _confirm(folder, result, stored, allocation)


def _hosts_of(result: Result, stored: Stored) -> list[Host]:
    """An older run.json names them only while an attempt is under way."""
    named = [Host(name=name) for attempt in result.attempts[-1:] for name in attempt.hosts]
    return stored.launch.hosts if stored.launch else stored.hosts or named or [Host(name="localhost")]


async def _take_over(folder: RunFolder, key: str, stored: Stored, allocation: Allocation) -> None:
    recorder = RunRecorder(folder, key, allocation, stored.job)
    label, quarantine = f"the run in {folder.path}", QuarantineFolder()
    run = Run(
        allocation, stored.job, recorder, label=label, policy=Policy(), checks=None, quarantine=quarantine
    )
    run.session.has_secrets = False
    try:
        if run.result.attempts:
            await run.look_for_job()
            await _sweep(run.pending, run.result)
        await run.cancel(stored.job.grace)
        if run.result.attempts and run.result.status != "running" and not run.pending.is_dangerous:
            await _release_checkpoints(run.session, run.pending, allocation)
    finally:
        await run.close()


async def _confirm(folder: RunFolder, result: Result, stored: Stored, allocation: Allocation) -> None:
    """Of a run that has ended, stop what may be left."""
    async with ConnectionPool(allocation.ssh) as pool:
        session = JobSession(pool, stored.job, result.key, f"the run in {folder.path}")
        session.has_secrets = False
        pending = PendingCleanup(session, lambda: result.attempts, result.events.append)
        pending.complete_old_record(allocation.hosts)
        await session.look_for_job(allocation.hosts)
        await _sweep(pending, result)
        if not pending.is_dangerous:
            await _release_checkpoints(session, pending, allocation)
            await session.release_hosts()
    folder.write_result(result)


async def _sweep(pending: PendingCleanup, result: Result) -> None:
    await pending.sweep()
    if (last := result.attempts[-1]).ended_at:
        last.unconfirmed_hosts = [name for name in pending if name in last.hosts]


async def _release_checkpoints(session: JobSession, pending: PendingCleanup, allocation: Allocation) -> None:
    """The hosts know the folder from their plans. This claims them too, so that they can be dismissed."""
    host_sessions = [session.host(host) for host in allocation.hosts if host.name not in pending]
    for host_session in (await session.reclaim(host_sessions))[:2]:
        with suppress(RemoteError):
            await host_session.call_within(_HOST_TIMEOUT, "checkpoints.release_planned")
