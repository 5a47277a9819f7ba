"""Whether all hosts see one checkpoint folder. Else a retry would resume from different files, or none."""

import asyncio
import uuid
from collections.abc import Sequence
from contextlib import suppress

from prefect_horovod.model.cause import Finding
from prefect_horovod.preflight.findings import finding, named, unchecked
from prefect_horovod.preflight.survey import MARGIN, Survey
from prefect_horovod.remote.connection import Link
from prefect_horovod.remote.pool import ask_all
from prefect_horovod.ssh.errors import RemoteError

# NFS can take a moment to show a new file.
_VISIBLE_WITHIN = 3
# A spare that is down mustn't hold the job up. It is checked again before it is used.
_SPARE_TIMEOUT = 2


async def check_checkpoints(survey: Survey) -> list[Finding]:
    if not survey.job.checkpoints:
        return []
    folder = survey.job.checkpoints.folder
    links = [*survey.ready, *await _ready_spares(survey)]
    if len(links) < 2:
        return []
    try:
        apart, silent = await _compare(links[0], links[1:], survey.environment, folder)
        if len(apart) == len(links) - 1 > 1:  # Then it may be the first host that stands apart.
            others, _ = await _compare(links[1], links[2:], survey.environment, folder)
            apart = [links[0].name] if not others else [link.name for link in links]
    except RemoteError as error:
        return unchecked("checkpoints", "disk", {links[0].name: str(error)})
    summary = f"The checkpoint folder {folder} on {named(apart)} is not the one that the other hosts see."
    fix = "Put it on a file system that all hosts and spares share, or a retry can't resume."
    shared = [finding("checkpoints", "error", "disk", summary, fix, apart)] if apart else []
    return shared + unchecked("checkpoints", "disk", silent)


async def _compare(
    writer: Link, readers: Sequence[Link], environment: str, folder: str
) -> tuple[list[str], dict[str, str]]:
    """The readers that don't see the writer's file, and those that gave no answer."""
    token = f".preflight-{uuid.uuid4().hex}"
    where = {"name": environment, "folder": folder, "token": token}
    levels = await writer.call("storage.leave_token", deadline=MARGIN, **where)
    try:
        seen = await ask_all(
            readers,
            lambda link: link.call(
                "storage.sees_token", deadline=MARGIN, levels=levels, timeout=_VISIBLE_WITHIN, **where
            ),
        )
    finally:
        with suppress(RemoteError):
            await writer.call("storage.remove_token", deadline=2, token=token)
    return [name for name, sees in seen.values.items() if not sees], {
        n: str(e) for n, e in seen.errors.items()
    }


async def _ready_spares(survey: Survey) -> list[Link]:
    async def prepare(link: Link) -> Link | None:
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(link.connect(), _SPARE_TIMEOUT)
            await asyncio.wait_for(
                link.prepare_environment(survey.environment, survey.job, survey.key), MARGIN
            )
            return link
        return None

    answers = await ask_all(map(survey.fleet.link, survey.allocation.spares), prepare)
    return [link for link in answers.values.values() if link]
