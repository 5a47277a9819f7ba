"""All that preflight's quick checks need of a host, in one request."""

import os
import socket
import time
from binascii import crc32
from typing import Any, Callable, Dict, List, Optional

from ..facts import devices, programs, resources, storage
from ..facts.deadlines import within
from ..facts.environment import Environment, native
from . import claims as custody
from .session import Session

# Variables that decide which software runs, and over which network.
_TELLING = (
    "OMPI_",
    "PRTE_",
    "MPICH_",
    "MPIR_",
    "NCCL_",
    "GLOO_",
    "HOROVOD_",
    "FI_",
    "CUDA_",
    "LD_",
    "PYTHON",
)


def begin(session: Session, name: str, mounts: Optional[Dict[str, Any]]) -> Dict[str, Any]:
    """Asked before the environment is prepared, which a dead mount would block."""
    return {
        "time": time.time(),
        "prepared": name in session.environments,
        "mounts": storage.hung_mounts(session, **mounts) if mounts else None,
    }


def gather(
    session: Session,
    name: str,
    key: Optional[str],
    command: Dict[str, Any],
    checkpoints: Optional[str],
    gpu_fields: List[str],
    skip: List[str],
    timeout: float,
) -> Dict[str, Any]:
    """Each fact is named for the check that it serves. `unknown` says why one is missing."""
    environment = session.environments[name]
    folders = {"state": os.path.expanduser(session.state_dir), "workdir": environment.workdir}
    if checkpoints:
        folders["checkpoints"] = environment.path(native(checkpoints))
    work: Dict[str, Callable[[], Any]] = {
        "names": _own_address,
        "busy": lambda: custody.other_jobs(session, key),
        "programs": lambda: _programs(session, environment, command),
        "limits": lambda: resources.limits(environment),
        "shm": lambda: storage.room("/dev/shm"),
        "disk": lambda: {role: storage.room(path) for role, path in folders.items()},
        "leftovers": lambda: resources.leftovers(session, key),
        "logind": lambda: resources.logind_kills(environment.variables.get("USER", "")),
        "gpu": lambda: devices.gpus(session, environment, gpu_fields, timeout * 0.8),
        "fabric": lambda: devices.fabric(session, environment),
    }
    found, unknown = within(timeout, {check: work[check] for check in work if check not in skip})
    secrets = environment.secrets()
    variables = {
        variable: value
        for variable, value in environment.variables.items()
        if variable.startswith(_TELLING) and not any(secret in value for secret in secrets)
    }
    return dict(found, unknown=unknown, variables=variables)


def _programs(session: Session, environment: Environment, command: Dict[str, Any]) -> Dict[str, Any]:
    found = programs.locate(environment, **command)
    stamps = programs.fingerprint(session, environment, found)
    return dict(found, fingerprint=f"{len(stamps)}-{crc32(os.fsencode(' '.join(stamps))):08x}")


def _own_address() -> str:
    """What the host's own name resolves to, if anything. A slow resolver mustn't hold up the rest."""
    name = os.fsencode(socket.gethostname())
    found, _ = within(1, {"address": lambda: socket.getaddrinfo(name, None, socket.AF_INET)[0][4][0]})
    return str(found.get("address", ""))


def run_check(session: Session, name: str, command: str, timeout: float) -> Dict[str, Any]:
    """A user's own check. Its code comes in a variable, to stay off command lines."""
    from ..facts.commands import run

    environment = session.environments[name]
    variables = dict(environment.variables, PREFECT_HOROVOD_CHECK=native(command))
    argv = [environment.which("bash") or "/bin/sh", "-c", 'eval "$PREFECT_HOROVOD_CHECK" 2>&1']
    output = run(session, argv, timeout, variables, environment.workdir)
    return {
        "status": output.status,
        "said": environment.mask(output.stdout.decode("utf-8", "replace"))[-1000:],
    }
