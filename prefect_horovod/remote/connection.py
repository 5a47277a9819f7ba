"""The connection to one host's agent."""

import asyncio
import time
from typing import TypeVar

from prefect_horovod.agent import protocol
from prefect_horovod.model.host import Host, SSHSettings
from prefect_horovod.model.job import Job, plain_names
from prefect_horovod.model.log import log
from prefect_horovod.remote import bundle
from prefect_horovod.remote.errors import NoAnswer
from prefect_horovod.remote.machine import Machine
from prefect_horovod.remote.transport import Channel, Transport
from prefect_horovod.ssh.errors import LoginFailed, RemoteError, agent_failure

T = TypeVar("T")

CALL_TIMEOUT = 30
_SETUP_TIMEOUT = 130
_PING_TIMEOUT = 10


class AgentConnection:
    """Typed requests to one host's agent. After a loss, whoever needs it calls `connect` again.

    Every log-in and request that fails is logged here, so a caller may pass over one in silence.
    """

    machine: Machine
    """Set by the first `connect` that succeeds, and renewed by each."""

    def __init__(self, host: Host, ssh: SSHSettings, transport: Transport) -> None:
        self.host = host
        self.name = host.name
        self.logins = 0
        self.ping_every = 5.0
        self.last_error: str | None = None
        """Why the last log-in or request failed, if it did."""
        self._ssh = ssh
        self._transport = transport
        self._channel: Channel | None = None
        self._connecting = asyncio.Lock()
        self._pinger: asyncio.Task[None] | None = None

    @property
    def is_up(self) -> bool:
        return self._channel is not None and self._channel.is_open

    @property
    def launch_files(self) -> bytes:
        return bundle.launch_files(compiled=bool(self._channel and self._channel.runs_our_bytecode))

    async def connect(self) -> None:
        """Log in and start the agent, unless it is there. Raises LoginFailed."""
        async with self._connecting:
            if self.is_up:
                return
            try:
                self._channel, self.machine = await self._log_in()
            except LoginFailed as failure:
                self.note_error("the log-in", failure.cause.summary)
                raise
            self.logins, self.last_error = self.logins + 1, None
            if self.logins > 1:
                log.info("%s: logged in again.", self.name)
            self._pinger = asyncio.create_task(self._keep_alive(self._channel))

    async def call(self, request: protocol.Request[T], timeout: float = CALL_TIMEOUT) -> T:
        """Raises NoAnswer or RequestRefused."""
        if self._channel is None:
            raise NoAnswer("not connected")
        try:
            reply = await self._channel.request(request, timeout)
        except RemoteError as error:
            self.note_error(type(request).__name__, str(error))
            raise
        self.last_error = None
        return reply

    async def prepare_environment(self, name: str, job: Job, key: str | None = None) -> None:
        """Have the agent keep the ranks' environment under `name`, for this connection.

        It runs the set-up command, so it is refused while a job other than `key` runs there.
        """
        spec = environment_spec(name, job)
        request = protocol.PrepareEnvironment(spec=spec, setup=job.setup, key=key, share=job.share_hosts)
        await self.call(request, _SETUP_TIMEOUT)

    def drop(self) -> None:
        if self._pinger:
            self._pinger.cancel()
        if self._channel:
            self._channel.close()

    async def _log_in(self) -> tuple[Channel, Machine]:
        channel = await self._transport.open(self.host)
        try:
            hello = protocol.Hello(version=protocol.VERSION, state_dir=self._ssh.state_dir)
            return channel, Machine.model_validate(
                await channel.request(hello, CALL_TIMEOUT), from_attributes=True
            )
        except BaseException as error:
            channel.close()
            if isinstance(error, RemoteError):
                raise agent_failure(self.name, self._ssh.python, error) from None
            raise

    async def _keep_alive(self, channel: Channel) -> None:
        """Renews leases, and notices a connection that died without a word."""
        while channel.is_open:
            await asyncio.sleep(min(self.ping_every, 1))
            asked = time.monotonic()
            if asked - channel.last_heard >= self.ping_every:
                try:
                    await channel.request(protocol.Ping(), _PING_TIMEOUT)
                except RemoteError as error:
                    if channel.last_heard < asked:
                        self.note_error("Ping", str(error))
                        channel.close()

    def note_error(self, doing: str, error: str) -> None:
        self.last_error = error
        log.debug("%s: %s failed: %s", self.name, doing, error)


def environment_spec(name: str, job: Job) -> protocol.EnvironmentSpec:
    return protocol.EnvironmentSpec(
        name=name,
        variables=job.variables(),
        secret_names=list(job.secrets),
        plain_names=plain_names(job),
        workdir=job.workdir,
    )
