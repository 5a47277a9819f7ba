"""What may stop ranks from starting or staying: limits, other people's ranks, and logind."""

import os
import resource
from typing import Container, Dict, List, Optional

from ..protocol import Leftover, Limits
from ..runtime.files import list_folder, read_bytes
from ..runtime.processes import everything, parse_environment
from ..runtime.state import JOB_VARIABLE
from .environment import Environment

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


def limits(environment: Environment) -> Limits:
    def soft(limit: int) -> Optional[int]:
        value = environment.limits[limit][0]
        return None if value == resource.RLIM_INFINITY else value

    return Limits(
        files=soft(resource.RLIMIT_NOFILE),
        threads=soft(resource.RLIMIT_NPROC),
        locked=soft(resource.RLIMIT_MEMLOCK),
        free_pids=_free_pids(),
        root=os.getuid() == 0,
    )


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


def leftovers(live_keys: Container[str]) -> List[Leftover]:
    """Ranks and MPI daemons of no live job of ours. Arguments are left out, since they may hold secrets."""
    processes = {process.pid: process for process in everything()}
    ancestor = processes.pop(os.getpid(), None)
    while ancestor:  # The launcher itself may run under a scheduler's MPI.
        ancestor = processes.pop(ancestor.parent, None)
    found = []
    for pid, process in processes.items():
        variables = parse_environment(read_bytes(f"/proc/{pid}/environ"))
        name = read_bytes(f"/proc/{pid}/comm").decode("utf-8", "replace").strip()
        is_mpi = name in _MPI_PROGRAMS or any(variable in variables for variable in _RANK_VARIABLES)
        if is_mpi and variables.get(JOB_VARIABLE, "") not in live_keys:
            found.append(Leftover(pid=pid, name=name, stopped=process.state in "Tt"))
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
