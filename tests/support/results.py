"""Results and run folders for the tests of their views."""

from datetime import UTC, datetime, timedelta

from prefect_horovod.model.cause import Cause
from prefect_horovod.model.result import Attempt, Rank, Result
from prefect_horovod.model.run_folder import RunFolder
from prefect_horovod.model.stacks import Frame, StackGroup

START = datetime(2026, 3, 1, 2, 0, tzinfo=UTC)
AWKWARD = "``` | <img src=x onerror=alert(1)> </details> **b** [a](b) "
AWKWARD += "\x1b[31mred\x1b[0m a\0b [/bold] é 🙂 \\ &amp; _c_"
AWKWARD_SHOWN = AWKWARD.replace("\x1b[31m", "").replace("\x1b[0m", "").replace("\0", "")


def write_log(folder, rank, data):
    folder.start_log(rank.log)
    (folder.path / rank.log).write_bytes(data if isinstance(data, bytes) else data.encode())


def attempt(folder, number=1, *, ranks=4, culprit=None, steps=(0, 100), running=False, log=None):
    """Eight ranks a host. `log` gives a rank's output from its number."""
    members = [
        Rank(
            rank=r,
            host=f"n{r // 8 + 1}",
            gpu=r % 8,
            log=folder.log_name(number, f"n{r // 8 + 1}", f"rank-{r}"),
        )
        for r in range(ranks)
    ]
    started = START + timedelta(minutes=10 * (number - 1))
    made = Attempt(
        number=number,
        hosts=list(dict.fromkeys(rank.host for rank in members)),
        ranks=members,
        started_at=started,
        resumed_from=steps[0] or None,
        first_step=steps[0] + 1,
        last_step=steps[1],
        steps_per_second=2,
        losses=[(step, 2 + 500 / (step + 100)) for step in range(steps[0] + 1, steps[1] + 1)][:1000],
    )
    for rank in members:
        if log:
            write_log(folder, rank, log(rank.rank))
        if not running:
            rank.duration = 590
            if culprit is None:
                rank.role, rank.exit_code = "finished", 0
            elif rank.rank == culprit:
                rank.role, rank.signal = "culprit", "SIGSEGV"
            else:
                rank.role, rank.signal = "stopped", "SIGTERM"
    if not running:
        made.ended_at = started + timedelta(seconds=590)
    if culprit is not None:
        host = members[culprit].host
        summary = f"Rank {culprit} on {host} died of SIGSEGV."
        made.cause = Cause(
            category="crash", summary=summary, fix="Run `gdb` on it.", hosts=[host], ranks=[culprit]
        )
        made.action, made.next_step = "retry", "Trying again from the checkpoint."
        others = [rank for rank in range(ranks) if rank != culprit]
        made.stacks = [
            StackGroup(ranks=others, frames=[Frame(file="train.py", line=40, function="allreduce")]),
            StackGroup(ranks=[culprit], frames=[Frame(file="data.py", line=7, function="next_batch")]),
        ]
    return made


def result(*attempts, **fields):
    last = attempts[-1]
    status = "failed" if last.cause else "succeeded" if last.ended_at else "running"
    return Result(
        **{"key": "k1", "status": status, "cause": last.cause, "attempts": list(attempts), **fields}
    )


def run_folder(tmp_path):
    return RunFolder(tmp_path / "run")
