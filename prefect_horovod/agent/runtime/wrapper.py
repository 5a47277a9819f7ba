"""Runs one program, writes its masked output to a log, and records how and when it ended.

Nothing here may hurt the program: when the disk is full its output is dropped, and it never waits for us.
"""

import fcntl
import json
import os
import select
import signal
import struct
import time
from contextlib import suppress
from typing import Any, Callable, Dict, List, Optional

from .inner_launchers import separate_launcher
from .masking import Masker, mask
from .processes import identify
from .state import AttemptFolder
from .upkeep import Upkeep, restore_file

with suppress(ImportError):
    import ctypes

_PR_SET_CHILD_SUBREAPER = 36
_F_SETPIPE_SZ = 1031
_PIPE_SIZE = 1 << 20
_ENDING_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_SIGNAL_INFO = struct.Struct("12xI112x")  # The sender's id, in a signalfd_siginfo.
# Of the log's end, for when its file is deleted before the launcher has copied it.
_KEPT_BYTES = 1 << 16


class Wrapper:
    def __init__(self, attempt: AttemptFolder, name: str, secrets: List[str]) -> None:
        self._attempt = attempt
        self._name = name
        self._is_rank = name.startswith("rank-")
        self._secrets = secrets
        self._masker = Masker(secrets)
        self._log = attempt.log(name)
        self._written = 0
        self._recent = b""
        self._state: Dict[str, Any] = {}
        self._told_to_end = False
        self._notes = b""
        self._has_folder = True

    def start(self, argv: List[str], env: Dict[str, str]) -> None:
        _adopt_orphans()
        self._upkeep = Upkeep(self._attempt, self._is_rank)
        self._bell = self._attempt.open_bell()
        self._wake_up = self._catch_signals()
        self._output, pipe = os.pipe()
        os.set_blocking(self._output, False)
        with suppress(OSError):
            fcntl.fcntl(self._output, _F_SETPIPE_SZ, _PIPE_SIZE)
        self._sources: Dict[int, Callable[[], Any]] = {
            self._output: self._copy_output,
            self._wake_up: self._take_wake_up,
        }
        if self._is_rank:
            self._open_notes()
        self._senders = _signal_senders()
        if self._senders is not None:
            self._sources[self._senders] = self._take_senders
        self._child = os.fork()
        if not self._child:
            _become(argv, env, pipe)
        os.close(pipe)
        self._record(wrapper=identify(os.getpid()), child=identify(self._child), started=time.monotonic())

    def wait(self) -> int:
        """Until the program and all that it started are gone. Returns its status as a shell would."""
        next_upkeep = time.monotonic() + 0.9
        while self._reap() or self._must_stay():
            for source in select.select(list(self._sources), [], [], 0.05 if self._ended() else 1)[0]:
                if source in self._sources:
                    self._sources[source]()
            if time.monotonic() >= next_upkeep:
                next_upkeep = time.monotonic() + 0.9
                self._restore()
                with suppress(ImportError):
                    self._upkeep.tend()
        self._drain()
        if self._upkeep.ender and not self._is_rank:
            self._upkeep.ender.join()
        if self._state["signal"]:
            return int(128 + self._state["signal"])
        # So that mpirun's own status of 0 says that every rank has finished.
        was_stopped = (
            self._told_to_end or self._upkeep.phase.get("stopping", float("inf")) < self._state["ended"]
        )
        return self._state["exit_code"] or (128 + signal.SIGTERM if was_stopped else 0)

    def _ended(self) -> bool:
        return "ended" in self._state

    def _must_stay(self) -> bool:
        """If a failed rank's wrapper left, mpirun would kill the others before their stacks are taken."""
        if not self._is_rank or self._told_to_end or not self._has_folder:
            return False
        phase = self._upkeep.phase
        return not phase.get("released") and (self._state["exit_code"] != 0 or "stopping" in phase)

    def _reap(self) -> bool:
        """Collect the children that have ended, and say whether any are left."""
        while True:
            self._take_senders()  # While the sender, even if it has ended, is still there to be looked at.
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if not pid:
                return True
            if pid == self._child:
                ended = time.monotonic()
                self._drain()
                self._record(
                    ended=ended,
                    exit_code=os.WEXITSTATUS(status) if os.WIFEXITED(status) else None,
                    signal=os.WTERMSIG(status) if os.WIFSIGNALED(status) else None,
                    told_to_end=self._told_to_end,
                )

    def _catch_signals(self) -> int:
        """mpirun signals the whole process group, so the program gets its own copy of each."""
        reading, writing = os.pipe()
        os.set_blocking(writing, False)
        signal.set_wakeup_fd(writing)
        for number in (*_ENDING_SIGNALS, signal.SIGCHLD, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2):
            signal.signal(number, self._on_signal)
        return reading

    def _on_signal(self, number: int, frame: object) -> None:
        if number in _ENDING_SIGNALS:
            self._told_to_end = True

    def _take_wake_up(self) -> None:
        os.read(self._wake_up, 1024)
        self._note_being_told()

    def _take_senders(self) -> None:
        """A script that ends its helpers with `kill 0` signals us too, and that is no order to end."""
        with suppress(BlockingIOError):
            while self._senders is not None:
                (sender,) = _SIGNAL_INFO.unpack(os.read(self._senders, _SIGNAL_INFO.size))
                self._told_to_end |= not _is_in_our_group(sender)
        self._note_being_told()

    def _note_being_told(self) -> None:
        if self._told_to_end and not self._ended() and not self._state.get("told_to_end"):
            self._record(told_to_end=True)  # SIGKILL may follow before the program ends.

    def _copy_output(self) -> bool:
        try:
            data = os.read(self._output, _PIPE_SIZE)
        except BlockingIOError:
            return False
        if not data:
            self._sources.pop(self._output, None)
        self._store(self._masker.feed(data) if data else self._masker.flush())
        if 0 < len(data) < 4096:
            time.sleep(0.002)  # Lets a rank that prints line by line fill the pipe, not wake us each time.
        return bool(data)

    def _drain(self) -> None:
        for _ in range(4):  # Bounded, since something that the program started may still be printing.
            if not self._copy_output():
                break
        if self._is_rank:
            self._take_notes()

    def _store(self, data: bytes) -> None:
        offset, self._written = self._written, self._written + len(data)
        self._recent = (self._recent + data[-_KEPT_BYTES:])[-_KEPT_BYTES:]
        if not self._has_folder:
            return
        try:
            self._log.write(offset, data)
        except FileNotFoundError:
            self._restore()
        except OSError:
            self._record(dropped_until=self._written)
        self._ring()

    def _restore(self) -> None:
        """Put back this wrapper's own files, if a cleaner of /tmp has taken them."""
        self._has_folder = self._upkeep.restore()
        if not self._has_folder:
            return
        cell = self._attempt.state(self._name)
        with suppress(OSError):
            if not os.path.exists(cell.path):
                restore_file(cell.path, cell.content(self._state))
            if self._log.is_lost():
                self._log = self._attempt.log(self._name)
                self._log.write(self._written - len(self._recent), self._recent)
            if self._is_rank and not os.path.exists(self._attempt.notes(self._name)):
                os.mkfifo(self._attempt.notes(self._name), 0o600)
                former = self._notes_pipe
                self._open_notes()
                del self._sources[former]
                os.close(former)

    def _open_notes(self) -> None:
        self._notes_pipe = os.open(self._attempt.notes(self._name), os.O_RDWR | os.O_NONBLOCK)
        self._sources[self._notes_pipe] = self._take_notes

    def _take_notes(self) -> None:
        """What the hooks inside the rank's Python saw: a line of JSON each."""
        with suppress(BlockingIOError):
            self._notes += os.read(self._notes_pipe, 1 << 16)
        *lines, self._notes = self._notes.split(b"\n")
        for line in lines:
            with suppress(ValueError, KeyError):
                note = json.loads(line.decode())
                if note["kind"] == "launched":
                    self._stop_a_separate_training(note)
                    continue
                for field, most in (("message", 300), ("traceback", 3000)):
                    if field in note:
                        text = mask(note[field], self._secrets)
                        note[field] = text[:most] if field == "message" else text[-most:]
                self._record(**{note.pop("kind"): dict(note, at=time.monotonic())})

    def _stop_a_separate_training(self, note: Dict[str, Any]) -> None:
        """At once, before it can write where the first rank's does."""
        launcher = self._name != "rank-0" and separate_launcher(note["parent"], note["nodes"], os.getpid())
        if launcher:
            with suppress(OSError):
                os.kill(note["pid"], signal.SIGKILL)
            self._record(inner_launcher=launcher)

    def _record(self, **changes: Any) -> None:
        self._state.update(changes)
        with suppress(OSError):
            if not os.path.exists(self._attempt.plan_file):
                self._restore()
            if self._has_folder:
                self._attempt.state(self._name).write(self._state)
        self._ring()

    def _ring(self) -> None:
        with suppress(OSError):  # It is full if no agent listens.
            os.write(self._bell, b".")


def _signal_senders() -> Optional[int]:
    """A signalfd for the ending signals. Without ctypes their handler hears them, but not who sent them."""
    with suppress(NameError, OSError, AttributeError):
        wanted = (ctypes.c_ulong * 32)(sum(1 << (number - 1) for number in _ENDING_SIGNALS))
        descriptor: int = ctypes.CDLL(None).signalfd(-1, wanted, os.O_NONBLOCK | os.O_CLOEXEC)
        if descriptor >= 0:
            signal.pthread_sigmask(signal.SIG_BLOCK, _ENDING_SIGNALS)
            return descriptor
    return None


def _is_in_our_group(sender: int) -> bool:
    """One that is gone was a `kill` that ended itself with the rest: mpirun and schedulers stay."""
    try:
        return sender != 0 and sender != os.getppid() and os.getpgid(sender) == os.getpgrp()
    except ProcessLookupError:
        return True


def _adopt_orphans() -> None:
    """So that what calls setsid or forks twice still descends from us. Without ctypes, the key finds it."""
    with suppress(NameError, OSError, AttributeError):
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def _become(argv: List[str], env: Dict[str, str], output: int) -> None:
    """Other inherited descriptors stay open: MPICH hands the rank one."""
    try:
        os.dup2(output, 1)
        os.dup2(output, 2)
        # Python ignores the first two, and that is inherited, as our blocking of the others is.
        for number in (signal.SIGPIPE, signal.SIGXFSZ, *_ENDING_SIGNALS):
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _ENDING_SIGNALS)
        os.execvpe(argv[0], argv, env)
    except OSError as error:
        missing = isinstance(error, FileNotFoundError)
        os.write(2, os.fsencode(f"{argv[0]}: {'command not found' if missing else error.strerror}\n"))
        os._exit(127 if missing else 126)
    finally:
        os._exit(126)
