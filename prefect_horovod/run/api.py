"""A whole run in one call, for callers that have no use for its attempts."""

import asyncio
import os
import secrets

from prefect_horovod.hosts import Allocation
from prefect_horovod.launch.mpi.options import parse_options
from prefect_horovod.model.errors import BadInput, PreflightFailed
from prefect_horovod.model.events import Observer
from prefect_horovod.model.job import Job
from prefect_horovod.model.result import Result
from prefect_horovod.model.run_folder import RunFolder
from prefect_horovod.preflight import Checks
from prefect_horovod.run.machine import CANCEL_GRACE, Run
from prefect_horovod.run.policy import Policy
from prefect_horovod.run.preflight import prepare_hosts
from prefect_horovod.run.quarantine import QuarantineFolder
from prefect_horovod.run.recorder import RunRecorder


def new_key() -> str:
    return secrets.token_hex(6)


async def run_job(
    allocation: Allocation,
    job: Job,
    run_dir: str | os.PathLike[str],
    *,
    key: str | None = None,
    label: str | None = None,
    policy: Policy = Policy(),  # noqa: B008 (it is frozen)
    checks: Checks | None = Checks(),  # noqa: B008
    observer: Observer | None = None,
    cancel_grace: float = CANCEL_GRACE,
) -> Result:
    """Check the hosts, then launch and retry until the job succeeds. Cancelling this stops the job.

    Called again with the same `key`, it attaches to the job or goes on after its failure. `label` names the
    job to others who want its hosts. `cancel_grace` caps the job's grace when it is cancelled.
    Raises PreflightFailed, TrainingFailed or BadInput.
    """
    parse_options(job.mpirun_options)
    folder = RunFolder(run_dir)
    recorder = RunRecorder(folder, key or new_key(), allocation, job, observer)
    label = label or f"the run in {folder.path}"
    run = Run(
        allocation, job, recorder, label=label, policy=policy, checks=checks, quarantine=QuarantineFolder()
    )
    try:
        if run.result.status != "succeeded":
            attached = (key or run.result.attempts) and await run.look_for_job()
            if checks and not attached:
                await _preflight(run)
            await run.attempts()
        return run.result
    except asyncio.CancelledError:
        await run.cancel(cancel_grace)
        raise
    except BadInput:
        recorder.withdraw()
        raise
    finally:
        await run.close()


async def _preflight(run: Run) -> None:
    report = await prepare_hosts(run.session, run.host_pool)
    run.take_preflight(report)
    if report.cause:
        run.recorder.fail_preflight(report.cause, report.findings)
        raise PreflightFailed(report.cause, run.result)
