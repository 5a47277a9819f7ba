"""The hosts that one job has claimed, and its launcher's hold on them across reconnections."""

import asyncio
import os
import secrets
import socket
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import datetime
from typing import TypeVar

from prefect_horovod.agent import protocol
from prefect_horovod.agent.protocol import ErrorKind
from prefect_horovod.model.concurrency import timeout_while_awake
from prefect_horovod.model.errors import Superseded
from prefect_horovod.model.host import Host
from prefect_horovod.model.job import Job
from prefect_horovod.model.log import ignoring
from prefect_horovod.remote.connection import CALL_TIMEOUT, AgentConnection, environment_spec
from prefect_horovod.remote.errors import NoAnswer, RequestRefused, is_refusal
from prefect_horovod.remote.pool import Answers, ConnectionPool, ask_all, raise_for
from prefect_horovod.remote.upload import upload
from prefect_horovod.ssh.errors import RemoteError

T = TypeVar("T")

MOST_WITNESSES = 3
_PROBE_TIMEOUT = 1
_RECLAIM_TIMEOUT, _RELEASE_TIMEOUT = 10, 5
# Nothing need listen there: a refusal shows life too. Firewalls that close port 22 leave MPI's range open.
_HIGH_PORT = 45_017


class HostSession:
    """One host's part in a job. Its requests log in again, and claim the job again, as needed."""

    def __init__(self, session: "JobSession", connection: AgentConnection) -> None:
        self.name = connection.name
        self.key = session.key
        self.connection = connection
        self.was_claimed = False
        self._claimed_boot: str | None = None
        self._session = session
        self._claimed_on = self._prepared_on = self._recalled_on = 0  # By the connection's count of log-ins.
        self._claiming = asyncio.Lock()
        connection.ping_every = min(connection.ping_every, session.job.lease / 4)

    async def claim(self, share: bool) -> None:
        session, connection = self._session, self.connection
        await connection.connect()
        await self._ask(
            protocol.ClaimJob(
                key=self.key,
                epoch=session.epoch,
                launcher=session.launcher,
                label=session.label,
                lease=session.job.lease,
                share=share,
                ends_in=session.ends_at.timestamp() - time.time() if session.ends_at else None,
                again=self._claimed_boot == connection.machine.boot,
            )
        )
        self._claimed_on, self._claimed_boot = connection.logins, connection.machine.boot
        self.was_claimed = True

    def forget_claim(self) -> None:
        """From now on, finding nothing of the job on this host is no sign of another launcher."""
        self._claimed_boot = None

    async def prepare(self) -> None:
        """Give the agent the job's environment. For a launch only, since it runs the set-up command."""
        if self._prepared_on != self.connection.logins and self._session.has_secrets:
            await self.connection.prepare_environment(self.key, self._session.job, self.key)
            self._prepared_on = self.connection.logins

    async def call(self, request: protocol.Request[T], timeout: float = CALL_TIMEOUT) -> T:
        """Raises a RemoteError, or Superseded."""
        try:
            await self._regain()
            return await self._ask(request, timeout)
        except RequestRefused as refusal:
            if refusal.kind is ErrorKind.UNCLAIMED:
                self._claimed_on = 0
                await self._regain()
            elif refusal.kind is ErrorKind.UNPREPARED:
                await self.prepare()
            else:
                raise
        return await self._ask(request, timeout)

    async def call_within(self, seconds: float, request: protocol.Request[T]) -> T:
        """Like `call`, for a request that is safe to repeat. The time for logging in counts too."""
        try:
            async with timeout_while_awake(seconds):
                with suppress(NoAnswer):  # A connection may have died unnoticed.
                    return await self.call(request, seconds)
                return await self.call(request, seconds)
        except TimeoutError:
            error = NoAnswer(f"no answer in {seconds:g} s")
            self.connection.note_error(type(request).__name__, self.connection.last_error or str(error))
            raise error from None

    async def _regain(self) -> None:
        connection, session = self.connection, self._session
        async with self._claiming:
            if not connection.is_up or self._claimed_on != connection.logins:
                await self.claim(share=True)
            if connection.logins not in (self._prepared_on, self._recalled_on) and session.has_secrets:
                await self._ask(protocol.RecallEnvironment(spec=environment_spec(self.key, session.job)))
                self._recalled_on = connection.logins

    async def _ask(self, request: protocol.Request[T], timeout: float = CALL_TIMEOUT) -> T:
        try:
            return await self.connection.call(request, timeout)
        except RequestRefused as refusal:
            if refusal.kind is ErrorKind.SUPERSEDED:
                raise Superseded(str(refusal)) from None
            raise


class JobSession:
    """One launcher's command of one job, on all of its hosts.

    `ends_at` is when a scheduler takes the hosts back, and no lease lasts beyond it. Without the job's
    secrets nothing can be masked, so unless it `has_secrets` the agents are given no environment.
    """

    def __init__(
        self,
        pool: ConnectionPool,
        job: Job,
        key: str,
        label: str,
        ends_at: datetime | None = None,
        has_secrets: bool = True,
    ) -> None:
        self.pool = pool
        self.job = job
        self.key = key
        self.label = label
        self.launcher = f"process {os.getpid()} on {socket.gethostname()} ({secrets.token_hex(2)})"
        self.ends_at = ends_at
        # So it outranks an old claim even on a host that we can't ask now, and no two launchers tie.
        self.epoch = int(time.time() * 1e6)
        self.has_secrets = has_secrets
        self._hosts: dict[str, HostSession] = {}
        self._uploaded: set[str] = set()

    def host(self, host: Host) -> HostSession:
        if host.name not in self._hosts:
            self._hosts[host.name] = HostSession(self, self.pool.connection(host))
        return self._hosts[host.name]

    async def look_for_job(self, hosts: Iterable[Host]) -> list[AgentConnection]:
        """The hosts that know our key. From here on, our claims outrank those that they hold."""
        connections = (await self.pool.connect(hosts, wait=0)).values
        found = await self._find_own(connections.values())
        self.epoch = max([self.epoch, *(job.epoch + 1 for job in found.values())])
        return [connections[name] for name in found]

    async def was_stopped_by_key(self, connections: Iterable[AgentConnection]) -> bool:
        return any(job.ending == "cancelled" for job in (await self._find_own(connections)).values())

    async def refuse_if_busy(self, connections: Sequence[AgentConnection]) -> None:
        """Raises Failure if another job has one of them. Only a claim keeps them free."""
        if not self.job.share_hosts:
            raise_for(await ask_all(connections, lambda each: each.call(protocol.RefuseIfBusy(key=self.key))))

    async def claim_hosts(self, hosts: Sequence[Host]) -> list[HostSession]:
        """Claim the hosts for a launch, and give them the job's code and environment. Raises Failure."""
        raise_for(await self.pool.connect(hosts))
        claimed = [self.host(host) for host in hosts]
        until = time.monotonic() + self.job.busy_timeout
        while True:
            claims = await ask_all(claimed, lambda host: host.claim(self.job.share_hosts))
            busy = [is_refusal(error, ErrorKind.BUSY) for error in claims.errors.values()]
            if not busy or not all(busy) or time.monotonic() >= until:
                break
            await self.release_hosts(claimed)  # Or two waiting jobs could each hold half.
            await asyncio.sleep(0.5 + secrets.randbelow(100) / 100)
        raise_for(claims)
        # To all or none, so that they never have different code.
        if not self._uploaded.issuperset(machines := [host.connection.machine.instance for host in claimed]):
            await upload([host.connection for host in claimed], self.job)
            self._uploaded.update(machines)
        raise_for(await ask_all(claimed, HostSession.prepare))
        return claimed

    async def reclaim(self, hosts: Sequence[HostSession]) -> list[HostSession]:
        """Take command on hosts that have had the job. Gives those that answer."""
        answers = await ask_all(hosts, lambda host: host.call_within(_RECLAIM_TIMEOUT, protocol.Ping()))
        return [host for host in hosts if host.name in answers.values]

    async def release_hosts(self, hosts: Iterable[HostSession] | None = None) -> None:
        """Remove the job's files from those hosts, else from all, wherever nothing of it still runs."""
        chosen = list(self._hosts.values() if hosts is None else hosts)
        claimed = [host for host in chosen if host.was_claimed and host.connection.is_up]

        async def release(host: HostSession) -> None:
            with ignoring(Superseded, f"release {host.name}"):
                await host.call_within(_RELEASE_TIMEOUT, protocol.ReleaseJob(key=self.key))

        await ask_all(claimed, release)
        for host in chosen:
            host.forget_claim()
        for host in claimed:
            self._hosts.pop(host.name, None)

    async def release_all_but(self, names: Iterable[str]) -> None:
        kept = set(names)
        await self.release_hosts([host for name, host in self._hosts.items() if name not in kept])

    async def _find_own(self, connections: Iterable[AgentConnection]) -> dict[str, protocol.JobInfo]:
        listed = (await list_jobs(connections)).values
        return {name: job for name, jobs in listed.items() for job in jobs if job.key == self.key}


async def list_jobs(connections: Iterable[AgentConnection]) -> Answers[list[protocol.JobInfo]]:
    return await ask_all(connections, lambda connection: connection.call(protocol.ListJobs()))


async def is_cut_off(address: str | None, witnesses: Sequence[AgentConnection]) -> bool:
    """Whether some of a host's peers tried its address, and none found life there."""
    if address is None:
        return False

    async def reaches(witness: AgentConnection, port: int) -> bool | None:
        with suppress(RemoteError):
            request = protocol.Reaches(address=address, port=port, timeout=_PROBE_TIMEOUT)
            return await witness.call(request, _PROBE_TIMEOUT + 1)
        return None

    answers = await asyncio.gather(
        *(
            reaches(witness, port)
            for witness in [each for each in witnesses if each.is_up][:MOST_WITNESSES]
            for port in (witness.machine.ssh_port or 22, _HIGH_PORT)
        )
    )
    return False in answers and True not in answers
