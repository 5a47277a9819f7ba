"""The leader's line to each container, on which it says that it lives and how the job ended."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from prefect_horovod.agent.protocol import TellEntryPoint
from prefect_horovod.model.cause import Cause
from prefect_horovod.model.errors import Failure
from prefect_horovod.model.folding import fold_hosts
from prefect_horovod.model.host import Host
from prefect_horovod.remote.connection import AgentConnection
from prefect_horovod.remote.errors import causes_of
from prefect_horovod.remote.pool import ConnectionPool
from prefect_horovod.sagemaker.ssh_access import SHARED_KEY_FIX, SshAccess
from prefect_horovod.sagemaker.verdict import Verdict
from prefect_horovod.sagemaker.worker import SECURITY_GROUP_FIX
from prefect_horovod.ssh.errors import RemoteError

_BEAT_EVERY_SECONDS = 0.5
_TELL_TIMEOUT, _GOODBYE_TIMEOUT = 10, 5
_FIRST_NOTICE_SECONDS, _NOTICE_EVERY_SECONDS = 15, 120


class Workers:
    """The leader is one of them, since its ranks too start through its sshd."""

    def __init__(self, hosts: Sequence[Host], access: SshAccess, stop: asyncio.Event) -> None:
        self._access, self._stop = access, stop
        self._pool = ConnectionPool(access.ssh)
        self._awaited: dict[str, RemoteError | None] = dict.fromkeys(host.name for host in hosts)
        self._verdict: Verdict | None = None
        self._ended = asyncio.Event()
        self._lines = {
            host.name: asyncio.create_task(self._keep_line(self._pool.connection(host))) for host in hosts
        }

    async def wait_until_ready(self, seconds: float, log: Callable[[int, str], None]) -> None:
        """Containers start minutes apart, as their data arrives. Raises Failure."""
        began, notice = time.monotonic(), _FIRST_NOTICE_SECONDS
        while self._awaited:
            for line in self._lines.values():
                if line.done():
                    line.result()
            waited = time.monotonic() - began
            errors = {name: error for name, error in self._awaited.items() if error}
            # The key is part of the image, so waiting won't bring it.
            if refusing := {name: e for name, e in errors.items() if "permission denied" in str(e)}:
                raise Failure(causes_of(refusing)[0].model_copy(update={"fix": SHARED_KEY_FIX}))
            if waited > seconds:
                raise Failure(self._absence(errors, waited))
            if waited > notice:
                notice += _NOTICE_EVERY_SECONDS
                absence = self._absence(errors, waited)
                log(logging.WARNING, f"{absence.summary} {absence.fix} Waiting up to {seconds:g} s in all.")
            await asyncio.sleep(0.05)

    async def dismiss(self, verdict: Verdict) -> None:
        self._verdict = verdict
        self._ended.set()
        if reached := [line for name, line in self._lines.items() if name not in self._awaited]:
            await asyncio.wait(reached, timeout=_GOODBYE_TIMEOUT)
        for line in self._lines.values():
            line.cancel()
        await asyncio.gather(*self._lines.values(), return_exceptions=True)
        await self._pool.close()

    async def _keep_line(self, connection: AgentConnection) -> None:
        while True:
            try:
                await connection.connect()
                verdict = self._verdict.model_dump_json() if self._verdict else None
                request = TellEntryPoint(folder=str(self._access.folder), verdict=verdict)
                if await connection.call(request, _TELL_TIMEOUT):
                    self._stop.set()
                self._awaited.pop(connection.name, None)
                if verdict:
                    return connection.drop()
            except RemoteError as error:
                if connection.name in self._awaited:
                    self._awaited[connection.name] = error
                await asyncio.sleep(_BEAT_EVERY_SECONDS)
            with suppress(TimeoutError):
                async with asyncio.timeout(_BEAT_EVERY_SECONDS):
                    await self._ended.wait()

    def _absence(self, errors: dict[str, RemoteError], waited: float) -> Cause:
        hosts = list(self._awaited)
        opening = f"After {waited:.0f} s, {fold_hosts(hosts)} can't be used yet."
        summary = " ".join([opening, *(cause.summary for cause in causes_of(errors)[:3])])
        if len(errors) < len(hosts) or any("firewall" in str(error) for error in errors.values()):
            return Cause(category="network", summary=summary, fix=SECURITY_GROUP_FIX, hosts=hosts)
        fix = "Read the log stream of each: it may still be fetching data, or may not run this entry point."
        return Cause(category="ssh", summary=summary, fix=fix, hosts=hosts)
