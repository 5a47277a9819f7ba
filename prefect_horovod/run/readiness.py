"""Between attempts: waits, swaps and checks until the hosts are fit for the next launch."""

import asyncio
import time
from collections.abc import Callable

from prefect_horovod.checkpoints.folder import CheckpointFolder
from prefect_horovod.model.cause import Cause
from prefect_horovod.model.errors import Failure
from prefect_horovod.model.events import Event
from prefect_horovod.preflight import Report
from prefect_horovod.run.host_pool import HostPool
from prefect_horovod.run.pending import PendingCleanup

_LOOK_EVERY = 1
# sshd restarts, and networks hiccup. Neither is a reason to give up a host at once.
_PATIENCE_WITH_SSH = 60


async def make_ready(
    host_pool: HostPool,
    pending: PendingCleanup,
    folder: CheckpointFolder | None,
    report: Report | None,
    wait: float,
    emit: Callable[[Event], None],
) -> Report:
    """`report` is a check that is still fresh, if there is one. Raises Failure after `wait` seconds."""
    began, said = time.monotonic(), False
    while True:
        report = report or await host_pool.check()
        problems: list[Cause] = [
            *await pending.dangers(host_pool.connections_up(), folder.quiet_for if folder else 0),
            *await host_pool.in_quarantine(),
            *(finding for finding in report.findings if finding.severity == "error"),
        ]
        problems += [_unswept(host.name) for host in host_pool.hosts if host.name in pending]
        if not problems:
            return report
        report, waited = None, time.monotonic() - began
        patient = waited < min(_PATIENCE_WITH_SSH, wait / 2)
        unfit = {name for problem in problems for name in problem.hosts}
        urgent = [problem for problem in problems if problem.category != "ssh" or not patient]
        swaps = [
            await host_pool.replace(name, problem, unfit) for problem in urgent for name in problem.hosts
        ]
        if any(swaps) and waited <= wait + _LOOK_EVERY:
            continue
        if waited >= wait:
            raise Failure(Cause.model_validate(problems[0].model_dump()))
        if not said:
            said = True
            why = f"{problems[0].summary} {problems[0].fix}"
            message = f"Waiting up to {wait:.0f} s for the hosts, or for a spare. {why}"
            emit(Event(kind="warning", message=message, hosts=problems[0].hosts))
        await asyncio.sleep(min(_LOOK_EVERY + waited / 10, 15, wait - waited))


def _unswept(name: str) -> Cause:
    return Cause(
        category="host_lost",
        summary=f"The last attempt's processes on {name} aren't known to have ended.",
        fix="Restart or replace that host.",
        hosts=[name],
    )
