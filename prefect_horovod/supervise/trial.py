"""One short supervised launch that leaves no record, for preflight."""

import math
import secrets
import tempfile
import time
from dataclasses import dataclass

from prefect_horovod.agent.custody import TRIAL_PREFIX
from prefect_horovod.hosts import Allocation
from prefect_horovod.launch.network import Network
from prefect_horovod.launch.plan import Plan
from prefect_horovod.launch.planner import plan_launch
from prefect_horovod.model.events import Observer
from prefect_horovod.model.evidence import Evidence
from prefect_horovod.model.job import Job
from prefect_horovod.model.run_folder import RunFolder
from prefect_horovod.remote.pool import Fleet
from prefect_horovod.remote.session import Crew
from prefect_horovod.supervise.detector import Verdict
from prefect_horovod.supervise.launch import lay_out
from prefect_horovod.supervise.progress import Pace
from prefect_horovod.supervise.supervisor import Supervisor

_AS_A_TRIAL = {"share_hosts": True, "lease": 15, "grace": 0, "checkpoints": None, "upload": None}
_OUTPUT = 64 << 10


@dataclass
class Trial:
    plan: Plan
    evidence: Evidence | None
    """None if every rank succeeded."""
    outputs: dict[int, str]


async def run_trial(
    fleet: Fleet, allocation: Allocation, job: Job, *, network: Network | None = None, key: str | None = None
) -> Trial:
    """For the job `key`, under a key of its own, on shared hosts. Raises Failure if it can't be launched."""
    job = job.model_copy(update=_AS_A_TRIAL)
    crew = Crew(fleet, job, f"{TRIAL_PREFIX}{key}_{secrets.token_hex(4)}", "a preflight's trial launch")
    with tempfile.TemporaryDirectory(prefix="prefect-horovod-") as scratch:
        folder = RunFolder(scratch)
        try:
            posts = await crew.enlist(allocation.hosts)
            plan = await plan_launch([post.link for post in posts], allocation, job, crew.key, network)
            launch = await lay_out(posts, job, plan, 1, [], crew.key)
            supervisor = Supervisor(crew, launch, folder, Pace(job.progress, time.monotonic()), Observer())
            verdict: Verdict = "cancelled"
            try:
                verdict = await supervisor.watch(time.monotonic() + (job.deadline or math.inf))
            finally:
                ending = await supervisor.end(verdict, job.grace)
        finally:
            await crew.dismiss()
        outputs = {
            rank: folder.tail(folder.log_name(1, host.name, f"rank-{rank}"), _OUTPUT).decode(errors="replace")
            for host in plan.hosts
            for rank in host.ranks
        }
    return Trial(plan, ending.evidence, outputs)
