"""Whether a job whose ranks all exited with 0 got to its last step."""

from collections.abc import Sequence

from prefect_horovod.model.cause import Cause
from prefect_horovod.model.job import Progress
from prefect_horovod.model.result import Attempt


def short_at(attempts: Sequence[Attempt], progress: Progress | None, read_all: bool) -> int | None:
    """The step that the last attempt reached, if it can't have been `total_steps`.

    `read_all` says that we have read all that it logged. Where we can't tell, only `until_done` doubts it.
    """
    if not progress or not progress.total_steps:
        return None
    last = attempts[-1]
    logged = [attempt for attempt in attempts if attempt.first_step is not None]
    if not (progress.until_done or (logged and read_all)):
        return None
    start = last.resumed_from or 0
    highest = max(start, last.highest_step or last.last_step or 0)
    # It may have gone on to just before the next step that it would have logged.
    strides = [attempt.stride for attempt in attempts if attempt.stride]
    stride = max(strides or [(each.first_step or 0) - (each.resumed_from or 0) for each in logged] or [1])
    # Steps that count from 0 end one short of their number.
    from_scratch = [attempt.first_step for attempt in logged if attempt.resumed_from is None]
    from_zero = not from_scratch or 0 in from_scratch
    furthest = max(highest + max(1, stride) - 1, last.saved_step or 0) + from_zero
    return max(highest, last.saved_step or 0) if furthest < progress.total_steps else None


def in_words(step: int, total: int) -> str:
    return f"The job exited with status 0 at step {step:,} of {total:,}."


def unfinished(step: int, total: int) -> Cause:
    fix = "Find why the script stops there, and have it save first. Check --total-steps and --progress too."
    return Cause(category="unfinished", summary=in_words(step, total), fix=fix)
