"""File systems: which of them hang, and how much room they have."""

import errno
import os
import time
from contextlib import suppress
from functools import partial
from typing import Any, Dict, List

from ..runtime.processes import read_bytes
from ..server.session import Session
from .deadlines import within
from .environment import native

_DEAD = (errno.EIO, errno.ESTALE, errno.ENOTCONN, errno.EHOSTDOWN, errno.ESHUTDOWN, errno.ETIMEDOUT)
_REMOTE = (
    "nfs",
    "lustre",
    "fuse",
    "cifs",
    "smb",
    "gpfs",
    "beegfs",
    "ceph",
    "panfs",
    "wekafs",
    "9p",
    "virtiofs",
)

_tokens: Dict[str, str] = {}


def hung_mounts(session: Session, paths: List[str], workdir: str, timeout: float) -> Dict[str, List[str]]:
    """The mounts that give no answer, and which of the job's `paths` they block."""
    points = []
    for line in os.fsdecode(read_bytes("/proc/self/mounts")).splitlines():
        _, point, kind = line.split(" ")[:3]
        if kind.startswith(_REMOTE) and kind not in ("nfsd", "fusectl"):
            points.append(point.replace("\\040", " "))
    workdir = os.path.abspath(os.path.expanduser(native(workdir)))
    wanted = [
        os.path.join(workdir, os.path.expanduser(native(path))) for path in ["", session.state_dir, *paths]
    ]
    hung = list(within(timeout, {point: partial(_touch, point) for point in points})[1])
    # A link can lead into a mount, so each path is tried for itself.
    blocked = within(1, {path: partial(_touch, path) for path in wanted})[1] if hung else {}
    return {"hung": hung, "blocked": sorted({os.path.normpath(path) for path in blocked})}


def _touch(path: str) -> None:
    """Only a mount that is dead fails; one that is closed to us, or a missing file, does not."""
    try:
        os.statvfs(path)
    except OSError as error:
        if error.errno in _DEAD:
            raise


def _nearest(path: str) -> str:
    """The folder, or else the nearest above it that exists, since a job makes its own."""
    path = os.path.abspath(path)
    while not os.path.exists(path) and path != os.path.dirname(path):
        path = os.path.dirname(path)
    return path


def room(path: str) -> Dict[str, Any]:
    path = _nearest(path)
    disk = os.statvfs(path)
    return {
        "path": path,
        # Some file systems, such as those over object stores, count neither.
        "size": disk.f_blocks * disk.f_frsize or None,
        "free": disk.f_bavail * disk.f_frsize if disk.f_blocks else None,
        "free_files": disk.f_favail if disk.f_files else None,
        "writable": os.access(path, os.W_OK) and not disk.f_flag & os.ST_RDONLY,
    }


def leave_token(session: Session, name: str, folder: str, token: str) -> int:
    """Make an empty file for other hosts to look for. Gives how many levels above `folder` it lies."""
    folder = os.path.abspath(session.environments[name].path(native(folder)))
    place = _nearest(folder)
    session.at_exit.append(partial(remove_token, session, token))
    _tokens[token] = os.path.join(place, token)
    open(_tokens[token], "x").close()
    return folder.rstrip("/").count("/") - place.rstrip("/").count("/")


def sees_token(session: Session, name: str, folder: str, levels: int, token: str, timeout: float) -> bool:
    place = os.path.abspath(os.path.join(session.environments[name].path(native(folder)), *[".."] * levels))
    until = time.monotonic() + timeout
    while not os.path.exists(os.path.join(place, token)):
        if time.monotonic() > until:
            return False
        time.sleep(0.1)
        with suppress(OSError):
            os.close(os.open(place, os.O_RDONLY))  # Opening a folder makes NFS forget what wasn't in it.
    return True


def remove_token(session: Session, token: str) -> None:
    with suppress(KeyError, OSError):
        os.unlink(_tokens.pop(token))
