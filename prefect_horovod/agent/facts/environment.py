"""The environment that a job's ranks get: the log-in's, the job's variables, then its set-up command."""

import os
import re
import resource
import sys
from typing import Dict, List, Optional, Sequence, Tuple

from ..errors import AgentError
from ..runtime.masking import mask
from ..runtime.processes import look_up, own_environment, parse_environment, read_bytes
from ..runtime.secret_names import secret_values
from ..server.session import Session

SETUP_TIMEOUT = 120

# The set-up command comes in a variable, to stay off command lines. Its own output goes to stderr.
_SETUP_SCRIPT = """
eval "unset PREFECT_HOROVOD_SETUP; $PREFECT_HOROVOD_SETUP" >&2 || exit
printf '\\0%s\\0' "$PWD" && umask && /bin/cat /proc/self/limits && echo && exec /bin/cat /proc/self/environ
"""
_LIMITS = {
    "Max stack size": resource.RLIMIT_STACK,
    "Max core file size": resource.RLIMIT_CORE,
    "Max processes": resource.RLIMIT_NPROC,
    "Max open files": resource.RLIMIT_NOFILE,
    "Max locked memory": resource.RLIMIT_MEMLOCK,
    "Max address space": resource.RLIMIT_AS,
    "Max file size": resource.RLIMIT_FSIZE,
}


class Environment:
    def __init__(
        self, variables: Dict[str, str], workdir: str, secret_names: List[str], plain_names: Sequence[str]
    ) -> None:
        self.workdir = os.path.abspath(os.path.expanduser(workdir))
        self.variables = dict(own_environment(), PWD=self.workdir)
        self.variables.update({key: native(value) for key, value in variables.items()})
        self.secret_names = secret_names
        self.plain_names = list(plain_names)
        self.is_set_up = False
        self.has_secrets_from_setup = False
        self.knows_all_secrets = True
        self.umask: Optional[int] = None
        self.limits = {limit: resource.getrlimit(limit) for limit in _LIMITS.values()}

    def secrets(self) -> List[str]:
        return secret_values(self.variables, self.secret_names, self.plain_names)

    def mask(self, text: str) -> str:
        return mask(text, self.secrets())

    def path(self, path: str) -> str:
        return os.path.join(self.workdir, os.path.expanduser(path))

    def which(self, program: str) -> Optional[str]:
        folders = [""] if "/" in program else self.variables.get("PATH", os.defpath).split(":")
        paths = (self.path(os.path.join(folder, program)) for folder in folders)
        return next((path for path in paths if os.path.isfile(path) and os.access(path, os.X_OK)), None)

    def enter(self) -> None:
        """Take it on, in a process that is about to run the job's programs."""
        os.chdir(self.workdir)
        if self.umask is not None:
            os.umask(self.umask)
        for limit, values in self.limits.items():
            resource.setrlimit(limit, values)


def prepare(
    session: Session,
    name: str,
    variables: Dict[str, str],
    secret_names: List[str],
    workdir: Optional[str],
    setup: Optional[str],
    plain_names: Sequence[str] = (),
    key: Optional[str] = None,
    share: bool = False,
) -> str:
    """Work it out, keep it as `session.environments[name]`, and return its working directory."""
    environment = Environment(variables, workdir or "~", secret_names, plain_names)
    if not os.path.isdir(environment.workdir):
        raise AgentError("workdir", f"the working directory {environment.workdir} doesn't exist")
    if setup:
        if not share:  # It may clear a folder, or install a package, that a running job needs.
            from ..server.claims import refuse_if_busy

            refuse_if_busy(session, key, running_only=True)
        given = set(environment.secrets())
        _run_setup(session, environment, native(setup))
        environment.has_secrets_from_setup = not given.issuperset(environment.secrets())
    environment.is_set_up = True
    session.environments[name] = environment
    return environment.workdir


def recall(
    session: Session,
    name: str,
    variables: Dict[str, str],
    secret_names: List[str],
    workdir: Optional[str],
    plain_names: Sequence[str],
) -> None:
    """Like `prepare`, for the claimed job `name`. What its set-up made is read from what it has started."""
    environment = Environment(variables, workdir or "~", secret_names, plain_names)
    for attempt in session.job(name).attempts()[-1:]:
        states = (attempt.state(each).read() for each in ("mpirun", "daemon") if attempt.wrapper(each))
        started = (look_up(*state["child"]) for state in states)
        dump = b"".join(read_bytes(f"/proc/{process.pid}/environ") for process in started if process)
        environment.variables.update(parse_environment(dump))
        environment.workdir = attempt.plan.get("workdir", environment.workdir)
        environment.knows_all_secrets = bool(dump) or not attempt.plan.get("has_secrets_from_setup")
    session.environments[name] = environment


def native(text: str) -> str:
    """Text as this Python must hold it to hand the kernel UTF-8, whatever the host's locale is."""
    return text.encode("utf-8", "surrogateescape").decode(sys.getfilesystemencoding(), "surrogateescape")


def _run_setup(session: Session, environment: Environment, setup: str) -> None:
    from .commands import run  # Importing subprocess takes as long as all the rest of a log-in.

    shell = environment.which("bash") or "/bin/sh"
    variables = dict(environment.variables, PREFECT_HOROVOD_SETUP=setup)
    output = run(session, [shell, "-c", _SETUP_SCRIPT], SETUP_TIMEOUT, variables, environment.workdir)
    found = re.search(rb"\0([^\0]+)\0(\d+)\n(.*?)\n\n(.*)", output.stdout, re.DOTALL)
    if output.status != 0 or not found:
        ending = "didn't end in time" if output.status is None else f"exited with status {output.status}"
        said = environment.mask(output.stderr.decode("utf-8", "replace")).strip().splitlines()[-3:]
        raise AgentError("setup", ": ".join([f"the set-up command {ending}", *said]))
    workdir, umask, table, dump = found.groups()
    environment.workdir, environment.umask = os.fsdecode(workdir), int(umask, 8)
    environment.limits.update(_parse_limits(table.decode()))
    environment.variables = parse_environment(dump)


def _parse_limits(table: str) -> Dict[int, Tuple[int, int]]:
    limits = {}
    for line in table.splitlines():
        for label, limit in _LIMITS.items():
            if line.startswith(label):
                words = line[len(label) :].split()[:2]
                soft, hard = (resource.RLIM_INFINITY if word == "unlimited" else int(word) for word in words)
                limits[limit] = (soft, hard)
    return limits
