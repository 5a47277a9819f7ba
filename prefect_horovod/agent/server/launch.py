"""Lays out an attempt on this host, and starts mpirun or its daemon under a wrapper that outlives us."""

import json
import marshal
import os
import sys
import threading
import time
from contextlib import suppress
from typing import Any, Dict, List

from ..errors import AgentError
from ..facts import kernel
from ..facts.environment import Environment, native
from ..runtime import stop
from ..runtime.processes import boot_mark, read_bytes
from ..runtime.rank import FOLDER_VARIABLE, saved_variables
from ..runtime.state import JOB_VARIABLE, AttemptFolder, JobFolder, remove_tree, replace_file
from ..runtime.wrapper import Wrapper
from .checkpoints import Marker
from .session import Session

# Paths differ between hosts, but mpirun has one command for all, so each daemon's environment holds them.
RANK_COMMAND = ["/bin/sh", "-c", 'exec "$PREFECT_HOROVOD_PYTHON" -IS "$PREFECT_HOROVOD_WRAPPER"']

_starting = threading.Lock()


def prepare(session: Session, key: str, number: int, plan: Dict[str, Any], blob: bytes) -> Dict[str, str]:
    """`blob` has the files that mpirun and the ranks run. Returns the paths that mpirun must be told."""
    job, environment = session.job(key), _environment(session, key)
    if job.ending.read().get("reason") == "cancelled":
        raise AgentError("cancelled", "the job was stopped by its key")
    if stop.sweep(job):
        raise AgentError("leftovers", "processes of an earlier attempt can't be killed")
    for earlier in job.attempts():
        remove_tree(earlier.path)
    if job.ending.read().get("reason") == "lease_ended":
        job.ending.write({})
    _install(job, marshal.loads(blob))
    attempt = job.attempt(number)
    for folder in (attempt.path, attempt.stacks, attempt.relay, attempt.scratch):
        os.mkdir(folder, 0o700)
    with suppress(OSError):
        os.mkdir(job.shared_memory, 0o700)
        for name in ("OMPI_MCA_btl_vader_backing_directory", "OMPI_MCA_btl_sm_backing_directory"):
            plan["defaults"][name] = job.shared_memory  # A killed rank would leave its segment behind.
    attempt.plan = dict(
        plan,
        command=[native(argument) for argument in plan["command"]],
        workdir=environment.workdir,
        secret_names=environment.secret_names,
        plain_names=environment.plain_names,
        has_secrets_from_setup=environment.has_secrets_from_setup,
        file_time=os.stat(attempt.path).st_mtime,
        boot=boot_mark(),
        began=time.monotonic(),
        oom_kills=kernel.oom_kills(),
    )
    for cell in (attempt.phase, attempt.followed, *map(attempt.state, attempt.names())):
        cell.reserve()
    for pipe in (attempt.bell, attempt.relay_gate, *map(attempt.notes, attempt.rank_names())):
        os.mkfifo(pipe, 0o600)
    if plan["files"]:
        from .follow import note_sizes

        note_sizes(attempt, environment)
    replace_file(attempt.plan_file, json.dumps(attempt.plan).encode())
    return {"relay": os.path.join(job.code, "relay.sh"), "hostfile": os.path.join(attempt.path, "hostfile")}


def start_mpirun(
    session: Session, key: str, number: int, argv: List[str], hostfile: str, unset: List[str]
) -> None:
    attempt = session.job(key).attempt(number)
    if _is_due(attempt, "mpirun"):
        replace_file(os.path.join(attempt.path, "hostfile"), hostfile.encode())
        _start(attempt, "mpirun", [native(argument) for argument in argv], _environment(session, key), unset)


def start_daemon(session: Session, key: str, number: int, command: str, unset: List[str]) -> None:
    """`command` is the shell command that mpirun gave to what it took for ssh."""
    attempt = session.job(key).attempt(number)
    if _is_due(attempt, "daemon"):
        _start(attempt, "daemon", ["/bin/sh", "-c", native(command)], _environment(session, key), unset)


def release_relays(session: Session, key: str, number: int) -> None:
    """Lets the relays that wait at the gate end, and any that come later."""
    gate = session.job(key).attempt(number).relay_gate
    with open(gate, "r+b", buffering=0):
        replace_file(gate, b"")


def _environment(session: Session, key: str) -> Environment:
    environment = session.environments.get(key)
    if not environment or not environment.is_set_up:
        raise AgentError("unprepared", "this connection hasn't prepared the job's environment")
    return environment


def _is_due(attempt: AttemptFolder, name: str) -> bool:
    """Whether it is known not to have started. A request is repeated after a lost answer, or an attach."""
    state = attempt.state(name)
    is_laid_out = attempt.is_from_this_boot() and os.path.exists(state.path)
    return is_laid_out and not state.read() and not attempt.phase.read()


def _install(job: JobFolder, files: Dict[str, bytes]) -> None:
    for name, content in files.items():
        path = os.path.join(job.code, name)
        if not os.path.exists(path) or read_bytes(path) != content:  # Another release may have begun the job.
            os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
            replace_file(path, content)
            os.chmod(path, 0o700)


def _start(
    attempt: AttemptFolder, name: str, argv: List[str], environment: Environment, unset: List[str]
) -> None:
    env = {key: value for key, value in environment.variables.items() if not key.startswith(tuple(unset))}
    env.update(saved_variables(env))
    env = dict(attempt.plan["daemon_variables"], **env)
    env.update(
        {
            JOB_VARIABLE: attempt.job.key,
            FOLDER_VARIABLE: attempt.path,
            "TMPDIR": attempt.scratch,
            "PREFECT_HOROVOD_PYTHON": sys.executable,
            "PREFECT_HOROVOD_WRAPPER": os.path.join(attempt.job.code, "agent", "__main__.py"),
        }
    )
    with _starting:
        if not _is_due(attempt, name):
            return
        reading, writing = os.pipe()
        with open(reading, "rb") as report:
            try:
                middle = os.fork()
                if not middle:
                    _detach_and_wrap(attempt, name, argv, env, environment, writing)
            finally:
                os.close(writing)
            os.waitpid(middle, 0)
            number, _, problem = report.read().decode().partition(" ")
    if problem:
        message = f"can't start {name}: {environment.mask(problem)}"
        raise OSError(int(number), message) if number.isdigit() else AgentError("start", message)


def _detach_and_wrap(
    attempt: AttemptFolder,
    name: str,
    argv: List[str],
    env: Dict[str, str],
    environment: Environment,
    report: int,
) -> None:
    """Runs in a forked child, and never returns. Closing `report` unwritten says that all is well."""
    try:
        try:
            os.setsid()
            if os.fork():
                return
            null = os.open(os.devnull, os.O_RDWR)
            for descriptor in map(int, os.listdir("/proc/self/fd")):
                # Objects of the agent's other threads still name these, so they mustn't be reused.
                if descriptor not in (report, null):
                    os.dup2(null, descriptor, inheritable=descriptor <= 2)
            environment.enter()
            wrapper = Wrapper(attempt, name, environment.secrets())
            wrapper.start(argv, env)
        except Exception as error:
            os.write(report, f"{getattr(error, 'errno', None)} {error!a}".encode())
            return
        os.close(report)
        folder, launch = attempt.plan["checkpoint_folder"], attempt.plan.get("launch_id", "")
        marker = Marker(environment.path(native(folder)), attempt.job.key) if folder else None
        if marker:
            arguments = (launch, name == "mpirun", lambda: stop.freeze(attempt.job))
            with suppress(RuntimeError):  # No thread is to be had, and the job needs its wrapper more.
                threading.Thread(target=marker.keep, args=arguments, daemon=True).start()
        if wrapper.wait() == 0 and marker and name == "mpirun":
            with suppress(OSError):
                marker.amend(launch=launch, finished=launch)
        stop.remove_temporary_files(attempt)
    finally:
        os._exit(0)
