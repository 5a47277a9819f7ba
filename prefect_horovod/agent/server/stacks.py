"""Python stacks of a rank's processes: from faulthandler, which needs no ptrace, or else from py-spy."""

import json
import os
import re
import signal
import threading
import time
from contextlib import ExitStack, suppress
from typing import Dict, List, Optional

from ..facts.commands import run
from ..facts.environment import Environment
from ..protocol import ProcessStacks, StackFrame, ThreadStack
from ..runtime import processes
from ..runtime.files import list_folder, read_bytes, read_link
from ..runtime.processes import Process
from ..runtime.state import AttemptFolder
from ..stored import rank_name

_ANSWER_TIMEOUT = 0.8
_MOST_PROCESSES = 32
_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')


def script_process(family: List[Process]) -> Process:
    """The one that trains, as against a shell around it or a loader below it. Parents come first."""
    if len(family) == 1:
        return family[0]
    with_mpi = (process for process in family if processes.has_loaded_mpi(process.pid))
    pythons = (process for process in family if processes.is_python(process.pid))
    return next(with_mpi, None) or next(pythons, family[0])


def take(
    attempt: AttemptFolder, environment: Optional[Environment], may_signal: bool
) -> Dict[int, List[ProcessStacks]]:
    """By rank. faulthandler walks other threads' frames as they run, which can crash the process."""
    everything = processes.everything()
    families = {}
    for rank in attempt.ranks():
        wrapper = attempt.wrapper(rank_name(rank))
        if wrapper:
            families[rank] = processes.with_descendants([wrapper], everything)[1 : 1 + _MOST_PROCESSES]
    members = [process for family in families.values() for process in family]
    threads = _ask_faulthandler(attempt, members) if may_signal else {}
    if environment:
        silent = [each for each in members if not threads.get(each.pid) and processes.is_python(each.pid)]
        threads.update(_ask_py_spy(environment, silent))
        _add_source(environment, [thread for found in threads.values() for thread in found])
    stacks = {}
    for rank, family in families.items():
        script = script_process(family) if family else None
        stacks[rank] = [
            ProcessStacks(
                pid=each.pid, main=each is script, state=each.state, threads=threads.get(each.pid, [])
            )
            for each in family
        ]
    return stacks


def _dump_file(process: Process, path: str) -> Optional[str]:
    """If it still catches the signal, and still has the file open: else the dump could land in another."""
    caught = re.search(rb"SigCgt:\s*(\w+)", read_bytes(f"/proc/{process.pid}/status"))
    if process.state in "Tt" or not caught or not int(caught.group(1), 16) >> (signal.SIGURG - 1) & 1:
        return None
    descriptors = (f"/proc/{process.pid}/fd/{each}" for each in list_folder(f"/proc/{process.pid}/fd"))
    return next((each for each in descriptors if read_link(each) in (path, path + " (deleted)")), None)


def _ask_faulthandler(attempt: AttemptFolder, members: List[Process]) -> Dict[int, List[ThreadStack]]:
    files = {}
    with ExitStack() as opened:
        for process in members:
            path = _dump_file(process, os.path.realpath(os.path.join(attempt.stacks, str(process.pid))))
            if path:
                with suppress(OSError):
                    file = opened.enter_context(open(path, "r+b"))
                    file.truncate(0)
                    processes.send(process, signal.SIGURG)
                    files[process.pid] = f"/proc/self/fd/{file.fileno()}"
        return _read_dumps(files)


def _read_dumps(paths: Dict[int, str]) -> Dict[int, List[ThreadStack]]:
    dumps: Dict[int, bytes] = {}
    deadline = time.monotonic() + _ANSWER_TIMEOUT
    while paths and time.monotonic() < deadline:
        time.sleep(0.04)
        earlier, dumps = dumps, {pid: read_bytes(path) for pid, path in paths.items()}
        if dumps == earlier and all(dump.endswith(b"\n") for dump in dumps.values()):
            break
    return {pid: parse_dump(dump.decode("utf-8", "replace")) for pid, dump in dumps.items()}


def parse_dump(dump: str) -> List[ThreadStack]:
    """faulthandler lists the newest thread first, so the main one is last."""
    threads: List[ThreadStack] = []
    for line in dump.splitlines():
        frame = _FRAME.fullmatch(line)
        if line.endswith("(most recent call first):"):
            threads.append(ThreadStack(main=False, frames=[]))
        elif frame and threads:
            file, number, function = frame.groups()
            threads[-1].frames.append(StackFrame(file=_unescape(file), line=int(number), function=function))
    if threads:
        threads[-1].main = True
    return threads


def _unescape(path: str) -> str:
    return re.sub(r"\\x(\w{2})|\\u(\w{4})", lambda code: chr(int(code.group(1) or code.group(2), 16)), path)


def _ask_py_spy(environment: Environment, silent: List[Process]) -> Dict[int, List[ThreadStack]]:
    py_spy = environment.which("py-spy")
    found: Dict[int, List[ThreadStack]] = {}

    def ask(program: str, pid: int) -> None:
        with suppress(OSError, ValueError, KeyError):
            output = run([program, "dump", "--json", "--nonblocking", "--pid", str(pid)], 1.5)
            threads = json.loads(output.stdout.decode())
            main = next((thread for thread in threads if thread.get("os_thread_id") == pid), None)
            found[pid] = [
                ThreadStack(
                    main=thread is (main or threads[-1]),
                    frames=[
                        StackFrame(file=frame["filename"], line=frame["line"], function=frame["name"])
                        for frame in thread["frames"]
                    ],
                )
                for thread in threads
            ]

    askers = [threading.Thread(target=ask, args=(py_spy, process.pid)) for process in silent if py_spy]
    for asker in askers:
        asker.start()
    for asker in askers:
        asker.join()
    return found


def _add_source(environment: Environment, threads: List[ThreadStack]) -> None:
    """The line's text tells a rank that waits in `comm.allreduce` from one in `time.sleep`: both call C."""
    frames = [frame for thread in threads for frame in thread.frames]
    files: Dict[str, List[bytes]] = {}

    def read_files() -> None:
        for path in {frame.file for frame in frames}:
            with suppress(UnicodeError):
                files[path] = read_bytes(environment.path(path)).splitlines()

    reader = threading.Thread(target=read_files, daemon=True)  # The hang may be the mount that they lie on.
    reader.start()
    reader.join(0.5)
    masked: Dict[bytes, str] = {}
    for frame in frames:
        line = statement_at(files.get(frame.file, []), frame.line)
        if line not in masked:
            masked[line] = environment.mask(line.decode("utf-8", "replace"))[:200]
        frame.source = masked[line]


def statement_at(lines: List[bytes], number: int) -> bytes:
    """A sleep comes with the head of its polling loop, which says what it waits for."""
    line = b"".join(lines[number - 1 : number])
    above = b"".join(lines[max(0, number - 2) : number - 1]).partition(b"#")[0].strip()
    polls = b"sleep(" in line and above.startswith(b"while ") and above.endswith(b":")
    return (above + b" " if polls else b"") + line.strip()
