"""Whose fault it is when an attempt fails before it has trained on from its checkpoint."""

from collections.abc import Sequence
from contextlib import suppress

from prefect_horovod.checkpoints.folder import CheckpointFolder
from prefect_horovod.checkpoints.resume import unseen_cause
from prefect_horovod.diagnose.damage import load_error
from prefect_horovod.diagnose.signs.training import BAD_CHECKPOINT
from prefect_horovod.launch.plan import Plan
from prefect_horovod.model.cause import Cause, Sign
from prefect_horovod.model.result import Attempt
from prefect_horovod.remote.pool import ask_all
from prefect_horovod.remote.session import HostSession
from prefect_horovod.ssh.errors import RemoteError

_MAY_BE_THE_LOAD = ("checkpoint", "user_code", "crash", "unknown")
_NOT_PROVEN_FIX = (
    "Mend what keeps the script from loading it. Nothing shows that the checkpoint is damaged, so we "
    "don't go back to an earlier one; if it is, move it away."
)


async def judge_load(
    folder: CheckpointFolder,
    host_sessions: Sequence[HostSession],
    plan: Plan,
    attempts: Sequence[Attempt],
    cause: Cause,
    signs: Sequence[Sign],
) -> Cause:
    """The cause of the last attempt, whose `checkpoint_fault` this sets. The hosts are those that answer."""
    attempt = attempts[-1]
    if attempt.resumed_from is None or cause.category not in _MAY_BE_THE_LOAD:
        return cause
    if host_sessions and not _has_loaded(attempt):
        with suppress(RemoteError):
            if proven := await _look(folder, host_sessions, plan, attempts, cause, signs):
                return proven
    return cause.model_copy(update={"fix": _NOT_PROVEN_FIX}) if cause.fix == BAD_CHECKPOINT.fix else cause


async def _look(
    folder: CheckpointFolder,
    host_sessions: Sequence[HostSession],
    plan: Plan,
    attempts: Sequence[Attempt],
    cause: Cause,
    signs: Sequence[Sign],
) -> Cause | None:
    attempt, which = attempts[-1], (attempts[-1].resumed_from, attempts[-1].resumed_stamp)
    found, _ = await folder.checkpoints(host_sessions[0], plan)
    saved = next((each for each in found if (each.step, each.stamp) == which), None)
    if saved is None:
        return None
    first = await folder.examine(host_sessions[0], saved, read=True)
    if first.size is None:
        return None
    culprits = [host_session for host_session in host_sessions[1:] if host_session.name in cause.hosts]
    views = (
        await ask_all(culprits, lambda host_session: folder.examine(host_session, saved, read=False))
    ).values
    if blind := [name for name, view in views.items() if view.size != first.size]:
        attempt.checkpoint_fault = "unseen"
        return unseen_cause(blind, f"the checkpoint {saved.path}", [cause.summary, *cause.evidence])

    error, is_load = load_error(cause, signs), cause.category == "checkpoint"
    has_served = any(
        _has_loaded(each) for each in attempts if (each.resumed_from, each.resumed_stamp) == which
    )
    # A decoder's complaint may be about another file, such as a data set's cache.
    suspected = saved.is_only_small or (is_load and error == "decoding")
    if error == "access" or (has_served and first.whole is not False):
        return None
    if first.whole is False or (is_load and error == "damage") or (suspected and not first.whole):
        attempt.checkpoint_fault = "damaged"
        return cause.model_copy(
            update={} if is_load else {"category": "checkpoint", "fix": BAD_CHECKPOINT.fix}
        )
    return None


def _has_loaded(attempt: Attempt) -> bool:
    return max(attempt.highest_step or 0, attempt.saved_step or 0) > (attempt.resumed_from or 0)
