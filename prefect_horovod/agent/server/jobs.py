"""This user's jobs on the host, and the claims through which launchers command them."""

import fcntl
import itertools
import os
import stat
import time
from contextlib import suppress
from typing import List, Optional

from ..protocol import TRIAL_PREFIX, AgentError, ErrorKind, JobInfo
from ..runtime.files import StateFile, is_ours, list_folder, remove_tree
from ..runtime.state import JobFolder
from ..runtime.stop import kill_all
from ..stored import FORMAT, Claim, Lease


class ClaimedJob(JobFolder):
    """A job that this agent's launcher commands. A lock on its claim says that the launcher is connected."""

    def __init__(self, path: str, claim: Claim) -> None:
        super().__init__(path)
        self._claimed = claim
        self.claim.write(claim)
        self._presence: Optional[int] = os.open(self.claim.path, os.O_RDONLY)
        fcntl.flock(self._presence, fcntl.LOCK_SH)
        self.renew()

    def renew(self) -> None:
        """Renew the lease. Raises AgentError if the claim is no longer ours."""
        claim = self._claimed
        if self.claim.read() != claim:
            self.refuse_if_superseded()
            raise AgentError(ErrorKind.UNCLAIMED, f"the claim in {self.path} was deleted or replaced")
        until = time.monotonic() + claim.lease
        self.lease.write(Lease(until=min(until, claim.latest or until)))

    def refuse_if_superseded(self) -> None:
        # A launcher that saw the job through has deleted its claim too, but we still have the file open.
        last = self.claim.read() or StateFile(f"/proc/self/fd/{self._presence}", Claim).read()
        if last and last.launcher != self._claimed.launcher and last.owner > self._claimed.owner:
            raise superseded_by(last)

    def let_go(self) -> None:
        if self._presence is not None:
            os.close(self._presence)
            self._presence = None


def superseded_by(claim: Claim) -> AgentError:
    return AgentError(ErrorKind.SUPERSEDED, f"{claim.launcher} has taken the job over")


def refuse_if_newer(job: JobFolder) -> None:
    """To misread a later release's files could end its job."""
    claim = job.claim.read()
    if claim and claim.format > FORMAT:
        message = f"the job {job.key} was launched by a newer prefect-horovod (format {claim.format})"
        raise AgentError(ErrorKind.NEWER_FORMAT, message)


def describe_jobs(state_dir: str) -> List[JobInfo]:
    described = []
    for job in job_folders(state_dir):
        claim = job.claim.read()
        if claim:
            running = job.has_processes() if claim.format > FORMAT else job.is_running()
            described.append(
                JobInfo(
                    key=job.key,
                    label=claim.label,
                    epoch=claim.owner,
                    running=running,
                    live=running or _has_launcher(job),
                    ending=job.ended_for(),
                )
            )
    return described


def other_jobs(state_dir: str, key: Optional[str]) -> List[JobInfo]:
    """The live jobs besides `key`. A trial launch that nobody waits for any more is ended here."""
    for job in job_folders(state_dir):
        is_trial = job.key.startswith(TRIAL_PREFIX) and job.key != key and job.attempts()
        is_spent = is_trial and (job.key.startswith(f"{TRIAL_PREFIX}{key}_") or not _has_launcher(job))
        if is_spent and not kill_all(job):
            remove_tree(job.path)
    return [job for job in describe_jobs(state_dir) if job.live and job.key != key]


def refuse_if_busy(state_dir: str, key: Optional[str], running_only: bool = False) -> None:
    for other in other_jobs(state_dir, key):
        if other.running or not running_only:
            raise AgentError(ErrorKind.BUSY, f"{other.label} (job {other.key})")


def private_folder(state_dir: str, create: bool) -> str:
    """This user's folder there. Anyone can take a name in /tmp, so it has a number if another user has."""
    parent = os.path.expanduser(state_dir)
    usual = os.path.join(parent, f"prefect-horovod-{os.getuid()}")
    while True:
        folder = usual if is_ours(usual) else _own_or_free(usual)
        if create:
            try:
                os.makedirs(folder, 0o700)
            except FileExistsError:
                if not is_ours(folder):
                    continue
        with suppress(FileNotFoundError):
            found = os.lstat(folder)
            is_private = stat.S_ISDIR(found.st_mode) and not found.st_mode & 0o077
            if (create or found.st_uid == os.getuid()) and not (is_private and found.st_uid == os.getuid()):
                raise AgentError(
                    ErrorKind.STATE_DIR, f"{folder} is not a folder that only this user can open"
                )
        return folder


def _own_or_free(usual: str) -> str:
    parent = os.path.dirname(usual)
    paths = (os.path.join(parent, name) for name in list_folder(parent))
    own = (path for path in paths if path.startswith(usual + ".") and is_ours(path))
    numbered = (f"{usual}.{number}" if number else usual for number in itertools.count())
    return next(own, None) or next(path for path in numbered if is_ours(path) or not os.path.lexists(path))


def job_folders(state_dir: str) -> List[JobFolder]:
    folder = private_folder(state_dir, create=False)
    return [JobFolder(os.path.join(folder, name)) for name in list_folder(folder)] if is_ours(folder) else []


def find_job(state_dir: str, key: str) -> Optional[JobFolder]:
    return next((job for job in job_folders(state_dir) if job.key == key), None)


def _has_launcher(job: JobFolder) -> bool:
    try:
        with open(job.claim.path) as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
