"""The connection to one host's agent."""

import asyncio
import signal
import sys
import time
from contextlib import suppress
from typing import Any

from prefect_horovod.model.host import Host, SSHSettings
from prefect_horovod.model.job import Job, plain_names
from prefect_horovod.remote import bundle
from prefect_horovod.remote.channel import Channel
from prefect_horovod.remote.errors import NoAnswer
from prefect_horovod.remote.machine import Machine
from prefect_horovod.ssh.connector import SshConnector
from prefect_horovod.ssh.errors import RemoteError, agent_failure

CALL_TIMEOUT = 30
AGENT_TIMEOUT = 30
_SETUP_TIMEOUT = 130
_PING_TIMEOUT = 10


class AgentConnection:
    """It doesn't reconnect by itself: whoever needs it after a loss calls `connect` again."""

    machine: Machine
    """Set by the first `connect` that succeeds, and renewed by each."""

    def __init__(self, host: Host, ssh: SSHSettings, connector: SshConnector) -> None:
        self.host = host
        self.name = host.name
        self.logins = 0
        self.ping_every = 5.0
        self._ssh = ssh
        self._connector = connector
        self._channel: Channel | None = None
        self._connecting = asyncio.Lock()
        self._pinger: asyncio.Task[None] | None = None
        self._local: asyncio.subprocess.Process | None = None

    @property
    def is_up(self) -> bool:
        return self._channel is not None and self._channel.is_open

    @property
    def last_heard(self) -> float:
        return self._channel.last_heard if self._channel else 0

    @property
    def launch_files(self) -> bytes:
        return bundle.launch_files(compiled=bool(self._channel and self._channel.runs_our_bytecode))

    async def connect(self) -> None:
        """Log in and start the agent, unless it is there. Raises LoginFailed."""
        async with self._connecting:
            if self.is_up:
                return
            channel = await (self._open_local() if self.host.is_local else self._open_ssh())
            try:
                await asyncio.wait_for(channel.start_agent(), AGENT_TIMEOUT)
                hello, _ = await channel.request(
                    "machine.greet", {"state_dir": self._ssh.state_dir}, b"", CALL_TIMEOUT
                )
            except BaseException as error:
                channel.close()
                if isinstance(error, RemoteError | asyncio.TimeoutError):
                    raise agent_failure(self.name, self._ssh.python, error) from None
                raise
            self.machine, self._channel = Machine.model_validate(hello), channel
            self.logins += 1
            self._pinger = asyncio.create_task(self._keep_alive(channel))

    async def call(self, function: str, /, *, deadline: float = CALL_TIMEOUT, **arguments: Any) -> Any:
        """Run the agent's "module.function", within `deadline` seconds. Raises NoAnswer or Refused."""
        return (await self.call_bulk(function, deadline=deadline, **arguments))[0]

    async def call_bulk(
        self, function: str, /, *, deadline: float = CALL_TIMEOUT, blob: bytes = b"", **arguments: Any
    ) -> tuple[Any, bytes]:
        if self._channel is None:
            raise NoAnswer("not connected")
        return await self._channel.request(function, arguments, blob, deadline)

    async def prepare_environment(self, name: str, job: Job, key: str | None = None) -> str:
        """Have the agent keep the ranks' environment under `name`, for this connection. Gives its workdir.

        It runs the set-up command, so it is refused while a job other than `key` runs there.
        """
        workdir: str = await self.call(
            "environment.prepare",
            deadline=_SETUP_TIMEOUT,
            setup=job.setup,
            key=key,
            share=job.share_hosts,
            **_environment(name, job),
        )
        return workdir

    async def recall_environment(self, key: str, job: Job) -> None:
        """Have the agent keep enough of a launched job's environment to watch it. Nothing is run."""
        await self.call("environment.recall", **_environment(key, job))

    def drop(self) -> None:
        if self._pinger:
            self._pinger.cancel()
        if self._channel:
            self._channel.close()

    async def close(self) -> None:
        self.drop()
        if self._local:
            with suppress(ProcessLookupError):
                self._local.send_signal(signal.SIGCONT)  # One that was stopped can't see its input end.
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._local.wait(), 2)

    async def _open_local(self) -> Channel:
        pipe = asyncio.subprocess.PIPE
        # In a session of its own, so that Ctrl-C leaves it alive to stop the job.
        process = self._local = await asyncio.create_subprocess_exec(
            sys.executable,
            *bundle.python_arguments(),
            stdin=pipe,
            stdout=pipe,
            stderr=pipe,
            start_new_session=True,
            limit=1 << 22,
        )
        assert process.stdin and process.stdout and process.stderr
        return Channel(process.stdin, process.stdout, process.stderr, process.stdin.close)

    async def _open_ssh(self) -> Channel:
        return Channel(*await self._connector.run(self.host, bundle.login_command(self._ssh.python)))

    async def _keep_alive(self, channel: Channel) -> None:
        """Renews leases, and notices a connection that died without a word."""
        while channel.is_open:
            await asyncio.sleep(min(self.ping_every, 1))
            asked = time.monotonic()
            if asked - channel.last_heard >= self.ping_every:
                try:
                    await channel.request("session.ping", {}, b"", _PING_TIMEOUT)
                except RemoteError:
                    if channel.last_heard < asked:
                        channel.close()


def _environment(name: str, job: Job) -> dict[str, Any]:
    return {
        "name": name,
        "variables": job.variables(),
        "secret_names": list(job.secrets),
        "plain_names": plain_names(job),
        "workdir": job.workdir,
    }
