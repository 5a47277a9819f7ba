"""Keeps a run's record: in memory, in its folder, and before its observer."""

import time
from contextlib import suppress
from functools import partial

from pydantic import ValidationError

from prefect_horovod.hosts import Allocation
from prefect_horovod.model.base import Record, first_problem
from prefect_horovod.model.cause import Cause, Finding
from prefect_horovod.model.disk_queue import DiskQueue
from prefect_horovod.model.errors import BadInput
from prefect_horovod.model.events import Event, Observer, now
from prefect_horovod.model.evidence import Evidence
from prefect_horovod.model.host import Host, SSHSettings
from prefect_horovod.model.job import Job
from prefect_horovod.model.result import Result, Status
from prefect_horovod.model.run_folder import RunFolder
from prefect_horovod.run.accounting import account
from prefect_horovod.supervise.launch import Launch

_MOST_EVENTS = 1000
_SHARE_FOR_SAVING = 0.005
_SSH_SECRETS = {"private_key", "passphrase", "password"}
# Enough to stop the job and collect its logs. The rest, such as the set-up command, may hold a secret.
_JOB_FIELDS = {"command", "name", "grace", "lease", "log_cap", "progress"}


class Stored(Record):
    """What `run.json` holds."""

    job: Job
    ssh: SSHSettings
    launch: Launch | None = None
    """Of the attempt that hasn't ended."""
    hosts: list[Host] = []
    """Of the last launch."""


def read_stored(folder: RunFolder) -> Stored | None:
    data = folder.read_run()
    try:
        return None if data is None else Stored.model_validate(data)
    except ValidationError as error:
        raise BadInput(f"the run.json in {folder.path} can't be used: {first_problem(error)}") from None


def find_own_result(folder: RunFolder, key: str, job: Job) -> Result | None:
    """The folder's record, if this launcher may go on with it. Raises BadInput if it is another run's."""
    found = folder.find_result()
    if found and found.status != "running" and found.key != key:
        raise BadInput(f"{folder.path} holds a run that has ended ({found.status}); give a new folder")
    stored = read_stored(folder) if found and found.attempts else None
    if stored and stored.job.command != job.command:
        raise BadInput(
            f"{folder.path} holds a run of another command; give the same to attach, or a new folder"
        )
    return found


class RunRecorder(Observer):
    """Nothing here waits for the disk once it is made, and nothing that its observer raises gets through."""

    def __init__(
        self, folder: RunFolder, key: str, allocation: Allocation, job: Job, observer: Observer | None = None
    ) -> None:
        """Takes the folder, unless its run has succeeded. Raises BadInput."""
        self.folder = folder
        self.result = find_own_result(folder, key, job) or Result(key=key, name=job.name)
        stored = read_stored(folder) if self.result.attempts else None
        self.launch = stored.launch if stored and self.is_open else None
        if self.launch and self.launch.number != len(self.result.attempts):
            self.launch = None
        self.is_asked_to_stop = self.result.status == "running" and folder.is_asked_to_stop()
        self._hosts = stored.hosts if stored else []
        self._settings = {
            "job": job.model_dump(mode="json", include=_JOB_FIELDS),
            "ssh": allocation.ssh.model_dump(mode="json", exclude=_SSH_SECRETS),
        }
        self._total_steps = job.progress.total_steps if job.progress else None
        self._observer = observer or Observer()
        self._next_save = 0.0
        # Apart, so that a write that hangs doesn't keep us from hearing of a stop.
        self._writes, self._looks = DiskQueue(), DiskQueue()
        if self.result.status != "succeeded":
            folder.take()
            if not self.is_asked_to_stop:
                folder.forget_stop()
            self.adopt(self.result, self.launch)
            self._writes.flush()

    @property
    def is_open(self) -> bool:
        """Whether the last attempt hasn't ended."""
        return bool(self.result.attempts) and not self.result.attempts[-1].ended_at

    def adopt(self, result: Result, launch: Launch | None) -> None:
        """Go on from this record, which may be another launcher's."""
        self.result = result
        result.run_dir, result.total_steps = str(self.folder.path), self._total_steps
        if result.status != "succeeded":
            result.status, result.cause = "running", None
        self.set_launch(launch)

    def set_launch(self, launch: Launch | None) -> None:
        # In this order, a kill in between leaves a record that the next launcher reads rightly.
        if launch is None:
            self.save()
        self.launch, self._hosts = launch, launch.hosts if launch else self._hosts
        hosts = [host.model_dump(mode="json") for host in self._hosts]
        run = {**self._settings, "launch": launch and launch.model_dump(mode="json"), "hosts": hosts}
        self._writes.put(partial(self.folder.write_run, run))
        if launch is not None:
            self.save()

    def write_evidence(self, number: int, evidence: Evidence) -> None:
        self._writes.put(partial(self.folder.write_evidence, number, evidence))

    def keep_stop_request(self) -> None:
        self._writes.put(self.folder.ask_to_stop)

    def look_at_folder(self) -> None:
        """For a request to stop, which shows a moment later. Raises Superseded."""

        def look() -> None:
            self.folder.check_ours()
            self.is_asked_to_stop |= self.folder.is_asked_to_stop()

        self._looks.raise_if_superseded()
        if self._looks.is_idle:
            self._looks.put(look)

    async def flushed(self) -> bool:
        """Whether the record is on the disk. It gives up on one that hangs. Raises Superseded."""
        is_done = await self._writes.flushed()
        self._writes.raise_if_superseded()
        return is_done

    def flush(self) -> None:
        self._writes.flush()

    async def let_go(self) -> None:
        self._writes.put(self.folder.let_go)
        await self._writes.flushed()

    def output(self, rank: int, data: bytes) -> None:
        with suppress(Exception):
            self._observer.output(rank, data)

    def event(self, event: Event) -> None:
        self.result.events.append(event)
        if len(self.result.events) > _MOST_EVENTS:
            del self.result.events[_MOST_EVENTS // 2]
        with suppress(Exception):
            self._observer.event(event)

    def conclude(self, status: Status, cause: Cause | None, event: Event | None = None) -> None:
        self.result.status, self.result.cause = status, cause
        if event:
            self.event(event)
        self._writes.put(self.folder.free_reserved_space)
        self.save()
        self._writes.put(self.folder.forget_stop)

    def fail_preflight(self, cause: Cause, findings: list[Finding]) -> None:
        self.result.findings = findings
        self.conclude("failed", cause, Event.of_failed_preflight(cause))

    def withdraw(self) -> None:
        """After bad input. If nothing was launched, the folder is free for the corrected command."""
        self.flush()
        stored = self.folder.find_result()
        if stored and not stored.attempts:
            self.folder.clear()

    def save_if_due(self) -> None:
        """Thousands of ranks take a while to write, so they are written less often."""
        if time.monotonic() >= self._next_save and self._writes.is_idle:
            self.save()

    def save(self) -> None:
        began = time.monotonic()
        account(self.result, now())
        # A full disk is no reason to hurt the job, so what the queue makes of it isn't looked at.
        self._writes.put(partial(self.folder.write_result_json, self.result.model_dump_json(indent=1)))
        with suppress(Exception):
            self._observer.update(self.result)
        self._next_save = began + (time.monotonic() - began) / _SHARE_FOR_SAVING
