"""The copy of a run's state that a launcher leaves on the hosts, for one that lacks the folder."""

import json
from collections.abc import Sequence

from prefect_horovod.agent.protocol import ReadSnapshot, WriteSnapshot
from prefect_horovod.hosts import Allocation
from prefect_horovod.model.errors import BadInput
from prefect_horovod.model.host import Host
from prefect_horovod.model.log import ignoring
from prefect_horovod.model.result import Result, launched
from prefect_horovod.remote.connection import CALL_TIMEOUT
from prefect_horovod.remote.pool import ask_all, raise_for
from prefect_horovod.remote.session import HostSession, JobSession
from prefect_horovod.run.recorder import RunRecorder
from prefect_horovod.run.state import RunState, is_later, load

_COPIES = 3
_TIMEOUT = 5


class LaunchedElsewhere(Exception):
    """The hosts that we are about to launch on know of a launch of this job that we don't."""

    def __init__(self, state: RunState) -> None:
        self.state = state


async def leave_snapshot(hosts: Sequence[HostSession], state: RunState) -> None:
    request = WriteSnapshot(key=state.result.key, snapshot=state.model_dump_json().encode())
    await ask_all(hosts[:_COPIES], lambda host: host.call_within(_TIMEOUT, request))


async def catch_up(session: JobSession, allocation: Allocation, recorder: RunRecorder) -> None:
    """Bring the state up to what the hosts know of the run. Raises BadInput if an attempt can't be found."""
    ours = recorder.state
    theirs, knowing = await _find_snapshot(session, allocation, ours.launch.hosts if ours.launch else ())
    last = ours.result.attempts[-1] if ours.result.attempts else None
    if theirs and _has_unknown_launch(theirs.result, ours.result):
        recorder.adopt(theirs, "the hosts")
    elif theirs and theirs.launch and last and last.number == theirs.launch.number:
        if last.may_have_finished and theirs.launch.hosts[0].name in knowing:
            # We gave up on it unseen, and now the leader's host can say how it ended.
            last.ended_at = last.cause = last.action = last.next_step = last.unstopped = None
            last.may_have_finished, last.unconfirmed_hosts = False, []
        if ours.has_open_attempt and not ours.launch:
            theirs.result = ours.result
            recorder.adopt(theirs, "the folder and the hosts")
    elif theirs and is_later(theirs.result, ours.result):
        recorder.adopt(theirs, "the hosts")
    if recorder.state.has_open_attempt and not recorder.state.launch:
        raise BadInput(
            f"the last attempt hasn't ended, but neither a run.json in {recorder.folder.path} nor these "
            "hosts know of it; give its hosts, or see `status --hosts` and use a new folder"
        )


async def refuse_if_launched_elsewhere(hosts: Sequence[HostSession], ours: Result) -> None:
    """A host may have been out of reach when we first asked, or have got its launch since.

    These are claimed, so what they say now holds. Raises LaunchedElsewhere or Failure.
    """
    request = ReadSnapshot(key=ours.key)
    theirs = _newest(raise_for(await ask_all(hosts, lambda host: host.call_within(CALL_TIMEOUT, request))))
    if theirs and _has_unknown_launch(theirs.result, ours):
        raise LaunchedElsewhere(theirs)


def _has_unknown_launch(theirs: Result, ours: Result) -> bool:
    """Attempts that launched nothing don't make a record the later one."""
    known = [attempt.started_at for attempt in launched(ours.attempts)]
    return any(all(each.started_at > moment for moment in known) for each in launched(theirs.attempts))


async def _find_snapshot(
    session: JobSession, allocation: Allocation, last_used: Sequence[Host]
) -> tuple[RunState | None, list[str]]:
    """The newest, and the hosts that know the job."""
    hosts = last_used or allocation.hosts
    connections = await session.look_for_job(hosts)
    # A spare that is down costs seconds, so ask the spares only if they may have the job.
    if not last_used and (connections or len(allocation.spares) >= len(hosts)):
        connections += await session.look_for_job(allocation.spares)
    found = await ask_all(connections, lambda connection: connection.call(ReadSnapshot(key=session.key)))
    return _newest(found.values), [connection.name for connection in connections]


def _newest(snapshots: dict[str, bytes]) -> RunState | None:
    newest = None
    for name, text in snapshots.items():
        # A power cut can leave half of one.
        with ignoring(json.JSONDecodeError, f"read the snapshot on {name}"):
            data = json.loads(text.decode(errors="replace") or "null")
            state = data and load(RunState, data, f"the run's state on {name}")
            if state and (newest is None or is_later(state.result, newest.result)):
                newest = state
    return newest
