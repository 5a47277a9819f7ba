"""Lets the leader into this container: an sshd, and a Python for the agent with the container's variables.

A log-in gets none of those variables, and some, such as the address of the role's credentials, differ from
one container to the next. So each container hands on its own, from memory.
"""

import asyncio
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from prefect_horovod.agent.protocol import AgentError
from prefect_horovod.agent.runtime.files import read_bytes
from prefect_horovod.agent.server.jobs import private_folder
from prefect_horovod.agent.server.sagemaker import BEAT
from prefect_horovod.hosts.commands import run_command
from prefect_horovod.model.cause import Cause
from prefect_horovod.model.errors import BadInput, Failure
from prefect_horovod.model.host import SSHSettings
from prefect_horovod.sagemaker import enter

SHARED_KEY_FIX = (
    "Give all containers one key, in the Dockerfile: RUN ssh-keygen -q -t ed25519 -N '' -f ~/.ssh/id_ed25519 "
    "&& cp ~/.ssh/id_ed25519.pub ~/.ssh/authorized_keys"
)

_FOLDER = "/tmp/prefect-horovod-sagemaker"
_SSHD_TIMEOUT = 30


@dataclass(frozen=True)
class SshAccess:
    """How the leader logs in to each container."""

    folder: Path
    """Has the same path in every container."""
    ssh: SSHSettings


@asynccontextmanager
async def open_ssh_access(name: str) -> AsyncIterator[SshAccess]:
    """Let the leader in. Once the leader can start an agent here, it takes this container to be ready."""
    sshd, port = await _configured_sshd(name)
    with _folder() as folder, _agent_python(folder) as python:
        async with _listening(name, sshd, port):
            # The names are new with each job, so a key can't be known beforehand.
            known_hosts = str(folder / "known_hosts")
            yield SshAccess(
                folder, SSHSettings(port=port, python=python, host_keys="accept-new", known_hosts=known_hosts)
            )


def find_sshd(name: str) -> str:
    if sshd := shutil.which("sshd", path=f"/usr/sbin:{os.environ.get('PATH', '')}"):
        return os.path.abspath(sshd)
    fix = f"Add to the Dockerfile: RUN apt-get update && apt-get install -y openssh-server. {SHARED_KEY_FIX}"
    summary = "The image has no sshd, which a job on several hosts needs."
    raise Failure(Cause(category="toolchain", summary=summary, fix=fix, hosts=[name]))


async def _configured_sshd(name: str) -> tuple[str, int]:
    sshd = find_sshd(name)
    with suppress(OSError):
        os.makedirs("/run/sshd", exist_ok=True)
    with suppress(OSError):
        if not any(Path("/etc/ssh").glob("ssh_host_*_key")):
            await run_command(["ssh-keygen", "-A"], _SSHD_TIMEOUT)
    settings = await run_command([sshd, "-T"], _SSHD_TIMEOUT)
    if not (port := re.search(rb"(?m)^port (\d+)", settings.stdout)):
        raise _sshd_failed(name, " ".join(settings.stderr.decode(errors="replace").split())[-300:])
    return sshd, int(port[1])


@asynccontextmanager
async def _listening(name: str, sshd: str, port: int) -> AsyncIterator[None]:
    """An sshd that the image has started already is used, and left running."""
    if _is_open(port):
        yield
        return
    process = subprocess.Popen([sshd, "-D", "-e", "-o", "LogLevel=ERROR"], stdin=subprocess.DEVNULL)
    try:
        deadline = asyncio.get_running_loop().time() + _SSHD_TIMEOUT
        while not _is_open(port):
            if process.poll() is not None or asyncio.get_running_loop().time() > deadline:
                raise _sshd_failed(name, f"it doesn't listen on port {port}")
            await asyncio.sleep(0.05)
        yield
    finally:
        process.kill()
        process.wait()


def _is_open(port: int) -> bool:
    """From the kernel's tables, since a connection that says nothing makes sshd complain."""
    tables = read_bytes("/proc/net/tcp") + read_bytes("/proc/net/tcp6")
    return bool(re.search(rb":%04X 0+:0000 0A " % port, tables))


def _sshd_failed(name: str, reason: str) -> Failure:
    fix = "Run `sshd -D -e` in the image, as its user, and mend what it reports."
    return Failure(
        Cause(category="ssh", summary=f"sshd can't start on {name}: {reason}", fix=fix, hosts=[name])
    )


@contextmanager
def _folder() -> Iterator[Path]:
    try:
        folder = Path(private_folder(_FOLDER, create=True))
    except (OSError, AgentError) as error:
        raise BadInput(f"can't use {_FOLDER}: {error}") from None
    for stale in folder.iterdir():
        stale.unlink()
    (folder / BEAT).write_bytes(b" ")
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _agent_python(folder: Path) -> Iterator[str]:
    with open(os.memfd_create("variables"), "w") as variables:
        json.dump(dict(os.environ), variables)
        variables.flush()
        command = [sys.executable, "-IS", enter.__file__, f"/proc/{os.getpid()}/fd/{variables.fileno()}"]
        draft = folder / "python.new"
        draft.write_text(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
        draft.chmod(0o700)
        yield str(draft.replace(folder / "python"))
