"""Short commands under a deadline, which leave no process behind."""

import os
import select
import signal
import subprocess
import time
from contextlib import suppress
from typing import Mapping, NamedTuple, Optional, Sequence

from ..server.session import Session

_MOST_OUTPUT = 4 << 20


class Output(NamedTuple):
    status: Optional[int]
    """None if it ran out of time."""
    stdout: bytes
    stderr: bytes


def run(
    session: Session,
    argv: Sequence[str],
    timeout: float,
    env: Optional[Mapping[str, str]] = None,
    cwd: Optional[str] = None,
) -> Output:
    process = subprocess.Popen(
        argv,
        env=env,
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,
    )

    def kill() -> None:
        with suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)

    assert process.stdout and process.stderr
    session.at_exit.append(kill)
    output = {process.stdout.fileno(): bytearray(), process.stderr.fileno(): bytearray()}
    open_pipes = list(output)
    deadline = time.monotonic() + timeout
    try:
        # The command's end counts, not its pipes': something that it started may hold them for good.
        while open_pipes and time.monotonic() < deadline:
            ended = process.poll() is not None
            ready = select.select(open_pipes, [], [], 0 if ended else 0.05)[0]
            if ended and not ready:
                break
            for pipe in ready:
                data = os.read(pipe, 1 << 16)
                output[pipe] += data
                del output[pipe][:-_MOST_OUTPUT]
                if not data:
                    open_pipes.remove(pipe)
        with suppress(subprocess.TimeoutExpired):
            process.wait(max(0, deadline - time.monotonic()))
        stdout, stderr = output[process.stdout.fileno()], output[process.stderr.fileno()]
        return Output(process.returncode, bytes(stdout), bytes(stderr))
    finally:
        session.at_exit.remove(kill)
        kill()
        process.stdout.close()
        process.stderr.close()
