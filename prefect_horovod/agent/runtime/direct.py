"""Starts a host's ranks without MPI, and waits for them. It runs in a fork of the agent: no Python starts.

The first host also waits to hear that each other's ranks have exited with 0. So its own status of 0 says what
mpirun's does: that the whole job has finished, even if no launcher can reach some host again.
"""

import os
import socket
import threading
import time
from contextlib import suppress
from typing import Callable, Dict

from ..stored import ExitBarrier, rank_name
from .rank import run_rank
from .state import AttemptFolder
from .wrapper import close_inherited, exit_with

_SOCKET_TIMEOUT = 2
_REPORT_TIMEOUT = 10


def run_all_ranks(attempt: AttemptFolder, env: Dict[str, str]) -> int:
    """Returns 0 if they all did. Whatever befalls this process, the ranks go on."""
    close_inherited(first=3)
    wrappers = {_fork_wrapper(attempt, rank, env): rank for rank in attempt.plan.ranks}
    barrier = attempt.plan.exit_barrier
    have_others_finished = _listen(barrier) if barrier and barrier.position == 0 else lambda: True
    if not _have_all_finished(attempt, wrappers):
        return 1
    if barrier and barrier.position:
        _report(barrier)
    return 0 if have_others_finished() else 1


def _fork_wrapper(attempt: AttemptFolder, rank: int, env: Dict[str, str]) -> int:
    pid = os.fork()
    if not pid:
        os.setpgid(0, 0)  # As under mpirun, so that a script's `kill 0` reaches no other rank.
        exit_with(lambda: run_rank(attempt, rank, env))
    return pid


def _have_all_finished(attempt: AttemptFolder, wrappers: Dict[int, int]) -> bool:
    statuses = []
    while wrappers:
        pid, status = os.wait()
        rank = wrappers.pop(pid)
        if status and not attempt.state(rank_name(rank)).read():
            raise ChildProcessError(f"rank {rank} couldn't be started")
        statuses.append(status)
    return not any(statuses)


def _line(barrier: ExitBarrier, position: int) -> bytes:
    return f"{barrier.token} {position}".encode()


def _report(barrier: ExitBarrier) -> None:
    """If that fails, the launcher can still ask this host itself."""
    until = time.monotonic() + _REPORT_TIMEOUT
    while time.monotonic() < until:
        with suppress(OSError), socket.socket() as connection:
            connection.settimeout(_SOCKET_TIMEOUT)
            connection.connect((barrier.address, barrier.port))
            return connection.sendall(_line(barrier, barrier.position))
        time.sleep(0.1)
    os.write(
        2, f"prefect-horovod: {barrier.address}:{barrier.port} didn't hear that we have finished\n".encode()
    )


def _listen(barrier: ExitBarrier) -> Callable[[], bool]:
    """Gives a function that waits for the others' reports. A stop, or the lease's end, bounds that wait."""
    awaited = {_line(barrier, position) for position in range(1, barrier.hosts)}

    def take_reports() -> None:
        with suppress(OSError), socket.socket() as listener:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind((barrier.address, barrier.port))
            listener.listen(barrier.hosts)
            while awaited:
                with listener.accept()[0] as connection, suppress(OSError):
                    connection.settimeout(_SOCKET_TIMEOUT)
                    awaited.discard(connection.recv(256))

    def wait() -> bool:
        thread.join()
        return not awaited

    thread = threading.Thread(target=take_reports, daemon=True)
    thread.start()
    return wait
