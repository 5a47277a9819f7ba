"""Ends a job's processes. They are known by descent and by the job's key, never by name."""

import os
import signal
import threading
import time
from contextlib import suppress
from functools import partial
from typing import Any, Callable, List, TypeVar

from . import processes
from .mpich_cleanup import remove_litter
from .processes import Process
from .state import JOB_VARIABLE, AttemptFolder, JobFolder, find_job, remove_tree
from .termination import Termination

Session = Any
KILL_TIMEOUT = 5
_RESTORE_TIMEOUT = 2
_LONGEST_SWEEP_SECONDS = 30

T = TypeVar("T")


def ranks(session: Session, key: str, grace: float, reason: str, silence: float) -> None:
    """The first half of stopping. Wrappers stay, so that mpirun can't cut another host's grace short.

    `reason` and `silence` are kept for a launcher that finds the attempt half stopped.
    """
    job = session.job(key)
    _see_through(session, lambda: end_ranks(job, grace, reason=reason, silence=silence), grace)


def the_rest(session: Session, key: str) -> List[int]:
    """The second half. Returns the ids of the processes that even SIGKILL didn't end."""
    return _see_through(session, partial(sweep, session.job(key)))


def by_request(session: Session, key: str) -> bool:
    """Like `ranks`, without taking command: a launcher sees the job as cancelled. False if it isn't here."""
    job = find_job(session.state_dir, key)
    if job:
        _see_through(session, partial(_end_for, job, "cancelled"), _grace(job))
    return job is not None


def the_rest_by_request(session: Session, key: str) -> List[int]:
    job = find_job(session.state_dir, key)
    return _see_through(session, partial(sweep, job)) if job else []


def _see_through(session: Session, work: Callable[[], T], grace: float = 0) -> T:
    """The agent stays for it even if its launcher goes."""
    done = threading.Event()

    def wait() -> None:
        done.wait(grace + _LONGEST_SWEEP_SECONDS)

    session.at_exit.append(wait)
    try:
        return work()
    finally:
        done.set()
        session.at_exit.remove(wait)


def end_lease(job: JobFolder) -> None:
    until = time.monotonic() + _grace(job)
    _end_for(job, "lease_ended")
    # Once this host is swept, mpirun ends the ranks of the others, which may still be saving.
    time.sleep(max(0, until - time.monotonic()))
    sweep(job)


def _end_for(job: JobFolder, reason: str) -> None:
    with suppress(OSError):
        job.ending.write({"reason": reason, "at": time.monotonic()})
    end_ranks(job, _grace(job), reason=reason)


def _grace(job: JobFolder) -> float:
    return float(max((attempt.plan.get("grace", 0) for attempt in job.attempts()), default=0))


def end_ranks(job: JobFolder, grace: float, **why: Any) -> None:
    _wait_for_files(job)
    phases = [attempt.phase.read() for attempt in job.attempts()]
    deadline = min([time.monotonic() + grace, *(phase["kill_at"] for phase in phases if "kill_at" in phase)])
    _enter_phase(job, "stopping", **why)
    for attempt in job.attempts():
        with suppress(OSError):
            attempt.phase.write(dict(attempt.phase.read(), kill_at=deadline))
    # A second SIGTERM could cut short the save that the first began.
    terminations = [] if any(phases) else _terminations(job)
    while True:
        terminations = [termination for termination in terminations if termination.advance()]
        # What a rank starts in order to save its last checkpoint shares its grace.
        targets = _rank_processes(job)
        if not targets or time.monotonic() >= deadline:
            break
        awaited = [termination.awaited for termination in terminations] or [targets]
        while time.monotonic() < deadline and all(map(processes.alive, awaited)):
            time.sleep(0.01)
    if targets:
        _kill(lambda: _rank_processes(job))


def freeze(job: JobFolder) -> None:
    """Keep the ranks from writing until a sweep or the lease ends them. On SIGTERM they would save."""
    _enter_phase(job, "stopping", reason="host_lost")
    wrappers = _pids(_wrappers(job))
    for _ in range(3):  # A process can fork between our look and our signal.
        for process in _job_processes(job):
            if process.pid not in wrappers:
                processes.send(process, signal.SIGSTOP)


def sweep(job: JobFolder) -> List[int]:
    """Kill all that is left, and give the ids of what won't die. Only /proc can say that nothing is."""
    if not job.attempts() and not job.has_processes():
        return []
    _wait_for_files(job)
    _enter_phase(job, "released")
    # Wrappers leave by themselves, and only after they have written all the output.
    _kill(lambda: _rank_processes(job))
    _wait_for(_others(_wrappers(job, ranks_only=True)), 2)
    wrappers = _wrappers(job)
    _kill(lambda: [process for process in _job_processes(job) if process.pid not in _pids(wrappers)])
    _wait_for(_others(wrappers), 1)
    left = _kill(lambda: _job_processes(job))
    for attempt in job.attempts():
        remove_temporary_files(attempt)
    return sorted(_pids(left))


def remove_temporary_files(attempt: AttemptFolder) -> None:
    remove_tree(attempt.scratch)
    remove_tree(attempt.job.shared_memory)
    remove_litter(attempt)


def _wait_for_files(job: JobFolder) -> None:
    """If a cleaner has just taken those that name the wrappers, the wrappers are about to put them back."""
    deadline = time.monotonic() + _RESTORE_TIMEOUT
    while (
        not any(each.plan for each in job.attempts()) and time.monotonic() < deadline and job.has_processes()
    ):
        time.sleep(0.1)


def _enter_phase(job: JobFolder, phase: str, **details: Any) -> None:
    for attempt in job.attempts():
        with suppress(OSError):
            attempt.phase.write({phase: time.monotonic(), **details, **attempt.phase.read()})


def _terminations(job: JobFolder) -> List[Termination]:
    everything, found = processes.everything(), []
    for attempt in job.attempts():
        for name in attempt.rank_names():
            wrapper = attempt.wrapper(name)
            if wrapper:
                family = processes.with_descendants([wrapper], everything)[1:]
                found.append(Termination(family, command=attempt.state(name).read()["child"][0]))
    return found


def _pids(found: List[Process]) -> List[int]:
    return [process.pid for process in found]


def _others(found: List[Process]) -> List[Process]:
    return [process for process in found if process.pid != os.getpid()]


def _wrappers(job: JobFolder, ranks_only: bool = False) -> List[Process]:
    found = (
        attempt.wrapper(name)
        for attempt in job.attempts()
        for name in (attempt.rank_names() if ranks_only else attempt.names())
    )
    return [wrapper for wrapper in found if wrapper]


def _rank_processes(job: JobFolder) -> List[Process]:
    wrappers = _wrappers(job, ranks_only=True)
    return processes.with_descendants(wrappers, processes.everything())[len(wrappers) :] if wrappers else []


def _job_processes(job: JobFolder) -> List[Process]:
    everything = processes.everything()
    keyed = processes.with_variable(JOB_VARIABLE, job.key, everything)
    return _others(processes.with_descendants(_wrappers(job) + keyed, everything))


def _wait_for(targets: List[Process], timeout: float) -> None:
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline and processes.alive(targets):
        time.sleep(0.01)


def _kill(find: Callable[[], List[Process]]) -> List[Process]:
    """Again and again, since a process can fork between our look and our signal."""
    deadline = time.monotonic() + KILL_TIMEOUT
    while True:
        targets = find()
        if not targets or time.monotonic() > deadline:
            return targets
        for process in targets:
            processes.send(process, signal.SIGKILL)
        _wait_for(targets, 0.5)
