"""A job's key and label in a flow run. The key is the same on a Retry, and on any worker."""

import hashlib
import os
import threading
from collections import Counter
from uuid import UUID

from prefect.client.schemas import TaskRun
from prefect.context import FlowRunContext, TaskRunContext

from prefect_horovod.hosts import Allocation
from prefect_horovod.model.job import Job
from prefect_horovod.model.run_folder import RunFolder

_lock = threading.Lock()
_assigned: dict[UUID, str] = {}
# A flow may run the very same job more than once.
_times_run: Counter[tuple[str, int]] = Counter()


def assign(task_run: TaskRun, hosts: Allocation, job: Job) -> str:
    """The key of this task run's job, the same however often it is asked for."""
    with _lock:
        if task_run.id not in _assigned:
            _assigned[task_run.id] = next_key(task_run, hosts, job)
            _times_run[_identity(task_run, hosts, job), run_count()] += 1
        return _assigned[task_run.id]


def next_key(task_run: TaskRun, hosts: Allocation, job: Job) -> str:
    """The key that `assign` will give."""
    identity = _identity(task_run, hosts, job)
    checksum = hashlib.sha256(f"{identity} {_times_run[identity, run_count()]}".encode()).hexdigest()
    return prefix(task_run) + checksum[:8]


def prefix(task_run: TaskRun) -> str:
    """What the keys of one flow run have in common. An id's end is its random part."""
    return f"{(task_run.flow_run_id or task_run.id).hex[-12:]}-"


def run_count() -> int:
    """How often this flow run has been started."""
    context = FlowRunContext.get()
    return context.flow_run.run_count if context and context.flow_run else 1


def this_task_run() -> TaskRun:
    context = TaskRunContext.get()
    assert context, "call the task, not its function"
    return context.task_run


def folder_for(key: str, run_dir: str | os.PathLike[str] | None) -> RunFolder:
    return RunFolder.of(key) if run_dir is None else RunFolder(run_dir)


def label(job: Job, folder: RunFolder) -> str:
    context = FlowRunContext.get()
    run = f" of the flow run {context.flow_run.name}" if context and context.flow_run else ""
    return f"'{job.name}'{run}, in {folder.path}"


def _identity(task_run: TaskRun, hosts: Allocation, job: Job) -> str:
    # The source, not the hosts: those of a cloud can change between tries.
    where = hosts.model_dump_json(include={"source"} if hosts.source else {"hosts"})
    return ascii([prefix(task_run), job.name, job.command, job.workdir, where])
