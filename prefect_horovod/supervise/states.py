"""What a host reports of each process that runs under a wrapper there. Times are that host's."""

import signal

from prefect_horovod.model.base import Record


class Note(Record):
    """From the hooks inside a rank's Python."""

    at: float
    pid: int
    forked: bool = False
    alive: bool = True
    type: str = ""
    message: str = ""
    traceback: str = ""
    thread: str | None = None
    status: int | None = None


class State(Record):
    child: tuple[int, int]
    started: float
    ended: float | None = None
    exit_code: int | None = None
    signal: int | None = None
    told_to_end: bool = False
    vanished: bool = False
    """Its wrapper is gone, and had no time to say how it ended."""
    dropped_until: int = 0
    """Its host's disk was full, and some output before this offset is lost."""
    paused: bool = False
    stuck_exiting: bool = False
    inner_launcher: str | None = None
    raised: Note | None = None
    thread_raised: Note | None = None
    exiting: Note | None = None
    exiting_with: Note | None = None

    @property
    def is_over(self) -> bool:
        return self.ended is not None or self.vanished

    @property
    def signal_name(self) -> str | None:
        if self.signal is None:
            return None
        try:
            return signal.Signals(self.signal).name
        except ValueError:
            return f"SIG{self.signal}"


class HostReport(Record):
    restarted: bool = False
    forgotten: bool = False
    """Nothing of the attempt runs there, and its files are gone."""
    ending: str | None = None
    """Why the host has ended the job without us."""
    stopping: float | None = None
    """When we, or the host, began to stop the ranks."""
    stopped_for: str | None = None
    """The verdict that led to that."""
    silence: float | None = None
    """For how long the job had made no progress by then."""
    states: dict[str, State] = {}

    def rank(self, rank: int) -> State | None:
        return self.states.get(f"rank-{rank}")

    def ended_by_itself(self, state: State) -> bool:
        if state.ended is None:
            return state.vanished and self.stopping is None
        return self.stopping is None or state.ended < self.stopping

    def has_finished(self, state: State | None) -> bool:
        return bool(state and state.exit_code == 0 and self.ended_by_itself(state) and not state.told_to_end)

    def has_failed(self, state: State) -> bool:
        return state.stuck_exiting or (self.ended_by_itself(state) and state.exit_code != 0)
