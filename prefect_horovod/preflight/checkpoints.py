"""Whether all hosts see one checkpoint folder. Else a retry would resume from different files, or none."""

import asyncio
import uuid
from collections.abc import Sequence
from contextlib import suppress

from prefect_horovod.agent.protocol import FindToken, LeaveToken, RemoveToken
from prefect_horovod.model.cause import Finding
from prefect_horovod.model.log import ignoring
from prefect_horovod.preflight.findings import finding, named, unchecked
from prefect_horovod.preflight.inspection import MARGIN_SECONDS, Inspection
from prefect_horovod.remote.connection import AgentConnection
from prefect_horovod.remote.pool import ask_all
from prefect_horovod.ssh.errors import RemoteError

# NFS can take a moment to show a new file.
_VISIBLE_WITHIN_SECONDS = 3
# A spare that is down mustn't hold the job up. It is checked again before it is used.
_SPARE_TIMEOUT = 2


async def check_checkpoints(inspection: Inspection) -> list[Finding]:
    if not inspection.job.checkpoints:
        return []
    folder = inspection.job.checkpoints.folder
    connections = [*inspection.ready, *await _ready_spares(inspection)]
    if len(connections) < 2:
        return []
    try:
        apart, silent = await _compare(connections[0], connections[1:], inspection.environment, folder)
        if len(apart) == len(connections) - 1 > 1:  # Then it may be the first host that stands apart.
            others, _ = await _compare(connections[1], connections[2:], inspection.environment, folder)
            apart = [connections[0].name] if not others else [connection.name for connection in connections]
    except RemoteError as error:
        return unchecked("checkpoints", "disk", {connections[0].name: str(error)})
    summary = f"The checkpoint folder {folder} on {named(apart)} is not the one that the other hosts see."
    fix = "Put it on a file system that all hosts and spares share, or a retry can't resume."
    shared = [finding("checkpoints", "error", "disk", summary, fix, apart)] if apart else []
    return shared + unchecked("checkpoints", "disk", silent)


async def _compare(
    writer: AgentConnection, readers: Sequence[AgentConnection], environment: str, folder: str
) -> tuple[list[str], dict[str, str]]:
    """The readers that don't see the writer's file, and those that gave no answer."""
    token = f".preflight-{uuid.uuid4().hex}"
    levels = await writer.call(
        LeaveToken(environment=environment, folder=folder, token=token), MARGIN_SECONDS
    )
    request = FindToken(
        environment=environment, folder=folder, levels=levels, token=token, timeout=_VISIBLE_WITHIN_SECONDS
    )
    try:
        seen = await ask_all(readers, lambda connection: connection.call(request, MARGIN_SECONDS))
    finally:
        with suppress(RemoteError):
            await writer.call(RemoveToken(token=token), 2)
    return [name for name, sees in seen.values.items() if not sees], {
        n: str(e) for n, e in seen.errors.items()
    }


async def _ready_spares(inspection: Inspection) -> list[AgentConnection]:
    async def prepare(connection: AgentConnection) -> AgentConnection | None:
        with ignoring(TimeoutError, f"look at the checkpoint folder from the spare {connection.name}"):
            async with asyncio.timeout(_SPARE_TIMEOUT):
                await connection.connect()
            async with asyncio.timeout(MARGIN_SECONDS):
                await connection.prepare_environment(inspection.environment, inspection.job, inspection.key)
            return connection
        return None

    answers = await ask_all(map(inspection.pool.connection, inspection.allocation.spares), prepare)
    return [connection for connection in answers.values.values() if connection]
