"""The errors of reaching a host."""

from prefect_horovod.model.errors import Failure, HorovodError

NO_PYTHON = "prefect-horovod: no Python"
"""What the log-in command prints on a host that has none."""


class RemoteError(HorovodError):
    """A request got no good answer."""


class LoginFailed(Failure, RemoteError):
    """We couldn't log in and start the agent. `passing` says whether waiting might help."""

    passing: bool = False
    wording: str = ""
    """The summary with "{hosts}" for the name, if it could be said of several hosts at once."""
