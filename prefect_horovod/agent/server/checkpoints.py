"""Looks at a checkpoint folder, and marks it as one job's. No checkpoint is ever opened for writing."""

import json
import os
import re
import stat
import time
from contextlib import suppress
from typing import Any, Callable, Dict, Iterator, List, Optional

from ..errors import AgentError
from ..facts.environment import native
from ..runtime.state import find_job, list_folder, read_json
from .session import Session

MARKER = ".prefect-horovod"
_TOUCH_EVERY_SECONDS = 10
FENCE_LOOK_SECONDS = 1
# A job that died without a word holds its folder for this long. NFS may show a time a minute late.
STALE_AFTER = 120
# The same for a launch of the same job. Its successor waits, and doesn't give up.
OWN_STALE_AFTER = 3 * _TOUCH_EVERY_SECONDS
_MOST_FENCED = 20
_MOST_ENTRIES, _DEEPEST = 2000, 4


class Marker:
    """The hidden file through which the jobs, launchers and hosts that use a folder know of each other.

    key, label, live   whose the folder is, and whether that job still has it
    pattern, since     how its checkpoints are named, and from when files there can be its own
    launch, finished   the last launch that began, and the last whose ranks all exited with 0
    fenced             launches that have been given up, whose ranks must write no more
    """

    def __init__(self, root: str, key: str) -> None:
        self.root, self._key = root, key
        self.path = os.path.join(root, MARKER)

    def read(self) -> Dict[str, Any]:
        return _holder(self.path)

    def amend(self, **changes: Any) -> None:
        """If it is this job's."""
        held = self.read()
        if held.get("key") == self._key:
            os.replace(self._draft(dict(held, **changes)), self.path)

    def take(self, label: str, pattern: str, given_up: List[str]) -> None:
        """`given_up` are the launches of this job that its launcher knows to be over."""
        os.makedirs(self.root, exist_ok=True)
        ours = {"key": self._key, "label": label, "live": True, "pattern": pattern}
        draft = self._draft(ours)
        try:
            # Of two jobs that come at once, each sees the other's draft or its marker.
            now = os.stat(draft).st_mtime  # The file server's clock, like the marker's.
            drafts = [
                os.path.join(self.root, n) for n in list_folder(self.root) if n.startswith(MARKER + ".")
            ]
            for path in [*drafts, self.path]:
                with suppress(FileNotFoundError):
                    self._refuse_if_held(_holder(path), now - os.stat(path).st_mtime, given_up)
            last = self.read()
            fenced = [*last.get("fenced", []), *filter(None, [last.get("launch")]), *given_up[-1:]]
            goes_on = last.get("pattern") == pattern and (last["key"] == self._key or "finished" not in last)
            since = last.get("since", now) if goes_on else now
            content = dict(ours, since=since, fenced=list(dict.fromkeys(fenced))[-_MOST_FENCED:])
            os.replace(self._draft(content), self.path)
        finally:
            with suppress(FileNotFoundError):
                os.unlink(draft)

    def release(self, launches: List[str]) -> None:
        """Unless another launch than these has it. The file stays, so that a rerun knows its checkpoints."""
        if self.read().get("launch") in (None, *launches):
            self.amend(live=False)

    def keep(self, launch: str, announce: bool, on_fenced: Callable[[], None]) -> None:
        """Runs on each host for as long as anything of the launch does, launcher or no launcher."""
        next_touch = 0.0
        while True:
            held = self.read()
            if launch in held.get("fenced", []):
                return on_fenced()
            if held.get("key") == self._key and time.monotonic() >= next_touch:
                next_touch = time.monotonic() + _TOUCH_EVERY_SECONDS
                with suppress(OSError):
                    if announce:
                        self.amend(launch=launch)
                        announce = False
                    os.utime(self.path)
            time.sleep(FENCE_LOOK_SECONDS)

    def _refuse_if_held(self, holder: Dict[str, Any], age: float, given_up: List[str]) -> None:
        if not holder.get("live"):
            return
        if holder["key"] != self._key and age < STALE_AFTER:
            raise AgentError("busy", f"{holder['label']} (job {holder['key']})")
        if (
            holder["key"] == self._key
            and holder.get("launch") not in (None, *given_up)
            and age < OWN_STALE_AFTER
        ):
            raise AgentError("held", "an earlier launch of this job, on hosts that we don't reach")

    def _draft(self, content: Dict[str, Any]) -> str:
        draft = f"{self.path}.{self._key}"
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW, 0o666), "w") as file:
            json.dump(content, file)
        return draft


def _holder(path: str) -> Dict[str, Any]:
    found = read_json(path)
    return found if isinstance(found, dict) and {"key", "label"} <= found.keys() else {}


def _marker(session: Session, key: str, folder: str) -> Marker:
    return Marker(session.environments[key].path(native(folder)), key)


def hold(session: Session, key: str, folder: str, label: str, pattern: str, given_up: List[str]) -> None:
    """Mark the folder as this job's, unless another that is alive has done so."""
    _marker(session, key, folder).take(label, pattern, given_up)


def touch(session: Session, key: str, folder: str) -> Optional[List[int]]:
    """Keep the mark fresh. Gives its time before and after, which show whether others do so too."""
    marker = _marker(session, key, folder)
    if marker.read().get("key") != key:
        return None
    before = os.stat(marker.path).st_mtime_ns
    os.utime(marker.path)
    return [before, os.stat(marker.path).st_mtime_ns]


def release(session: Session, key: str, folder: str, launches: List[str]) -> None:
    _marker(session, key, folder).release(launches)


def release_planned(session: Session, key: str) -> None:
    """The same for one who knows only the job's key. Its plan here has the rest."""
    job = find_job(session.state_dir, key)
    for plan in [attempt.plan for attempt in job.attempts()] if job else []:
        if plan.get("checkpoint_folder"):
            root = os.path.join(plan["workdir"], os.path.expanduser(plan["checkpoint_folder"]))
            Marker(root, key).release([plan.get("launch_id", "")])


def listing(session: Session, key: str, folder: str, entries: str) -> Dict[str, Any]:
    """The size and time of each file whose first path part matches `entries`, and the folder's marker.

    What can't be read is an error, and never taken to be absent.
    """
    marker, files = _marker(session, key, folder), {}
    for entry in filter(re.compile(entries).fullmatch, _names_in(marker.root)):
        for path in _files_under(os.path.join(marker.root, entry)):
            with suppress(FileNotFoundError):
                found = os.stat(path)
                files[os.path.relpath(path, marker.root)] = [found.st_size, found.st_mtime_ns]
    return {"root": marker.root, "files": files, "marker": marker.read() or None}


def contents(session: Session, key: str, folder: str) -> Dict[str, Any]:
    """The size and time of the files there, whatever their names. Of very many, those named last."""
    marker, files, count = _marker(session, key, folder), {}, 0
    folders, budget = [""], _MOST_ENTRIES
    while folders and budget > 0:
        parent = folders.pop()
        with suppress(PermissionError):
            names = sorted(_names_in(os.path.join(marker.root, parent)), key=lambda name: (len(name), name))
            names = [name for name in names if not name.startswith(".")]
            count += len(names)
            for name in names[-budget // 2 :]:
                budget -= 1
                relative = os.path.join(parent, name)
                with suppress(OSError):
                    found = os.lstat(os.path.join(marker.root, relative))
                    if stat.S_ISREG(found.st_mode):
                        files[_as_text(relative)] = [found.st_size, found.st_mtime_ns]
                    elif stat.S_ISDIR(found.st_mode) and relative.count("/") + 1 < _DEEPEST:
                        folders.append(relative)
    return {"root": _as_text(marker.root), "files": files, "marker": marker.read() or None, "count": count}


def examine(session: Session, key: str, folder: str, names: List[str], read: bool) -> Dict[str, Any]:
    """A checkpoint's size as this host sees it and, with `read`, whether its files' formats are whole."""
    from .formats import is_whole

    root, size, verdicts = _marker(session, key, folder).root, 0, set()
    try:
        for path in (path for name in names for path in _files_under(os.path.join(root, name))):
            size += os.stat(path).st_size
            verdicts.add(is_whole(path) if read else None)
    except OSError as error:
        return {"size": None, "whole": None, "problem": error.strerror}
    return {"size": size, "whole": False if False in verdicts else (verdicts == {True} or None)}


def _as_text(name: str) -> str:
    return os.fsencode(name).decode("utf-8", "replace")


def _names_in(folder: str) -> List[str]:
    try:
        return os.listdir(folder)
    except FileNotFoundError:
        return []


def _files_under(top: str) -> Iterator[str]:
    def fail(error: OSError) -> None:
        if not isinstance(error, FileNotFoundError):
            raise error

    if not os.path.isdir(top):
        yield top
        return
    for parent, _, files in os.walk(top, onerror=fail):
        yield from (os.path.join(parent, file) for file in files)
