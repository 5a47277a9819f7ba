"""An Airflow SSH connection as our own log-in settings."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from airflow.providers.ssh.hooks.ssh import SSHHook

from prefect_horovod.model.errors import BadInput
from prefect_horovod.model.run_folder import home

_NO_HOST = "no-host.invalid"


def read_connection(conn_id: str) -> tuple[str | None, dict[str, Any]]:
    """A connection's host, and its fields of `SSHSettings`, read by the hook as for SSHOperator."""
    connection = SSHHook.get_connection(conn_id)
    try:
        # With a made-up host, the hook takes nothing from ~/.ssh/config that is meant for one host only.
        hook = SSHHook(ssh_conn_id=conn_id, remote_host=_NO_HOST)
    except Exception as error:
        raise BadInput(f"the connection {conn_id!r} can't be used: {error}") from None
    extra = connection.extra_dejson
    settings = {
        "user": connection.login,
        "port": connection.port,
        "password": connection.password,
        "key_file": extra.get("key_file"),
        "private_key": extra.get("private_key"),
        "passphrase": extra.get("private_key_passphrase") or connection.password,
        "connect_timeout": hook.conn_timeout,
        "host_keys": "accept-new" if hook.no_host_key_check else None,
        "known_hosts": _known_hosts(hook),
    }
    return connection.host or None, {name: value for name, value in settings.items() if value}


def _known_hosts(hook: SSHHook) -> str | None:
    if hook.host_key is None:
        return os.devnull if hook.no_host_key_check and hook.allow_host_key_change else None
    # The hook expects that key of whichever host it is pointed at, besides those that the user knows.
    content = f"* {hook.host_key.get_name()} {hook.host_key.get_base64()}\n".encode()
    with suppress(OSError):
        content += Path("~/.ssh/known_hosts").expanduser().read_bytes()
    # It outlasts the task, since `prefect-horovod stop` may need it.
    file = home() / "known_hosts" / hashlib.sha256(content).hexdigest()[:16]
    file.parent.mkdir(parents=True, exist_ok=True)
    draft = file.with_suffix(f".{os.getpid()}")
    draft.write_bytes(content)
    return str(draft.replace(file))
