"""Python stacks, taken from the ranks before they are stopped."""

from prefect_horovod.model.base import Record


class Frame(Record):
    """One call in a Python stack."""

    file: str
    line: int
    function: str
    source: str = ""
    """The text of that line, where the host could read it."""

    def __str__(self) -> str:
        return f"{self.function} ({self.file}:{self.line})"


class Thread(Record):
    """The stack of one thread."""

    main: bool
    frames: list[Frame]
    """Innermost first."""


class Process(Record):
    """One process of a rank. `threads` is empty if it isn't Python, or didn't answer."""

    pid: int
    main: bool
    """Whether it runs the training script, as against a loader that it started or a shell around it."""
    state: str
    """The kernel's letter: R running, S sleeping, D in uninterruptible I/O, T stopped."""
    threads: list[Thread] = []


class StackGroup(Record):
    """Ranks that stand at the same place."""

    ranks: list[int]
    loader: bool = False
    frames: list[Frame]
