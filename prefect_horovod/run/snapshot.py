"""The record that a launcher leaves on the hosts, from which one without the run folder can go on."""

from collections.abc import Sequence

from prefect_horovod.hosts import Allocation
from prefect_horovod.model.base import Record
from prefect_horovod.model.errors import BadInput
from prefect_horovod.model.host import Host
from prefect_horovod.model.result import Result
from prefect_horovod.remote.pool import ask_all
from prefect_horovod.remote.session import Crew, Post
from prefect_horovod.run.recorder import Ledger
from prefect_horovod.supervise.launch import Launch

_COPIES = 3
_TIMEOUT = 5


class Memo(Record):
    result: Result
    launch: Launch | None

    @property
    def age(self) -> tuple[int, bool]:
        """Greater for a later point in the run."""
        attempts = self.result.attempts
        return len(attempts), bool(attempts and attempts[-1].ended_at)


async def leave_memo(posts: Sequence[Post], memo: Memo) -> None:
    content = memo.model_dump(mode="json")
    await ask_all(posts[:_COPIES], lambda post: post.call_within(_TIMEOUT, "custody.remember", memo=content))


async def catch_up(crew: Crew, allocation: Allocation, ledger: Ledger) -> None:
    """Bring the record up to what the hosts know of the run. Raises BadInput if an attempt can't be found."""
    ours = Memo(result=ledger.result, launch=ledger.launch)
    memo, knowing = await _find_memo(crew, allocation, ours.launch.hosts if ours.launch else ())
    last = ours.result.attempts[-1] if ours.result.attempts else None
    if memo and memo.launch and last and last.number == memo.launch.number:
        if last.may_have_finished and memo.launch.hosts[0].name in knowing:
            # We gave up on it unseen, and now the host with mpirun can say how it ended.
            last.ended_at = last.cause = last.action = last.next_step = last.unstopped = None
            last.may_have_finished, last.unconfirmed_hosts = False, []
        if ledger.is_open and not ledger.launch:
            ledger.adopt(ledger.result, memo.launch)
    elif memo and memo.age > ours.age:
        ledger.adopt(memo.result, memo.launch)
    if ledger.is_open and not ledger.launch:
        raise BadInput(
            f"the last attempt hasn't ended, but neither a run.json in {ledger.folder.path} nor these hosts "
            "know of it; give its hosts, or see `status --hosts` and use a new folder"
        )


async def _find_memo(
    crew: Crew, allocation: Allocation, last_used: Sequence[Host]
) -> tuple[Memo | None, list[str]]:
    """The newest, and the hosts that know the job."""
    hosts = last_used or allocation.hosts
    links = await crew.look_for_job(hosts)
    # A spare that is down costs seconds, so ask the spares only if they may have the job.
    if not last_used and (links or len(allocation.spares) >= len(hosts)):
        links += await crew.look_for_job(allocation.spares)
    found = await ask_all(links, lambda link: link.call("custody.recall", key=crew.key))
    memos = [Memo.model_validate(memo) for memo in found.values.values() if memo]
    return max(memos, key=lambda memo: memo.age, default=None), [link.name for link in links]
