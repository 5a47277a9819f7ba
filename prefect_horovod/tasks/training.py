"""The work of the `train` and `launch` tasks: a `Run`, shown in Prefect and stopped by it."""

import os
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from types import TracebackType

from prefect import task
from prefect.cache_policies import NO_CACHE
from prefect.exceptions import Abort

from prefect_horovod.artifacts import Publisher
from prefect_horovod.artifacts.context import logger
from prefect_horovod.artifacts.storage import LogStorage
from prefect_horovod.hosts import Allocation
from prefect_horovod.model.errors import BadInput, HorovodError, Superseded, TrainingFailed
from prefect_horovod.model.job import Job
from prefect_horovod.model.result import Attempt, Result
from prefect_horovod.preflight import Checks
from prefect_horovod.run import Policy
from prefect_horovod.run.machine import CANCEL_GRACE, Run
from prefect_horovod.run.recorder import RunRecorder
from prefect_horovod.tasks import keys, stores
from prefect_horovod.tasks.cancellation import CancelWatch
from prefect_horovod.tasks.checking import clearances
from prefect_horovod.tasks.loop_thread import LoopThread

_STOP_TIMEOUT = CANCEL_GRACE + 60
_CLOSE_TIMEOUT = 20
# For Prefect's API to take the last artifacts: through an outage, or before a SIGKILL.
_PATIENT, _HURRIED = 600, 5
_PREFLIGHT_COVERS = ("ssh", "network", "toolchain", "placement", "limits", "disk", "gpu")


class Training:
    def __init__(
        self,
        hosts: Allocation,
        job: Job,
        policy: Policy,
        checks: Checks | None,
        run_dir: str | os.PathLike[str] | None,
        log_storage: LogStorage | None,
    ) -> None:
        key = keys.assign(keys.this_task_run(), hosts, job)
        folder = keys.folder_for(key, run_dir)
        clearance = clearances.get(key)
        if clearance and clearance.asked == hosts:
            hosts, checks = clearance.cleared, checks or clearance.checks
        else:
            clearance = None
        self._records, self._patience = stores.Records(), _PATIENT
        self._is_a_retry = keys.run_count() > 1
        with ExitStack() as stack:
            self._publisher = Publisher(job.name, folder, log_storage)
            self._result: Result | None = None
            stack.callback(self._publish)
            recorder = RunRecorder(folder, key, hosts, job, self._publisher)
            label = keys.label(job, folder)
            self._run = Run(
                hosts,
                job,
                recorder,
                label=label,
                policy=policy,
                checks=checks,
                quarantine=stores.quarantine(),
            )
            self._bridge = stack.enter_context(LoopThread())
            self._watch = CancelWatch(self._run.ask_to_stop)
            stack.callback(self._watch.close)
            self._stack = stack.pop_all()
        self._earlier = len(self._run.result.attempts)
        if (
            self._is_a_retry
            and (kept := self._records.find_result(key))
            and (len(kept.attempts) > self._earlier or kept.status == "succeeded")
        ):
            recorder.adopt(kept, None)
        if clearance and clearance.report:
            self._run.take_preflight(clearance.report)
            while clearance.events:
                recorder.event(clearance.events.pop(0))

    def __enter__(self) -> "Training":
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        run, bridge = self._run, self._bridge
        with self._stack:
            try:
                bridge.interrupt()
                if isinstance(error, BadInput):
                    run.recorder.withdraw()
                elif error and not isinstance(error, HorovodError):
                    self._patience = _HURRIED
                    if self._watch.ends_the_job(error):
                        bridge.run_uninterrupted(run.cancel(), _STOP_TIMEOUT)
                if run.result.status == "succeeded":  # Before the hosts forget it, and Prefect knows.
                    self._records.keep_result(run.result)
            finally:
                bridge.run_uninterrupted(run.close(), _CLOSE_TIMEOUT)
                self._result = None if isinstance(error, Superseded) else run.result
            self._leave_records()
        if self._watch.noticed and isinstance(error, TrainingFailed):
            self._watch.confirm()
            raise Abort(str(error))  # So that this process proposes no state, and no retry.
        if isinstance(error, Superseded) and self._watch.is_running_elsewhere():
            raise Abort(str(error))

    def one_attempt(self) -> Result:
        async def attempt() -> None:
            is_left_to_do = await self._is_left_to_do()
            while is_left_to_do:
                try:
                    return await self._run.attempt()
                except TrainingFailed as failure:
                    if not _only_needs_resuming(failure):  # That mustn't use up Prefect's retries.
                        self._run.give_up_for_now()
                        raise

        self._bridge.call(attempt())
        return self._run.result

    def all_attempts(self) -> Result:
        """The run goes ahead by itself, and task runs follow it: starting one may wait for the API."""
        if not self._bridge.call(self._is_left_to_do()):
            return self._run.result
        endings: list[Future[TrainingFailed | None]] = [Future()]

        def on_ending(failure: TrainingFailed | None) -> None:
            ended = endings[-1]
            if failure and failure.retryable:
                endings.append(Future())
            ended.set_result(failure)

        first = len(self._run.result.attempts) + (self._run.recorder.launch is None)
        whole = self._bridge.start(self._run.attempts(on_ending))
        for number, ending in enumerate(endings, first):
            self._show_attempt(number, ending, whole)
        self._bridge.wait_for_any(whole)
        whole.result()
        return self._run.result

    def _show_attempt(self, number: int, ending: Future[TrainingFailed | None], whole: Future[None]) -> None:
        def wait() -> None:
            self._publisher.follow_task_run()
            self._bridge.wait_for_any(ending, whole)
            if not ending.done():
                whole.result()
            if (failure := ending.result()) and not _only_needs_resuming(failure):
                raise failure

        name = f"{self._run.result.name}-attempt-{number}"
        try:
            _attempt(name, wait)
        except HorovodError:
            pass  # The last one comes out of `whole`.
        except Exception as error:
            logger.warning("Attempt %d has no task run of its own: %r", number, error)
            self._bridge.wait_for_any(ending, whole)

    async def _is_left_to_do(self) -> bool:
        if self._run.result.status != "succeeded" and (self._is_a_retry or self._run.result.attempts):
            await self._run.look_for_job()
        return self._run.result.status != "succeeded"

    def _leave_records(self) -> None:
        result, report = self._run.result, self._run.host_pool.reference
        if report and report.cache_key and any(map(_casts_doubt, result.attempts[self._earlier :])):
            self._records.expire_preflight(report.cache_key)
        if result.status in ("failed", "cancelled"):
            self._records.keep_result(result)

    def _publish(self) -> None:
        self._publisher.close(self._result, self._patience if self._result else _HURRIED)


@task(name="attempt", task_run_name="{name}", cache_policy=NO_CACHE, persist_result=False, retries=0)
def _attempt(name: str, wait: Callable[[], None]) -> None:
    """One launch of the job, until it ends."""
    wait()


def _only_needs_resuming(failure: TrainingFailed) -> bool:
    return failure.retryable and failure.cause.category == "unfinished"


def _casts_doubt(attempt: Attempt) -> bool:
    """Whether it failed in a way that preflight is there to catch."""
    cause = attempt.cause
    return bool(
        cause
        and (
            cause.category in _PREFLIGHT_COVERS or (cause.category == "hang" and not attempt.timing.training)
        )
    )
