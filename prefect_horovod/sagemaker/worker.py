"""Every container but the first: it waits for the leader's verdict, and then ends."""

import asyncio
import time
from contextlib import suppress
from pathlib import Path

from prefect_horovod.agent.runtime.files import read_bytes
from prefect_horovod.agent.server.sagemaker import BEAT, HUNG_UP, STOPPING, VERDICT
from prefect_horovod.model.cause import Cause
from prefect_horovod.model.errors import Failure
from prefect_horovod.sagemaker.verdict import STOPPED, Verdict

SECURITY_GROUP_FIX = (
    "If the job has a VpcConfig, its security group needs an inbound and an outbound rule that allow all "
    "traffic from and to that same group."
)

_POLL_SECONDS = 0.1
# A hang-up has crossed the network, so a leader that lives is back within a second or two.
_HANG_UP_TIMEOUT = 10
_GOODBYE_TIMEOUT = 1


async def follow(folder: Path, leader: str, stop: asyncio.Event, wait: float, silence: float) -> Verdict:
    """The leader has `wait` seconds to get in touch, and may then be silent for `silence`."""
    beat, heard = b"", time.monotonic()
    while not (verdict := read_bytes(str(folder / VERDICT))):
        if (latest := _beat(folder)) != beat:
            beat, heard = latest, time.monotonic()
        if stop.is_set():
            if not beat:
                return STOPPED
            # Ending now would kill this container's ranks before they have saved.
            with suppress(OSError):
                (folder / STOPPING).touch()
        limit = wait if not beat else min(silence, _HANG_UP_TIMEOUT) if beat == HUNG_UP else silence
        if time.monotonic() - heard > limit:
            raise Failure(_leader_lost(leader, limit) if beat else _leader_never_came(leader, limit))
        await asyncio.sleep(_POLL_SECONDS)
    # The leader would try again if its connection ended before the agent's answer.
    leave = time.monotonic() + _GOODBYE_TIMEOUT
    while _beat(folder) != HUNG_UP and time.monotonic() < leave:
        await asyncio.sleep(_POLL_SECONDS)
    return Verdict.model_validate_json(verdict)


def _beat(folder: Path) -> bytes:
    return read_bytes(str(folder / BEAT)).strip()


def _leader_lost(leader: str, seconds: float) -> Cause:
    return Cause(
        category="host_lost",
        summary=f"Nothing has come from {leader}, which leads the job, for {seconds:g} s.",
        fix=f"Read the log stream of {leader}. If it just ends, its container was lost: run again.",
        hosts=[leader],
    )


def _leader_never_came(leader: str, seconds: float) -> Cause:
    return Cause(
        category="network",
        summary=f"{leader}, which leads the job, didn't log in to this container within {seconds:g} s.",
        fix=f"Read the log stream of {leader}. {SECURITY_GROUP_FIX}",
    )
