"""How the agent says no."""


class AgentError(Exception):
    """A request that can't be met. `kind` is for the launcher to act on, the message for a person."""

    def __init__(self, kind: str, message: str) -> None:
        super().__init__(message)
        self.kind = kind
