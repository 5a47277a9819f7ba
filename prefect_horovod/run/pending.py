"""Hosts on which we couldn't confirm that an attempt has stopped. The record has them, for any launcher."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import NoReturn

from prefect_horovod.agent.protocol import KillAll
from prefect_horovod.agent.runtime.marker import STALE_AFTER_SECONDS
from prefect_horovod.model.cause import Cause
from prefect_horovod.model.events import Event, now
from prefect_horovod.model.host import Host
from prefect_horovod.model.result import Attempt, Unstopped, launched
from prefect_horovod.remote.connection import AgentConnection
from prefect_horovod.remote.session import JobSession, is_cut_off
from prefect_horovod.ssh.errors import RemoteError

_SWEEP_EVERY_SECONDS, _SWEEP_TIMEOUT = 1, 20


class PendingCleanup:
    """Ends what is left on them once they answer, and says whether it could still do harm."""

    def __init__(
        self, session: JobSession, attempts: Callable[[], Sequence[Attempt]], emit: Callable[[Event], None]
    ) -> None:
        self.harmless: set[str] = set()
        """Cut off from their peers, or what is left there has a SIGKILL waiting and will never run again."""
        self._session, self._attempts, self._emit = session, attempts, emit

    def __iter__(self) -> Iterator[str]:
        return (each.host.name for each in self._left())

    @property
    def is_dangerous(self) -> bool:
        return bool(self._in_doubt())

    def complete_old_record(self, known: Sequence[Host]) -> None:
        """One from before `unstopped` has only the hosts' names."""
        hosts, lasts = {host.name: host for host in known}, self._session.job.lease + self._session.job.grace
        for attempt in self._last_launched():
            if attempt.unstopped is None and attempt.ended_at:
                lease_ends = attempt.ended_at + timedelta(seconds=min(1e9, lasts))
                attempt.unstopped = [
                    Unstopped(host=hosts.get(name) or Host(name=name), lease_ends=lease_ends)
                    for name in attempt.unconfirmed_hosts
                ]

    async def dangers(self, witnesses: Sequence[AgentConnection], folder_quiet_for: float) -> list[Cause]:
        """Old ranks that may still run, and write to the checkpoints that new ones would."""
        for each in self._in_doubt():
            is_quiet = each.marks_folder and folder_quiet_for >= STALE_AFTER_SECONDS
            if is_quiet or await is_cut_off(each.address, witnesses):
                self.harmless.add(each.host.name)
        return [
            _danger(each, self._session.pool.connection(each.host).last_error) for each in self._in_doubt()
        ]

    async def keep_sweeping(self) -> NoReturn:
        while True:
            await asyncio.gather(asyncio.sleep(_SWEEP_EVERY_SECONDS), self.sweep())

    async def sweep(self) -> None:
        await asyncio.gather(*map(self._sweep, self._left()))

    def _last_launched(self) -> list[Attempt]:
        return launched(self._attempts())[-1:]

    def _in_doubt(self) -> list[Unstopped]:
        """Those of earlier attempts were found harmless before the last was launched."""
        return [
            each
            for attempt in self._last_launched()
            for each in attempt.unstopped or []
            if now() < each.lease_ends and each.host.name not in self.harmless
        ]

    def _left(self) -> list[Unstopped]:
        """Without those whose lease has ended, or that have been used again since."""
        left: list[Unstopped] = []
        for attempt in self._attempts():
            left = [each for each in left if not attempt.ranks or each.host.name not in attempt.hosts]
            left += [each for each in attempt.unstopped or [] if now() < each.lease_ends]
        return left

    async def _sweep(self, unstopped: Unstopped) -> None:
        host = self._session.host(unstopped.host)
        host.forget_claim()
        with suppress(RemoteError):
            if await host.call_within(_SWEEP_TIMEOUT, KillAll(key=host.key)):
                self.harmless.add(host.name)
                return
            await self._session.release_hosts([host])
            self.harmless.discard(host.name)
            for attempt in self._attempts():
                if attempt.unstopped:
                    attempt.unstopped = [each for each in attempt.unstopped if each is not unstopped]
            message = f"{host.name} answers again, and nothing of the old attempt runs there."
            self._emit(Event(kind="notice", message=message, hosts=[host.name]))


def _danger(unstopped: Unstopped, last_error: str | None) -> Cause:
    name = unstopped.host.name
    return Cause(
        category="ssh",
        summary=f"We can't confirm that the old ranks on {name} have stopped, nor that it is cut off.",
        fix=f"Make sure that nothing of the job runs on {name}: start its sshd or its container again, or "
        f"power it off. Else a launch waits for its lease to end, at {unstopped.lease_ends:%H:%M} UTC.",
        hosts=[name],
        evidence=[f"{name}: {last_error}"] if last_error else [],
    )
