"""What a wrapper does for its job once a second, with or without a launcher.

It ends the job when the lease or a stop's grace has run out, and keeps the job's files from cleaners of /tmp.
"""

import fcntl
import json
import os
import time
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Callable, Dict, Optional

from .processes import read_bytes
from .state import AttemptFolder, is_ours

if TYPE_CHECKING:
    from threading import Thread

_TOUCH_EVERY_SECONDS = 600
_LOAD_AFTER_SECONDS = 10
# After a stop's grace, the launcher has this long to finish the stop itself.
_SWEEP_DELAY_SECONDS = 3
# It is mpirun's or the daemon's wrapper that ends the job. A rank's does so only if that one has died.
_RANK_DELAY_SECONDS = 5


class Upkeep:
    def __init__(self, attempt: AttemptFolder, is_rank: bool) -> None:
        job = attempt.job
        self.ender: Optional[Thread] = None
        self._attempt, self._is_rank = attempt, is_rank
        self._cells = [
            job.lease,
            attempt.phase,
            *([] if is_rank else [job.claim, job.ending, attempt.followed]),
        ]
        self._values: Dict[str, Dict[str, Any]] = {cell.path: {} for cell in self._cells}
        self._memo, self._memo_time = b"", 0
        self._lock: Optional[int] = None
        self._next_touch = time.monotonic() + _TOUCH_EVERY_SECONDS
        self._load_at = time.monotonic() + _LOAD_AFTER_SECONDS
        self.restore()

    @property
    def phase(self) -> Dict[str, Any]:
        return self._attempt.phase.read() or self._values[self._attempt.phase.path]

    def tend(self) -> None:
        job, now = self._attempt.job, time.monotonic()
        if now >= self._load_at:  # Not in the rush of a launch, but before a cleaner can take its file.
            _stop()
        until, kill_at = self._values[job.lease.path].get("until"), self.phase.get("kill_at")
        delay = _RANK_DELAY_SECONDS if self._is_rank else 0
        if kill_at is not None and now > kill_at + _SWEEP_DELAY_SECONDS + delay:
            self._end(lambda: _stop().sweep(job))
        elif until is not None and now > until + (delay and delay + self._attempt.plan["grace"]):
            self._end(lambda: _stop().end_lease(job))
        if not self._is_rank and now >= self._next_touch:
            self._next_touch = now + _TOUCH_EVERY_SECONDS
            _touch_all(job.path)

    def restore(self) -> bool:
        """Put back what is missing of the files that all wrappers share. False if there's no safe place."""
        attempt, job = self._attempt, self._attempt.job
        try:
            for folder in (os.path.dirname(job.path), job.path, attempt.path, attempt.stacks):
                if not is_ours(folder):
                    with suppress(FileExistsError):
                        os.mkdir(folder, 0o700)
                    if not is_ours(folder):
                        return False
            self._hold_folder()
            for cell in self._cells:
                self._values[cell.path] = cell.read() or self._values[cell.path]
                if not os.path.exists(cell.path):
                    restore_file(cell.path, cell.content(self._values[cell.path]))
            if not os.path.exists(attempt.plan_file):
                restore_file(attempt.plan_file, json.dumps(attempt.plan).encode())
            if not self._is_rank:
                self._keep_memo()
        except OSError:
            pass  # As on a full disk. We try again in a second.
        return True

    def _hold_folder(self) -> None:
        """systemd-tmpfiles passes over a folder that is locked."""
        if self._lock is None or not os.fstat(self._lock).st_nlink:
            former, self._lock = self._lock, os.open(self._attempt.job.path, os.O_RDONLY)
            if former is not None:
                os.close(former)
            with suppress(OSError):
                fcntl.flock(self._lock, fcntl.LOCK_SH | fcntl.LOCK_NB)

    def _keep_memo(self) -> None:
        path = self._attempt.job.memo
        if os.path.exists(path):
            written = os.stat(path).st_mtime_ns
            if written != self._memo_time:
                self._memo, self._memo_time = read_bytes(path), written
        elif self._memo:
            restore_file(path, self._memo)

    def _end(self, ending: Callable[[], Any]) -> None:
        if not self.ender:
            from threading import Thread

            ender = Thread(target=ending)
            with suppress(RuntimeError):  # No thread is to be had just now.
                ender.start()
                self.ender = ender


def _stop() -> Any:
    from . import stop

    return stop


def restore_file(path: str, content: bytes) -> None:
    """It appears whole, and not at all if another process has put it back first."""
    draft = f"{path}.{os.getpid()}"
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
            file.write(content)
        with suppress(FileExistsError):
            os.link(draft, path)
    finally:
        os.unlink(draft)


def _touch_all(top: str) -> None:
    """Other cleaners go by a file's age."""
    for folder, _, files in os.walk(top):
        for path in (folder, *(os.path.join(folder, name) for name in files)):
            with suppress(OSError):
                os.utime(path, follow_symlinks=False)
