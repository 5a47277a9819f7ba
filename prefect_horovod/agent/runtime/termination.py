"""The order in which a rank's processes get SIGTERM: the one that trains, and the rest once it has ended.

A data loader's worker that dies first makes PyTorch raise in the middle of the last save.
"""

import signal
from typing import Iterable, List

from . import processes
from .files import read_link
from .processes import Process

_SHELLS = ("sh", "bash", "dash", "zsh", "ksh", "csh", "tcsh", "fish")


class Termination:
    """For one rank. `family` is all below its wrapper, parents first, and `command` the id of its program."""

    def __init__(self, family: List[Process], command: int) -> None:
        self.awaited: List[Process] = []
        self._waiting = family
        own = processes.with_descendants([each for each in family if each.pid == command], family)
        trainers = _trainers(own)
        if trainers:
            # Or a script would go on to its next line, or pass on a signal of its own, to the workers too.
            for shell in filter(_is_shell, _ancestors(trainers, own)):
                processes.send(shell, signal.SIGSTOP)
            self._signal(trainers)

    def advance(self) -> bool:
        """Signal the next in line if the last have ended. Says whether any are still to come."""
        while self._waiting and not processes.alive(self.awaited):
            rest = self._waiting = processes.alive(self._waiting)
            leaders = _trainers(rest) or _topmost(
                [each for each in _upstream(rest) if not _is_shell(each)], rest
            )
            self._signal([*leaders, *_ancestors(leaders, rest)] or rest)
        return bool(self._waiting)

    def _signal(self, targets: List[Process]) -> None:
        self.awaited = targets
        self._waiting = [each for each in self._waiting if each not in targets]
        for process in targets:
            processes.send(process, signal.SIGTERM)
            processes.send(process, signal.SIGCONT)


def _trainers(family: List[Process]) -> List[Process]:
    candidates = _upstream(family)
    with_mpi = [each for each in candidates if processes.has_loaded_mpi(each.pid)]
    return _topmost(with_mpi or [each for each in candidates if processes.is_python(each.pid)], family)


def _upstream(family: List[Process]) -> List[Process]:
    """Without the likes of `tee`, which read another's output, and must last as long as it does."""
    outputs = {read_link(f"/proc/{each.pid}/fd/1") for each in family}
    pipes = {output for output in outputs if output.startswith("pipe:")}
    return [each for each in family if read_link(f"/proc/{each.pid}/fd/0") not in pipes]


def _topmost(chosen: List[Process], family: List[Process]) -> List[Process]:
    return [each for each in chosen if not any(above in chosen for above in _ancestors([each], family))]


def _ancestors(chosen: Iterable[Process], family: List[Process]) -> List[Process]:
    by_id, found = {each.pid: each for each in family}, []
    for process in chosen:
        while process.parent in by_id:
            process = by_id.pop(process.parent)
            found.append(process)
    return found


def _is_shell(process: Process) -> bool:
    return processes.program(process.pid) in _SHELLS
