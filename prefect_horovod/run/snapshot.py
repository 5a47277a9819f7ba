"""The record that a launcher leaves on the hosts, from which one without the run folder can go on."""

from collections.abc import Sequence

from prefect_horovod.hosts import Allocation
from prefect_horovod.model.base import Record
from prefect_horovod.model.errors import BadInput
from prefect_horovod.model.host import Host
from prefect_horovod.model.result import Result
from prefect_horovod.remote.pool import ask_all
from prefect_horovod.remote.session import HostSession, JobSession
from prefect_horovod.run.recorder import RunRecorder
from prefect_horovod.supervise.launch import Launch

_COPIES = 3
_TIMEOUT = 5


class RunSnapshot(Record):
    result: Result
    launch: Launch | None

    @property
    def age(self) -> tuple[int, bool]:
        """Greater for a later point in the run."""
        attempts = self.result.attempts
        return len(attempts), bool(attempts and attempts[-1].ended_at)


async def leave_snapshot(host_sessions: Sequence[HostSession], snapshot: RunSnapshot) -> None:
    content = snapshot.model_dump(mode="json")
    await ask_all(
        host_sessions[:_COPIES],
        lambda host_session: host_session.call_within(_TIMEOUT, "custody.remember", memo=content),
    )


async def catch_up(session: JobSession, allocation: Allocation, recorder: RunRecorder) -> None:
    """Bring the record up to what the hosts know of the run. Raises BadInput if an attempt can't be found."""
    ours = RunSnapshot(result=recorder.result, launch=recorder.launch)
    snapshot, knowing = await _find_snapshot(session, allocation, ours.launch.hosts if ours.launch else ())
    last = ours.result.attempts[-1] if ours.result.attempts else None
    if snapshot and snapshot.launch and last and last.number == snapshot.launch.number:
        if last.may_have_finished and snapshot.launch.hosts[0].name in knowing:
            # We gave up on it unseen, and now the host with mpirun can say how it ended.
            last.ended_at = last.cause = last.action = last.next_step = last.unstopped = None
            last.may_have_finished, last.unconfirmed_hosts = False, []
        if recorder.is_open and not recorder.launch:
            recorder.adopt(recorder.result, snapshot.launch)
    elif snapshot and snapshot.age > ours.age:
        recorder.adopt(snapshot.result, snapshot.launch)
    if recorder.is_open and not recorder.launch:
        raise BadInput(
            f"the last attempt hasn't ended, but neither a run.json in {recorder.folder.path} nor these "
            "hosts know of it; give its hosts, or see `status --hosts` and use a new folder"
        )


async def _find_snapshot(
    session: JobSession, allocation: Allocation, last_used: Sequence[Host]
) -> tuple[RunSnapshot | None, list[str]]:
    """The newest, and the hosts that know the job."""
    hosts = last_used or allocation.hosts
    connections = await session.look_for_job(hosts)
    # A spare that is down costs seconds, so ask the spares only if they may have the job.
    if not last_used and (connections or len(allocation.spares) >= len(hosts)):
        connections += await session.look_for_job(allocation.spares)
    found = await ask_all(connections, lambda connection: connection.call("custody.recall", key=session.key))
    snapshots = [RunSnapshot.model_validate(snapshot) for snapshot in found.values.values() if snapshot]
    return max(snapshots, key=lambda snapshot: snapshot.age, default=None), [
        connection.name for connection in connections
    ]
