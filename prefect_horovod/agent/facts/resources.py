"""What may stop ranks from starting or staying: limits, other people's ranks, and logind."""

import os
import resource
from typing import Any, Dict, List, Optional

from ..runtime.processes import everything, parse_environment, read_bytes
from ..runtime.state import JOB_VARIABLE, list_folder
from ..server.claims import jobs
from ..server.session import Session
from .environment import Environment

_LIMITS = {
    "files": resource.RLIMIT_NOFILE,
    "threads": resource.RLIMIT_NPROC,
    "locked": resource.RLIMIT_MEMLOCK,
}
_MPI_PROGRAMS = (
    "orted",
    "prted",
    "mpirun",
    "orterun",
    "prterun",
    "mpiexec",
    "mpiexec.hydra",
    "hydra_pmi_proxy",
)
_RANK_VARIABLES = ("OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK", "HOROVOD_RANK", "TORCHELASTIC_RUN_ID")
_LOGIND_FOLDERS = ("/usr/lib/systemd", "/run/systemd", "/etc/systemd")


def limits(environment: Environment) -> Dict[str, Any]:
    """None is unlimited."""
    soft = {name: environment.limits[limit][0] for name, limit in _LIMITS.items()}
    found = {name: None if value == resource.RLIM_INFINITY else value for name, value in soft.items()}
    return dict(found, root=os.getuid() == 0, free_pids=_free_pids())


def _free_pids() -> Optional[int]:
    """Under the tightest `pids.max` of our cgroup and those above it."""
    free = []
    for line in read_bytes("/proc/self/cgroup").decode().splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers in ("pids", ""):
            parts = group.rstrip("/").split("/")
            for depth in range(1, len(parts) + 1):
                folder = os.path.join("/sys/fs/cgroup", controllers, *parts[:depth])
                most = read_bytes(folder + "/pids.max").strip()
                if most.isdigit():
                    free.append(int(most) - int(read_bytes(folder + "/pids.current") or 0))
    return min(free, default=None)


def leftovers(session: Session, key: Optional[str]) -> List[Dict[str, Any]]:
    """Ranks and MPI daemons of no live job of ours. Arguments are left out, since they may hold secrets."""
    accounted_for = {key, *(job["key"] for job in jobs(session) if job["live"])} - {None}
    processes = {process.pid: process for process in everything()}
    ancestor = processes.pop(os.getpid(), None)
    while ancestor:  # The launcher itself may run under a scheduler's MPI.
        ancestor = processes.pop(ancestor.parent, None)
    found = []
    for pid, process in processes.items():
        variables = parse_environment(read_bytes(f"/proc/{pid}/environ"))
        name = read_bytes(f"/proc/{pid}/comm").decode("utf-8", "replace").strip()
        is_mpi = name in _MPI_PROGRAMS or any(variable in variables for variable in _RANK_VARIABLES)
        if is_mpi and variables.get(JOB_VARIABLE) not in accounted_for:
            found.append({"pid": pid, "name": name, "stopped": process.state in "Tt"})
    return found[:200]


def logind_kills(user: str) -> bool:
    """Whether systemd ends this user's detached processes when the log-in that started them is over."""
    drop_ins = {
        name: f"{folder}/logind.conf.d/{name}"
        for folder in _LOGIND_FOLDERS
        for name in list_folder(f"{folder}/logind.conf.d")
        if name.endswith(".conf")
    }
    settings: Dict[str, str] = {}
    for path in ["/etc/systemd/logind.conf", *(drop_ins[name] for name in sorted(drop_ins))]:
        text = read_bytes(path).decode("utf-8", "replace")
        lines = (line.partition("=") for line in text.splitlines() if line.lstrip().startswith("Kill"))
        settings.update((name.strip(), value.strip()) for name, _, value in lines)
    if user in settings.get("KillExcludeUsers", "root").split():
        return False
    if settings.get("KillOnlyUsers"):
        return user in settings["KillOnlyUsers"].split()
    return settings.get("KillUserProcesses", "").lower() in ("yes", "true", "on", "1")
