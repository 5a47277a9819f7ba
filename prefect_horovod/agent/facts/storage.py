"""File systems: which of them hang, and how much room they have."""

import errno
import os
import time
from contextlib import suppress
from functools import partial
from typing import Dict, List, Tuple

from ..protocol import DiskUsage, MountQuery, Mounts
from ..runtime.files import read_bytes
from .commands import Lookups
from .environment import native

_DEAD = (errno.EIO, errno.ESTALE, errno.ENOTCONN, errno.EHOSTDOWN, errno.ESHUTDOWN, errno.ETIMEDOUT)
_NETWORK_FILE_SYSTEMS = ("nfs", "lustre", "fuse.", "cifs", "smb", "gpfs", "beegfs", "ceph", "panfs", "wekafs")
# These can hang too, but needn't be shared with another host.
_SERVED_FILE_SYSTEMS = (*_NETWORK_FILE_SYSTEMS, "fuse", "9p", "virtiofs")

_tokens: Dict[str, str] = {}


def network_mounts(kinds: Tuple[str, ...] = _NETWORK_FILE_SYSTEMS) -> List[str]:
    mounts = (line.split(" ")[1:3] for line in os.fsdecode(read_bytes("/proc/self/mounts")).splitlines())
    return [
        point.replace("\\040", " ")
        for point, kind in mounts
        if kind.startswith(kinds) and kind not in ("nfsd", "fusectl")
    ]


def hung_mounts(query: MountQuery, state_dir: str) -> Mounts:
    """The mounts that give no answer, and which of the job's paths they block."""
    workdir = os.path.abspath(os.path.expanduser(native(query.workdir)))
    wanted = [
        os.path.join(workdir, os.path.expanduser(native(path))) for path in ["", state_dir, *query.paths]
    ]
    hung = _unanswered(network_mounts(_SERVED_FILE_SYSTEMS), query.timeout)
    # A link can lead into a mount, so each path is tried for itself.
    blocked = _unanswered(wanted, 1) if hung else []
    return Mounts(hung=hung, blocked=sorted({os.path.normpath(path) for path in blocked}))


def _unanswered(paths: List[str], timeout: float) -> List[str]:
    lookups = Lookups(timeout)
    for wait in [lookups.start(path, partial(_touch, path)) for path in paths]:
        wait()
    return list(lookups.failed)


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


def usage(path: str) -> DiskUsage:
    path = _nearest(path)
    disk = os.statvfs(path)
    return DiskUsage(
        path=path,
        # Some file systems, such as those over object stores, count neither.
        size=disk.f_blocks * disk.f_frsize or None,
        free=disk.f_bavail * disk.f_frsize if disk.f_blocks else None,
        free_files=disk.f_favail if disk.f_files else None,
        writable=os.access(path, os.W_OK) and not disk.f_flag & os.ST_RDONLY,
    )


def leave_token(folder: str, token: str) -> int:
    """Make an empty file for other hosts to look for. Gives how many levels above `folder` it lies."""
    folder = os.path.abspath(folder)
    place = _nearest(folder)
    _tokens[token] = os.path.join(place, token)
    open(_tokens[token], "x").close()
    return folder.rstrip("/").count("/") - place.rstrip("/").count("/")


def sees_token(folder: str, levels: int, token: str, timeout: float) -> bool:
    place = os.path.abspath(os.path.join(folder, *[".."] * levels))
    until = time.monotonic() + timeout
    while not os.path.exists(os.path.join(place, token)):
        if time.monotonic() > until:
            return False
        time.sleep(0.1)
        with suppress(OSError):
            os.close(os.open(place, os.O_RDONLY))  # Opening a folder makes NFS forget what wasn't in it.
    return True


def remove_token(token: str) -> None:
    with suppress(KeyError, OSError):
        os.unlink(_tokens.pop(token))
