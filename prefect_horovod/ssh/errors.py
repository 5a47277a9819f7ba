"""The errors of reaching a host."""

import asyncssh

from prefect_horovod.model.errors import Failure, HorovodError

NO_PYTHON = "prefect-horovod: no Python"
"""What the log-in command prints on a host that has none."""
BROKEN = (OSError, asyncssh.Error)
"""What reading or writing raises once a connection has ended."""


class RemoteError(HorovodError):
    """A request got no good answer."""


class LoginFailed(Failure, RemoteError):
    """We couldn't log in and start the agent. `transient` says whether waiting might help."""

    transient: bool = False
    wording: str = ""
    """The summary with "{hosts}" for the name, if it could be said of several hosts at once."""
