"""The record of a run: what `result.json` holds."""

from datetime import datetime
from typing import Literal

from prefect_horovod.model.base import Record
from prefect_horovod.model.cause import Cause, Finding
from prefect_horovod.model.events import Event
from prefect_horovod.model.host import Host
from prefect_horovod.model.stacks import StackGroup

FORMAT = 1

Status = Literal["running", "succeeded", "failed", "cancelled"]
Role = Literal["running", "finished", "culprit", "failed", "failed_after", "stopped", "unknown"]
Method = Literal["mpi", "direct"]
Action = Literal["stop", "retry", "replace"]


class Rank(Record):
    """`exit_code` and `signal` are both None for a rank whose end nobody saw."""

    rank: int
    host: str
    exit_code: int | None = None
    signal: str | None = None
    log: str
    """Relative to the run folder."""
    local_rank: int = 0
    gpu: int | None = None
    """The GPU that goes with its local rank."""
    duration: float | None = None
    role: Role = "running"


class Timing(Record):
    """Where an attempt's seconds went."""

    starting: float = 0
    """From the launch to the first progress."""
    training: float = 0
    """From the first progress to the last."""
    undetected: float = 0
    """From the last progress until we ended a failed attempt."""
    recovering: float = 0
    """From then until the next launch."""


class Unstopped(Record):
    """A host on which ranks of an attempt that has ended may still run."""

    host: Host
    address: str | None = None
    """At which its peers reach it."""
    lease_ends: datetime
    """By then it has ended them itself."""
    marks_folder: bool = False
    """Whether it keeps the checkpoint folder's mark fresh for as long as they run."""


class Attempt(Record):
    number: int
    hosts: list[str]
    launcher: Method = "mpi"
    """How its ranks were started."""
    cause: Cause | None = None
    unconfirmed_hosts: list[str] = []
    unstopped: list[Unstopped] | None = None
    """Those of `unconfirmed_hosts` that are still in doubt. None until it has ended, and in older records."""
    may_have_finished: bool = False
    """No rank is known not to have finished: those that we didn't see finish, we didn't see at all."""
    ranks: list[Rank] = []
    started_at: datetime
    ended_at: datetime | None = None
    resumed_from: int | None = None
    """The step of the checkpoint that it began from."""
    resumed_stamp: str | None = None
    """Tells that checkpoint from one of the same step that is written later."""
    checkpoint_fault: Literal["damaged", "unseen"] | None = None
    """Whether it failed because that checkpoint is damaged, or because a host doesn't see it."""
    trained: bool = False
    """Whether it got past start-up."""
    first_step: int | None = None
    last_step: int | None = None
    highest_step: int | None = None
    stride: int | None = None
    """The steps between two that it logged."""
    steps_per_second: float | None = None
    longest_gap: float = 0
    """The longest silence that the job has come back from, in this attempt or an earlier one."""
    saved_step: int | None = None
    """The newest complete checkpoint when it ended."""
    steps_lost: int | None = None
    losses: list[tuple[int, float]] = []
    """(step, loss), thinned to at most 1,000 points."""
    timing: Timing = Timing()
    stacks: list[StackGroup] = []
    files: list[str] = []
    """mpirun's log, its daemons' and the job's own log files, relative to the run folder."""
    action: Action | None = None
    """What was decided after its failure."""
    next_step: str | None = None
    """The same, in words."""

    @property
    def saved_anew(self) -> bool:
        return self.saved_step is not None and (
            self.resumed_from is None or self.saved_step > self.resumed_from
        )


class Result(Record):
    format: int = FORMAT
    status: Status = "running"
    cause: Cause | None = None
    attempts: list[Attempt] = []
    key: str
    """Names the job on its hosts."""
    name: str = "train"
    run_dir: str = ""
    findings: list[Finding] = []
    """What preflight found."""
    events: list[Event] = []
    total_steps: int | None = None
    stopped_short_at: int | None = None
    """The step at which a job that succeeded ended, if that is short of `total_steps`."""
    effective_time: float | None = None
    """The share of the run's time, from 0 to 1, that went into training that was kept."""


def launch_id(started_at: datetime) -> str:
    """Tells an attempt from all others. A launcher that lacks the run's record counts from 1 again."""
    return f"{started_at.timestamp():.6f}"
