"""Lays out the next attempt on the hosts, and enters it in the record."""

from prefect_horovod.checkpoints.resume import Resumer
from prefect_horovod.hosts import Allocation
from prefect_horovod.launch.network import Network
from prefect_horovod.launch.planner import plan_launch
from prefect_horovod.model.events import Event, now
from prefect_horovod.model.folding import fold_hosts
from prefect_horovod.model.result import launch_id
from prefect_horovod.remote.session import Crew
from prefect_horovod.run.attempt import new_attempt
from prefect_horovod.run.recorder import Ledger
from prefect_horovod.run.snapshot import Memo, leave_memo
from prefect_horovod.supervise.launch import Launch, lay_out


async def open_attempt(
    crew: Crew, allocation: Allocation, network: Network | None, resumer: Resumer | None, ledger: Ledger
) -> Launch:
    """Nothing runs until a supervisor watches it, and by then any launcher can find it.

    Raises Failure or AlreadyFinished.
    """
    job, attempts, started_at = crew.job, ledger.result.attempts, now()
    posts = await crew.enlist(allocation.hosts)
    plan = await plan_launch([post.link for post in posts], allocation, job, crew.key, network)
    saved = await resumer.choose(posts, plan, attempts) if resumer else None
    resume = saved.resume_arguments(job.checkpoints) if saved and job.checkpoints else []
    launch = await lay_out(posts, job, plan, len(attempts) + 1, resume, launch_id(started_at))

    attempt = new_attempt(launch, ledger.folder, started_at, attempts)
    if saved:
        attempt.resumed_from, attempt.resumed_stamp = saved.step, saved.stamp
    attempts.append(attempt)
    ranks = f"{plan.size} rank{'s' * (plan.size > 1)} on {fold_hosts(attempt.hosts)}"
    start = f", from the checkpoint of step {saved.step}" if saved else ""
    message = f"Attempt {launch.number}: {ranks}{start}."
    ledger.event(Event(kind="restart" if launch.number > 1 else "started", message=message))
    ledger.set_launch(launch)
    await leave_memo([crew.post(host) for host in launch.hosts], Memo(result=ledger.result, launch=launch))
    await ledger.flushed()
    return launch
