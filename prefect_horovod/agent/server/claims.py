"""Who commands a job on this host, and which jobs hold the host."""

import fcntl
import json
import os
import signal
import time
from contextlib import contextmanager, suppress
from typing import Any, Dict, Iterator, List, Optional

from ..errors import AgentError
from ..runtime import processes, stop
from ..runtime.state import (
    JobFolder,
    find_job,
    job_folders,
    private_folder,
    read_json,
    remove_tree,
    replace_file,
)
from .session import Session

# The key of a preflight's trial launch starts with this, and then with the key of the job that it is for.
TRIAL_PREFIX = "trial-"
# How long the record of a job that ended unseen waits for a launcher to collect it.
KEEP_UNCOLLECTED = 14 * 24 * 3600


def jobs(session: Session) -> List[Dict[str, Any]]:
    """Every job that this user has on the host. `live` ones have processes or a launcher."""
    described = []
    for job in job_folders(session.state_dir):
        claim, running = job.claim.read(), job.is_running()
        if claim:
            described.append(
                {
                    "key": job.key,
                    "label": claim["label"],
                    "owner": claim["owner"],
                    "running": running,
                    "live": running or _has_launcher(job),
                    "ending": job.ending.read().get("reason"),
                }
            )
    return described


def other_jobs(session: Session, key: Optional[str]) -> List[Dict[str, Any]]:
    """The live jobs besides `key`. A trial launch that nobody waits for any more is ended here."""
    for job in job_folders(session.state_dir):
        is_trial = job.key.startswith(TRIAL_PREFIX) and job.key != key and job.attempts()
        is_spent = is_trial and (job.key.startswith(f"{TRIAL_PREFIX}{key}_") or not _has_launcher(job))
        if is_spent and not stop.sweep(job):
            remove_tree(job.path)
    return [job for job in jobs(session) if job["live"] and job["key"] != key]


def refuse_if_busy(session: Session, key: Optional[str], running_only: bool = False) -> None:
    for other in other_jobs(session, key):
        if other["running"] or not running_only:
            raise AgentError("busy", f"{other['label']} (job {other['key']})")


def recall(session: Session, key: str) -> Any:
    job = find_job(session.state_dir, key)
    return read_json(job.memo) if job else None


def remember(session: Session, key: str, memo: Any) -> None:
    replace_file(session.job(key).memo, json.dumps(memo).encode())


def claim(
    session: Session,
    key: str,
    owner: int,
    launcher: str,
    label: str,
    lease: float,
    share: bool,
    ends_in: Optional[float] = None,
    again: bool = False,
) -> None:
    """Take command. A launcher needs a higher number than the last, unless it is that one, reconnecting.

    `again` says that this launcher has had command here since the host last started.
    """
    if again:
        _refuse_if_collected(session, key)
    with _one_at_a_time(session):
        job = JobFolder(os.path.join(private_folder(session.state_dir, create=True), key))
        last = job.claim.read()
        if last and (owner < last["owner"] or (owner == last["owner"] and launcher != last["launcher"])):
            raise AgentError("superseded", f"{last['launcher']} has taken the job over")
        if not share and not job.is_running():
            refuse_if_busy(session, key)
        os.makedirs(job.path, 0o700, exist_ok=True)
        for cell in (job.claim, job.lease, job.ending):
            cell.reserve()
        job.claimed = {
            "owner": owner,
            "launcher": launcher,
            "label": label[:500],
            "lease": lease,
            "agent": os.getpid(),
            "agent_born": processes.identify(os.getpid())[1],
            "boot": processes.boot_mark(),
            "latest": None if ends_in is None else time.monotonic() + ends_in,
        }
        job.claim.write(job.claimed)
        job.renew()
        job.presence = os.open(job.claim.path, os.O_RDONLY)
        fcntl.flock(job.presence, fcntl.LOCK_SH)
        if key in session.jobs:
            session.jobs[key].let_go()
        session.jobs[key] = job
        _remove_forgotten(session)
        if last and last["boot"] == processes.boot_mark():
            _release_agent(last["agent"], last["agent_born"], hang_up=launcher == last["launcher"])


def _refuse_if_collected(session: Session, key: str) -> None:
    """A job that has left nothing here was seen through by another launcher, and mustn't start again."""
    if key in session.jobs:  # This agent was here all along, and can tell that from a cleaner's work.
        session.jobs[key].refuse_if_superseded()
    elif not find_job(session.state_dir, key) and not JobFolder(key).has_processes():
        raise AgentError(
            "superseded",
            "another launcher has seen the job to its end meanwhile, or it ended and its files were deleted",
        )


def _release_agent(pid: int, born: int, hang_up: bool) -> None:
    """The agent of a connection that died unheard would linger for minutes, and a stopped one for good."""
    agent = processes.look_up(pid, born)
    if agent and pid != os.getpid():
        if hang_up:
            processes.send(agent, signal.SIGHUP)
        processes.send(agent, signal.SIGCONT)


def finish(session: Session, key: str) -> None:
    """Remove all that is left of a job whose record the launcher now has."""
    job = session.job(key)
    with _one_at_a_time(session):
        session.jobs.pop(key).let_go()
        if not job.is_running():
            remove_tree(job.path)
        with suppress(OSError):
            os.rmdir(os.path.dirname(job.path))


def _has_launcher(job: JobFolder) -> bool:
    try:
        with open(job.claim.path) as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _remove_forgotten(session: Session) -> None:
    for job in job_folders(session.state_dir):
        with suppress(OSError):
            if time.time() - os.stat(job.lease.path).st_mtime > KEEP_UNCOLLECTED and not job.is_running():
                remove_tree(job.path)


@contextmanager
def _one_at_a_time(session: Session) -> Iterator[None]:
    """Lock the private folder. Its last job removes it, so make sure that we hold the one that is there."""
    while True:
        folder = private_folder(session.state_dir, create=True)
        with suppress(FileNotFoundError):
            descriptor = os.open(folder, os.O_RDONLY)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            if os.fstat(descriptor).st_nlink:
                break
            os.close(descriptor)
    try:
        yield
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # A process forked meanwhile would keep it past our close.
        os.close(descriptor)
