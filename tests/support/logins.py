"""Logging in with the package's own client, and keys made by OpenSSH."""

import subprocess
from pathlib import Path

from prefect_horovod.agent import protocol
from prefect_horovod.model.host import Host, SSHSettings
from prefect_horovod.remote.errors import causes_of
from prefect_horovod.remote.pool import ConnectionPool


async def log_in(*hosts, like=None, **settings):
    """The causes for which the hosts (or their names) couldn't be reached, with the settings `like` some."""
    ssh = SSHSettings(**{**(like.model_dump(exclude_unset=True) if like else {}), **settings})
    async with ConnectionPool(ssh) as pool:
        answers = await pool.connect(host if isinstance(host, Host) else Host(name=host) for host in hosts)
        for connection in answers.values.values():
            await connection.call(protocol.Ping())
    return causes_of(answers.errors)


async def refusal(*hosts, **settings):
    """The one cause that logging in must fail with."""
    (cause,) = await log_in(*hosts, **settings)
    return cause


def ssh_keygen(*arguments):
    return subprocess.check_output(["ssh-keygen", "-q", *map(str, arguments)], text=True)


def new_key(path, *options, passphrase=""):
    ssh_keygen("-t", "ed25519", "-a", 1, "-N", passphrase, "-f", path, *options)
    return path


def public(key):
    return Path(f"{key}.pub").read_text()


def configure(dot_ssh, text):
    """Put lines before the others in ~/.ssh/config, where they prevail."""
    config = dot_ssh / "config"
    config.write_text(f"{text}\n{config.read_text()}")
