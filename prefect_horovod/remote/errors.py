"""The ways in which a request to a host can fail."""

from prefect_horovod.ssh.errors import RemoteError


class NoAnswer(RemoteError):
    """The connection is gone, or the deadline has passed. The request may have been carried out."""


class AgentError(RemoteError):
    """The agent said no. `kind` is its `AgentError`'s, or "os" with an `errno`, or "bug"."""

    def __init__(self, kind: str, message: str, errno: int | None = None) -> None:
        super().__init__(kind, message, errno)
        self.kind = kind
        self.message = message
        self.errno = errno

    def __str__(self) -> str:
        return self.message
