"""Where a run's time went, and how much of its training was kept."""

from datetime import datetime
from itertools import pairwise

from prefect_horovod.model.result import Attempt, Result


def account(result: Result, now: datetime) -> None:
    """Fill in what follows from the attempts together. A later attempt can undo an earlier one's steps."""
    attempts = result.attempts
    for attempt, following in pairwise(attempts):
        timing = attempt.timing
        used = timing.starting + timing.training + timing.undetected
        timing.recovering = max(0.0, (following.started_at - attempt.started_at).total_seconds() - used)
    kept, later_start = 0.0, None
    for attempt in reversed([attempt for attempt in attempts if attempt.ranks]):
        kept_until = later_start
        if attempt.cause and later_start is None:
            kept_until = attempt.saved_step or 0
        kept += attempt.timing.training * _settle(attempt, kept_until)
        start = attempt.resumed_from or 0
        later_start = start if later_start is None else min(start, later_start)
    if attempts:
        seconds = ((attempts[-1].ended_at or now) - attempts[0].started_at).total_seconds()
        result.effective_time = min(1.0, kept / seconds) if seconds > 0 else None


def _settle(attempt: Attempt, kept_until: int | None) -> float:
    """Set its lost steps, and return the share of its training that was kept. None keeps all."""
    start = attempt.resumed_from or 0
    if attempt.last_step is None:
        return float(kept_until is None or kept_until > start)
    attempt.steps_lost = 0 if kept_until is None else max(0, attempt.last_step - max(kept_until, start))
    return 1 - attempt.steps_lost / max(1, attempt.last_step - start)
