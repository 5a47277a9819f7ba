"""Running a command on the launcher for its output, with a deadline and nothing left behind."""

import asyncio
import contextlib
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence

import psutil

from prefect_horovod.hosts.files import MAX_BYTES

_POLL_SECONDS = 0.01
_KILL_TIMEOUT = 1


async def run_command(
    command: Sequence[str], timeout: float, env: Mapping[str, str] | None = None
) -> subprocess.CompletedProcess[bytes]:
    """Raises TimeoutError at the deadline. A flood ends the command, and is cut just past the limit."""
    deadline = time.monotonic() + timeout
    # Files, since a background child would hold a pipe open after the command has ended.
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=out, stderr=err, env=env, start_new_session=True
        )
        try:
            while process.poll() is None:
                if any(os.fstat(file.fileno()).st_size > MAX_BYTES for file in (out, err)):
                    break
                if time.monotonic() > deadline:
                    raise TimeoutError
                await asyncio.sleep(_POLL_SECONDS)
        finally:
            _end_session(process)
        out.seek(0)
        err.seek(0)
        return subprocess.CompletedProcess(
            command, process.returncode, out.read(MAX_BYTES + 1), err.read(MAX_BYTES)
        )


def _end_session(leader: subprocess.Popen[bytes]) -> None:
    """Kill the whole session, since `timeout` and shells with job control make groups of their own."""
    with contextlib.suppress(OSError):
        os.killpg(leader.pid, signal.SIGKILL)  # At one stroke, so that no fork slips through.
    deadline = time.monotonic() + _KILL_TIMEOUT
    while sum(_kill_member(pid, leader.pid) for pid in psutil.pids()) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    leader.poll()


def _kill_member(pid: int, session: int) -> bool:
    """Kill the process if it still runs in that session, and say whether it did."""
    with contextlib.suppress(OSError, psutil.Error):
        if (
            pid
            and os.getsid(pid) == session
            and (member := psutil.Process(pid)).status() != psutil.STATUS_ZOMBIE
        ):
            member.kill()
            return True
    return False
