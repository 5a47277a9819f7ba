"""Lays out the next attempt on the hosts, and enters it in the record."""

from prefect_horovod.checkpoints.resume import Resumer
from prefect_horovod.hosts import Allocation
from prefect_horovod.launch.network import Network
from prefect_horovod.launch.planner import plan_launch
from prefect_horovod.model.events import Event, now
from prefect_horovod.model.folding import fold_hosts
from prefect_horovod.model.result import launch_id
from prefect_horovod.remote.session import JobSession
from prefect_horovod.run.attempt import new_attempt
from prefect_horovod.run.recorder import RunRecorder
from prefect_horovod.run.snapshot import RunSnapshot, leave_snapshot
from prefect_horovod.supervise.launch import Launch, prepare_attempt


async def open_attempt(
    session: JobSession,
    allocation: Allocation,
    network: Network | None,
    resumer: Resumer | None,
    recorder: RunRecorder,
) -> Launch:
    """Nothing runs until a supervisor watches it, and by then any launcher can find it.

    Raises Failure or AlreadyFinished.
    """
    job, attempts, started_at = session.job, recorder.result.attempts, now()
    host_sessions = await session.claim_hosts(allocation.hosts)
    plan = await plan_launch(
        [host_session.connection for host_session in host_sessions], allocation, job, session.key, network
    )
    saved = await resumer.choose(host_sessions, plan, attempts) if resumer else None
    resume = saved.resume_arguments(job.checkpoints) if saved and job.checkpoints else []
    launch = await prepare_attempt(host_sessions, job, plan, len(attempts) + 1, resume, launch_id(started_at))

    attempt = new_attempt(launch, recorder.folder, started_at, attempts)
    if saved:
        attempt.resumed_from, attempt.resumed_stamp = saved.step, saved.stamp
    attempts.append(attempt)
    ranks = f"{plan.size} rank{'s' * (plan.size > 1)} on {fold_hosts(attempt.hosts)}"
    start = f", from the checkpoint of step {saved.step}" if saved else ""
    message = f"Attempt {launch.number}: {ranks}{start}."
    recorder.event(Event(kind="restart" if launch.number > 1 else "started", message=message))
    recorder.set_launch(launch)
    await leave_snapshot(
        [session.host(host) for host in launch.hosts], RunSnapshot(result=recorder.result, launch=launch)
    )
    await recorder.flushed()
    return launch
