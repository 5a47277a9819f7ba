"""A job's files on a host. These classes own their names.

STATE_DIR/prefect-horovod-UID/KEY/
    claim, lease, ending    who commands the job, when it last said so, and why the hosts ended it
    memo                    what the launcher leaves for the next one
    code/                   the agent's files that mpirun and the ranks run
    attempt-N/              its plan, its phase, and a log and a state for each rank, mpirun and its daemon
"""

import itertools
import json
import os
import stat
import time
from contextlib import suppress
from typing import Any, Dict, List, Optional

from ..errors import AgentError
from .capped_log import CappedLog
from .processes import Process, boot_mark, everything, look_up, read_bytes, with_variable
from .state_file import StateFile

JOB_VARIABLE = "PREFECT_HOROVOD_JOB"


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
                raise AgentError("state_dir", f"{folder} is not a folder that only this user can open")
        return folder


def _own_or_free(usual: str) -> str:
    parent = os.path.dirname(usual)
    paths = (os.path.join(parent, name) for name in list_folder(parent))
    own = (path for path in paths if path.startswith(usual + ".") and is_ours(path))
    numbered = (f"{usual}.{number}" if number else usual for number in itertools.count())
    return next(own, None) or next(path for path in numbered if is_ours(path) or not os.path.lexists(path))


def is_ours(path: str) -> bool:
    try:
        return os.lstat(path).st_uid == os.getuid()
    except OSError:
        return False


def job_folders(state_dir: str) -> List["JobFolder"]:
    folder = private_folder(state_dir, create=False)
    return [JobFolder(os.path.join(folder, name)) for name in list_folder(folder)] if is_ours(folder) else []


def find_job(state_dir: str, key: str) -> Optional["JobFolder"]:
    return next((job for job in job_folders(state_dir) if job.key == key), None)


def remove_tree(path: str) -> None:
    """Only a folder of our own: anyone can put another, or a link, under its name in /dev/shm."""
    if is_ours(path):
        import shutil

        shutil.rmtree(path, ignore_errors=True)  # It follows no link, even one that appears meanwhile.


def replace_file(path: str, content: bytes) -> None:
    with open(path + ".new", "wb") as file:
        file.write(content)
    os.replace(path + ".new", path)


def read_json(path: str) -> Any:
    try:
        return json.loads(read_bytes(path).decode())
    except (ValueError, RecursionError):
        return None


def list_folder(path: str) -> List[str]:
    try:
        return sorted(os.listdir(path))
    except OSError:
        return []


class JobFolder:
    def __init__(self, path: str) -> None:
        self.path = path
        self.key = os.path.basename(path)
        self.claim = StateFile(os.path.join(path, "claim"))
        self.lease = StateFile(os.path.join(path, "lease"))
        self.ending = StateFile(os.path.join(path, "ending"))
        self.memo = os.path.join(path, "memo")
        self.code = os.path.join(path, "code")
        self.shared_memory = f"/dev/shm/prefect-horovod-{self.key}"
        self.presence: Optional[int] = None  # A descriptor whose lock says that a launcher is connected.
        self.claimed: Dict[str, Any] = {}  # What this agent wrote in the claim.

    def attempt(self, number: int) -> "AttemptFolder":
        return AttemptFolder(os.path.join(self.path, f"attempt-{number}"))

    def attempts(self) -> List["AttemptFolder"]:
        names = [name for name in list_folder(self.path) if name.startswith("attempt-")]
        return [self.attempt(number) for number in sorted(int(name[8:]) for name in names)]

    def is_running(self) -> bool:
        return any(attempt.wrapper(name) for attempt in self.attempts() for name in attempt.names())

    def has_processes(self) -> bool:
        """Slower than `is_running`, but it needs none of our files."""
        return bool(with_variable(JOB_VARIABLE, self.key, everything()))

    def let_go(self) -> None:
        if self.presence is not None:
            os.close(self.presence)
            self.presence = None

    def refuse_if_superseded(self) -> None:
        # A launcher that saw the job through has deleted its claim too, but we still have the file open.
        last = self.claim.read() or StateFile(f"/proc/self/fd/{self.presence}").read()
        if last and last["launcher"] != self.claimed["launcher"] and last["owner"] > self.claimed["owner"]:
            raise AgentError("superseded", f"{last['launcher']} has taken the job over")

    def renew(self) -> None:
        claim = self.claim.read()
        if claim != self.claimed:
            self.refuse_if_superseded()
            raise AgentError("unclaimed", f"the claim in {self.path} was deleted or replaced")
        until = time.monotonic() + claim["lease"]
        self.lease.write({"until": min(until, claim.get("latest") or until)})


class AttemptFolder:
    def __init__(self, path: str) -> None:
        self.path = path
        self.job = JobFolder(os.path.dirname(path))
        self.plan_file = os.path.join(path, "plan")
        self.stacks = os.path.join(path, "stacks")
        self.relay = os.path.join(path, "relay")
        self.relay_gate = os.path.join(path, "relay-gate")
        self.bell = os.path.join(path, "bell")
        self.scratch = os.path.join(path, "tmp")
        self.followed = StateFile(os.path.join(path, "followed"), 1 << 16)
        self.phase = StateFile(os.path.join(path, "phase"))
        self.plan: Dict[str, Any] = read_json(self.plan_file) or {}
        self._states: Dict[str, StateFile] = {}

    def is_from_this_boot(self) -> bool:
        return self.plan.get("boot") == boot_mark()

    def stopping_since(self) -> Optional[float]:
        phase = self.phase.read()
        return min((phase[name] for name in ("stopping", "released") if name in phase), default=None)

    def open_bell(self) -> int:
        """A pipe that gets a byte whenever there is news here, so that the agent needn't keep looking."""
        return os.open(self.bell, os.O_RDWR | os.O_NONBLOCK)

    def rank_names(self) -> List[str]:
        return [f"rank-{rank}" for rank in self.plan.get("ranks", [])]

    def names(self) -> List[str]:
        """Of all that can run under a wrapper here."""
        return [*self.rank_names(), "mpirun", "daemon"]

    def log(self, name: str) -> CappedLog:
        return CappedLog(os.path.join(self.path, name + ".log"), self.plan["log_cap"])

    def state(self, name: str) -> StateFile:
        if name not in self._states:
            self._states[name] = StateFile(os.path.join(self.path, name + ".state"), 1 << 15)
        return self._states[name]

    def notes(self, name: str) -> str:
        return os.path.join(self.path, name + ".notes")

    def wrapper(self, name: str) -> Optional[Process]:
        """The process that wraps `name`, while it lives."""
        state = self.state(name).read()
        return look_up(*state["wrapper"]) if state and self.is_from_this_boot() else None
