"""Files that MPICH leaves behind when it is killed. Their place can't be set, as that of Open MPI's can."""

import glob
import os
from contextlib import suppress

from .files import read_bytes
from .state import AttemptFolder

_PATTERNS = ("/dev/shm/mpich_shm_*", "/dev/shm/mpich_vci_*", "/tmp/hydra_hwloc_xmlfile_*")


def remove_mpich_files(attempt: AttemptFolder) -> None:
    """Only this user's, made since the attempt began, and neither mapped nor named by a process."""
    unused = [path for pattern in _PATTERNS for path in glob.glob(pattern) if _may_be_ours(path, attempt)]
    for process in glob.glob("/proc/[0-9]*") if unused else []:
        used = read_bytes(process + "/maps") + read_bytes(process + "/environ")
        unused = [path for path in unused if os.fsencode(path) not in used]
    for path in unused:
        with suppress(OSError):
            os.unlink(path)


def _may_be_ours(path: str, attempt: AttemptFolder) -> bool:
    since = attempt.found_plan.file_time if attempt.found_plan else None
    try:
        found = os.lstat(path)
    except OSError:
        return False
    return since is not None and found.st_uid == os.getuid() and found.st_mtime >= since
