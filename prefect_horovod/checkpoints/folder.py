"""The checkpoint folder as the hosts see it, and the job's hold on it. No checkpoint is ever changed."""

import asyncio
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NoReturn

from prefect_horovod.agent.server.checkpoints import OWN_STALE_AFTER
from prefect_horovod.checkpoints.layout import Saved, entries_pattern, find_checkpoints
from prefect_horovod.launch.plan import Plan
from prefect_horovod.model.base import Record
from prefect_horovod.model.cause import Cause
from prefect_horovod.model.checkpoints import Checkpoints
from prefect_horovod.model.errors import Failure
from prefect_horovod.remote.connection import CALL_TIMEOUT
from prefect_horovod.remote.errors import AgentError
from prefect_horovod.remote.session import HostSession, JobSession
from prefect_horovod.ssh.errors import RemoteError

_TOUCH_EVERY_SECONDS = 10


class Marker(Record):
    """See the agent's class of that name."""

    key: str
    label: str
    pattern: str | None = None
    since: float | None = None
    finished: str | None = None


class Listing(Record):
    root: str
    files: dict[str, tuple[int, int]]
    """Each one's size and time, by its path from `root`."""
    marker: Marker | None
    count: int = 0


class View(Record):
    """One checkpoint, from one host."""

    size: int | None
    whole: bool | None
    """What its files' formats say, if we know them."""
    problem: str | None = None


class CheckpointFolder:
    """Its requests raise RemoteError."""

    def __init__(self, session: JobSession, settings: Checkpoints) -> None:
        self.settings = settings
        self._session = session
        self._host_session: HostSession | None = None  # Of the last host on which we saw our marker.
        self._touched: tuple[int, float] | None = None  # The marker's time, and since when only we set it.
        self.quiet_for = 0.0
        """For how many seconds we have seen no host show, through the marker, that it runs the job."""

    async def checkpoints(
        self, host_session: HostSession, plan: Plan, deadline: float = CALL_TIMEOUT
    ) -> tuple[list[Saved], Listing]:
        entries = entries_pattern(self.settings)
        listing = Listing.model_validate(await self._call(host_session, "listing", deadline, entries=entries))
        if listing.marker and listing.marker.key == self._session.key:
            self._host_session = host_session
        ranks, local_ranks = plan.size, len(plan.hosts[0].ranks)
        return find_checkpoints(self.settings, listing.root, listing.files, ranks, local_ranks), listing

    async def contents(self, host_session: HostSession, deadline: float = CALL_TIMEOUT) -> Listing:
        return Listing.model_validate(await self._call(host_session, "contents", deadline))

    async def examine(self, host_session: HostSession, saved: Saved, read: bool) -> View:
        return View.model_validate(await self._call(host_session, "examine", names=saved.names, read=read))

    async def hold(self, host_session: HostSession, given_up: Sequence[str]) -> None:
        """Mark it as this job's, and tell the launches `given_up` to write no more. Raises Failure too."""
        mark: dict[str, Any] = {
            "label": self._session.label,
            "pattern": self.settings.pattern,
            "given_up": given_up,
        }
        until = time.monotonic() + OWN_STALE_AFTER + 2
        while True:
            try:
                await self._call(host_session, "hold", **mark)
                self._host_session = host_session
                return
            except AgentError as refusal:
                if refusal.kind not in ("busy", "held"):
                    raise
                if refusal.kind == "busy" or time.monotonic() >= until:
                    summary = f"The checkpoint folder {self.settings.folder} is in use by {refusal}."
                    fix = (
                        "Give each job its own folder, or stop that job on all of its hosts. "
                        "The folder is free two minutes after the last of its processes."
                    )
                    raise Failure(Cause(category="placement", summary=summary, fix=fix)) from None
            await asyncio.sleep(1)

    async def keep_holding(self, host_sessions: Callable[[], Sequence[HostSession]]) -> NoReturn:
        """Between attempts. During one, the hosts do so."""
        self._touched, self.quiet_for = None, 0
        while True:
            await asyncio.sleep(_TOUCH_EVERY_SECONDS if self._touched else 1)
            for host_session in host_sessions()[:2]:
                with suppress(RemoteError):
                    if times := await self._call(host_session, "touch"):
                        self._host_session = host_session
                        self._note_touch(*times)
                        break

    async def release(self, launches: Sequence[str]) -> None:
        if self._host_session:
            with suppress(RemoteError):
                await self._call(self._host_session, "release", 3, launches=launches)

    def _note_touch(self, before: int, after: int) -> None:
        now = time.monotonic()
        since = self._touched[1] if self._touched and self._touched[0] == before else now
        self._touched, self.quiet_for = (after, since), now - since

    async def _call(
        self, host_session: HostSession, function: str, deadline: float = CALL_TIMEOUT, **arguments: Any
    ) -> Any:
        return await host_session.call_within(
            deadline, f"checkpoints.{function}", folder=self.settings.folder, **arguments
        )
