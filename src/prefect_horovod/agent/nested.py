"""Tells when a launcher inside a rank, such as torchrun, has started a training of its own."""

import os
import re
from typing import Any, Dict, Optional

from .processes import is_python, look_up, read_bytes, read_link
from .state import list_folder

_LAUNCHER = re.compile(r"torchrun|torch\.distributed\.(?:run|launch)|accelerate|deepspeed|horovodrun")
_MPI = ("mpirun", "mpiexec", "mpiexec.hydra", "orterun", "prterun")


def separate_launcher(note: Dict[str, Any], rank: int) -> Optional[str]:
    """The launcher above the process that sent this note, if its world is apart from that of rank 0.

    Launchers that span several nodes join one world. One that a rank runs as a tool is that rank's business.
    """
    if rank == 0 or note["nodes"] not in (None, "1"):
        return None
    launcher, process = None, look_up(note["parent"])
    while process and process.pid != os.getpid():
        found = _launcher_name(process.pid)
        if not found and is_python(process.pid) and _has_peers(process.pid):
            return None
        launcher, process = found or launcher, look_up(process.parent)
    return launcher


def _launcher_name(pid: int) -> Optional[str]:
    words = [os.path.basename(word) for word in os.fsdecode(read_bytes(f"/proc/{pid}/cmdline")).split("\0")]
    if words[0] in _MPI:
        return words[0]
    script = next((word for word in words[1:] if not word.startswith("-")), "")
    found = _LAUNCHER.fullmatch(script) or re.match(r"(?:accelerate|deepspeed)(?=\.(?!py$))", script)
    return found.group(0) if found and is_python(pid) else None


def _has_peers(pid: int) -> bool:
    """Whether it has a connection, besides the one that MPICH hands to every rank."""
    descriptors = set(list_folder(f"/proc/{pid}/fd")) - {"0", os.environ.get("PMI_FD")}
    return any(read_link(f"/proc/{pid}/fd/{each}").startswith("socket:") for each in descriptors)
