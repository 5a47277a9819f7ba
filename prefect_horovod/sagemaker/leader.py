"""The first container: it waits for the others, runs the job, and tells them how it ended."""

import asyncio
import hashlib
import logging
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from prefect_horovod.hosts import Allocation
from prefect_horovod.model.errors import HorovodError
from prefect_horovod.model.host import Host, SSHSettings
from prefect_horovod.model.job import Job
from prefect_horovod.model.run_folder import RunFolder
from prefect_horovod.preflight import Checks
from prefect_horovod.report.log_observer import LogObserver
from prefect_horovod.run import Policy, run_job
from prefect_horovod.sagemaker.container import Container
from prefect_horovod.sagemaker.ssh_access import SshAccess
from prefect_horovod.sagemaker.verdict import STOPPED, Verdict
from prefect_horovod.sagemaker.workers import Workers

Log = Callable[[int, str], None]


def run_folder(container: Container) -> RunFolder:
    """SageMaker puts it in the job's output.tar.gz."""
    return RunFolder(container.base / "output/data/prefect-horovod")


@dataclass(frozen=True)
class Leader:
    container: Container
    hosts: list[Host]
    job: Job
    policy: Policy
    checks: Checks | None
    log: Log
    stop: asyncio.Event

    async def lead(self, access: SshAccess | None, wait: float) -> Verdict:
        """Without a `access`, this container is the only one."""
        workers = Workers(self.hosts, access, self.stop) if access else None
        work = asyncio.create_task(self._work(access.ssh if access else SSHSettings(), workers, wait))
        stopper = asyncio.create_task(self._stop_when_told(work))
        await asyncio.wait([work])
        stopper.cancel()
        error = None if work.cancelled() else work.exception()
        verdict = STOPPED if work.cancelled() else Verdict.of(error) if error else Verdict()
        # Before any other container ends, since SageMaker then kills this one.
        verdict.write()
        if workers:
            await workers.dismiss(verdict)
        if error and not isinstance(error, HorovodError):
            raise error
        return verdict

    async def _work(self, ssh: SSHSettings, workers: Workers | None, wait: float) -> None:
        if workers:
            await workers.wait_until_ready(wait, self.log)
        # The same after a spot interruption, so that the job knows its own checkpoints.
        name = os.environ.get("TRAINING_JOB_NAME", "local")
        key = hashlib.sha256(f"{name} {self.container.name}".encode()).hexdigest()[:12]
        self.log(logging.INFO, "All containers are ready.")
        with LogObserver(self.log) as observer:
            await run_job(
                Allocation(hosts=self.hosts, ssh=ssh),
                self.job,
                run_folder(self.container).path,
                key=key,
                label=f"the SageMaker job {name}",
                policy=self.policy,
                checks=self.checks,
                observer=observer,
            )

    async def _stop_when_told(self, work: asyncio.Task[None]) -> None:
        await self.stop.wait()
        folder = run_folder(self.container)
        with suppress(HorovodError):
            # Asked in this way, ranks get all of the job's grace period; SageMaker allows two minutes.
            if folder.read_result().attempts:
                return folder.ask_to_stop()
        work.cancel()
