"""The hosts that one job has claimed, and its launcher's hold on them across reconnections."""

import asyncio
import os
import secrets
import socket
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any

from prefect_horovod.model.errors import Superseded
from prefect_horovod.model.host import Host
from prefect_horovod.model.job import Job
from prefect_horovod.remote.connection import CALL_TIMEOUT, AgentConnection
from prefect_horovod.remote.errors import AgentError, NoAnswer
from prefect_horovod.remote.failures import raise_for
from prefect_horovod.remote.pool import ConnectionPool, ask_all
from prefect_horovod.remote.upload import upload
from prefect_horovod.ssh.errors import RemoteError

_PROBE_TIMEOUT = 1
_RECLAIM_TIMEOUT = 10
_WITNESSES = 3
# Nothing need listen there: a refusal shows life too. Firewalls that close port 22 leave MPI's range open.
_HIGH_PORT = 45_017


class HostSession:
    """One host's part in the job."""

    def __init__(self, session: "JobSession", connection: AgentConnection) -> None:
        self.name = connection.name
        self.connection = connection
        self.was_claimed = False
        self._claimed_boot: str | None = None
        self._session = session
        self._claimed_on = self._prepared_on = self._recalled_on = 0  # By the link's count of connections.
        self._claiming = asyncio.Lock()
        connection.ping_every = min(connection.ping_every, session.job.lease / 4)

    async def claim(self, share: bool) -> None:
        session = self._session
        await self.connection.connect()
        await self._ask(
            "custody.claim",
            owner=session.epoch,
            launcher=session.launcher,
            label=session.label,
            lease=session.job.lease,
            share=share,
            ends_in=session.ends_at.timestamp() - time.time() if session.ends_at else None,
            again=self._claimed_boot == self.connection.machine.boot,
        )
        self._claimed_on, self._claimed_boot = self.connection.logins, self.connection.machine.boot
        self.was_claimed = True

    def forget_claim(self) -> None:
        """From now on, finding nothing of the job on this host is no sign of another launcher."""
        self._claimed_boot = None

    async def prepare(self) -> None:
        """For a launch only, since it runs the set-up command."""
        if self._prepared_on != self.connection.logins and self._session.has_secrets:
            await self.connection.prepare_environment(self._session.key, self._session.job, self._session.key)
            self._prepared_on = self.connection.logins

    async def call(self, function: str, /, *, deadline: float = CALL_TIMEOUT, **arguments: Any) -> Any:
        return (await self.call_bulk(function, deadline=deadline, **arguments))[0]

    async def call_bulk(
        self, function: str, /, *, deadline: float = CALL_TIMEOUT, **arguments: Any
    ) -> tuple[Any, bytes]:
        """Ask about this job, logging in again if need be. Raises a RemoteError, or Superseded."""
        await self._regain()
        try:
            return await self._ask(function, deadline=deadline, **arguments)
        except AgentError as refusal:
            if refusal.kind == "unclaimed":
                self._claimed_on = 0
                await self._regain()
            elif refusal.kind == "unprepared":
                await self.prepare()
            else:
                raise
        return await self._ask(function, deadline=deadline, **arguments)

    async def call_within(self, seconds: float, function: str, /, **arguments: Any) -> Any:
        """Like `call`, for one that is safe to repeat. The time for logging in counts too."""

        async def twice() -> Any:
            with suppress(NoAnswer):  # A connection may have died unnoticed.
                return await self.call(function, deadline=seconds, **arguments)
            return await self.call(function, deadline=seconds, **arguments)

        try:
            return await asyncio.wait_for(twice(), seconds)
        except TimeoutError:
            raise NoAnswer(f"no answer in {seconds:g} s") from None

    async def _regain(self) -> None:
        async with self._claiming:
            if not self.connection.is_up or self._claimed_on != self.connection.logins:
                await self.claim(share=True)
            if (
                self.connection.logins not in (self._prepared_on, self._recalled_on)
                and self._session.has_secrets
            ):
                await self.connection.recall_environment(self._session.key, self._session.job)
                self._recalled_on = self.connection.logins

    async def _ask(self, function: str, /, **arguments: Any) -> tuple[Any, bytes]:
        try:
            return await self.connection.call_bulk(function, key=self._session.key, **arguments)
        except AgentError as refusal:
            if refusal.kind == "superseded":
                raise Superseded(str(refusal)) from None
            raise


class JobSession:
    def __init__(
        self, pool: ConnectionPool, job: Job, key: str, label: str, ends_at: datetime | None = None
    ) -> None:
        self.pool = pool
        self.job = job
        self.key = key
        self.label = label
        self.launcher = f"process {os.getpid()} on {socket.gethostname()} ({secrets.token_hex(2)})"
        self.ends_at = ends_at
        """When a scheduler takes the hosts back. No lease lasts beyond it."""
        self.epoch = int(time.time())  # So it outranks an old claim even on a host that we can't ask now.
        self.has_secrets = True
        """Without the job's secrets nothing can be masked, so the agents are given no environment."""
        self._hosts: dict[str, HostSession] = {}
        self._uploaded: set[str] = set()

    def host(self, host: Host) -> HostSession:
        if host.name not in self._hosts:
            self._hosts[host.name] = HostSession(self, self.pool.connection(host))
        return self._hosts[host.name]

    async def look_for_job(self, hosts: Iterable[Host]) -> list[AgentConnection]:
        """The hosts that know our key. From here on, our claims outrank those that they hold."""
        connections = (await self.pool.connect(hosts, wait=0)).values
        listed = (
            await ask_all(connections.values(), lambda connection: connection.call("custody.jobs"))
        ).values
        owners = {name: job["owner"] for name in listed for job in listed[name] if job["key"] == self.key}
        self.epoch = max(self.epoch, max(owners.values(), default=0) + 1)
        return [connections[name] for name in owners]

    async def was_stopped_by_key(self, connections: Sequence[AgentConnection]) -> bool:
        listed = (
            await ask_all(connections, lambda connection: connection.call("custody.jobs"))
        ).values.values()
        return any((job["key"], job["ending"]) == (self.key, "cancelled") for jobs in listed for job in jobs)

    async def refuse_if_busy(self, connections: Sequence[AgentConnection]) -> None:
        """Raises Failure if another job has one of them. Only a claim keeps them free."""
        if not self.job.share_hosts:
            raise_for(
                await ask_all(
                    connections, lambda connection: connection.call("custody.refuse_if_busy", key=self.key)
                )
            )

    async def claim_hosts(self, hosts: Sequence[Host]) -> list[HostSession]:
        """Claim the hosts for a launch, and give them the job's environment. Raises Failure."""
        raise_for(await self.pool.connect(hosts))
        host_sessions = [self.host(host) for host in hosts]
        until = time.monotonic() + self.job.busy_timeout
        while True:
            claims = await ask_all(
                host_sessions, lambda host_session: host_session.claim(self.job.share_hosts)
            )
            busy = [
                isinstance(error, AgentError) and error.kind == "busy" for error in claims.errors.values()
            ]
            if not busy or not all(busy) or time.monotonic() >= until:
                break
            await self.release_hosts(host_sessions)  # Or two waiting jobs could each hold half.
            await asyncio.sleep(0.5 + secrets.randbelow(100) / 100)
        raise_for(claims)
        # To all or none, so that they never have different code.
        if not self._uploaded.issuperset(
            machines := [host_session.connection.machine.instance for host_session in host_sessions]
        ):
            await upload([host_session.connection for host_session in host_sessions], self.job)
            self._uploaded.update(machines)
        raise_for(await ask_all(host_sessions, HostSession.prepare))
        return host_sessions

    async def reclaim(self, host_sessions: Sequence[HostSession]) -> list[HostSession]:
        """Take command on hosts that have had the job. Gives those that answer."""
        answers = await ask_all(
            host_sessions, lambda host_session: host_session.call_within(_RECLAIM_TIMEOUT, "custody.recall")
        )
        return [host_session for host_session in host_sessions if host_session.name in answers.values]

    async def release_hosts(self, host_sessions: Iterable[HostSession] | None = None) -> None:
        """Remove the job's files from those hosts, else from all, wherever nothing of it still runs."""
        chosen = list(self._hosts.values() if host_sessions is None else host_sessions)
        claimed = [
            host_session
            for host_session in chosen
            if host_session.was_claimed and host_session.connection.is_up
        ]

        async def finish(host_session: HostSession) -> None:
            with suppress(Superseded):
                await host_session.call_within(5, "custody.finish")

        await ask_all(claimed, finish)
        for host_session in chosen:
            host_session.forget_claim()
        for host_session in claimed:
            self._hosts.pop(host_session.name, None)

    async def release_all_but(self, names: Iterable[str]) -> None:
        await self.release_hosts([self._hosts[name] for name in self._hosts.keys() - set(names)])


async def is_cut_off(address: str | None, witnesses: Sequence[AgentConnection]) -> bool:
    """Whether some of a host's peers tried its address, and none found life there."""
    if address is None:
        return False

    async def reaches(witness: AgentConnection, port: int) -> bool | None:
        with suppress(RemoteError):
            question = {"address": address, "port": port, "timeout": _PROBE_TIMEOUT}
            return bool(await witness.call("machine.reaches", deadline=_PROBE_TIMEOUT + 1, **question))
        return None

    answers = await asyncio.gather(
        *(
            reaches(witness, port)
            for witness in [connection for connection in witnesses if connection.is_up][:_WITNESSES]
            for port in (witness.machine.ssh_port or 22, _HIGH_PORT)
        )
    )
    return False in answers and True not in answers
