"""What mpirun starts for each rank. It sets the rank's variables and runs the command under the wrapper."""

import os
import sys
from typing import Dict

from .processes import own_environment
from .secret_names import secret_values
from .state import AttemptFolder
from .wrapper import Wrapper

FOLDER_VARIABLE = "PREFECT_HOROVOD_ATTEMPT_DIR"
_SAVED_PREFIX = "PREFECT_HOROVOD_SAVED_"
# mpirun puts its own folder first in PATH, which would swap the job's Python for the system's, and its
# daemon has a TMPDIR that we remove afterwards, and a setting for hwloc. Ranks get the job's own values back.
_RESTORED = ("PATH", "TMPDIR", "HWLOC_COMPONENTS")
_RANK_VARIABLES = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK")


def saved_variables(env: Dict[str, str]) -> Dict[str, str]:
    """Copies of what wouldn't reach a rank intact. On the way, sh drops a name such as SM_HP_BATCH-SIZE."""
    at_risk = (name for name in env if name in _RESTORED or not name.isidentifier())
    return {_SAVED_PREFIX + os.fsencode(name).hex(): env[name] for name in at_risk}


def _restore_variables(env: Dict[str, str]) -> None:
    for name in _RESTORED:
        env.pop(name, None)
    for saved in [name for name in env if name.startswith(_SAVED_PREFIX)]:
        env[os.fsdecode(bytes.fromhex(saved[len(_SAVED_PREFIX) :]))] = env.pop(saved)


def _rank_environment(attempt: AttemptFolder, env: Dict[str, str], rank: int) -> Dict[str, str]:
    ranks = attempt.plan["ranks"]
    env.update(attempt.plan["variables"])
    env.update(RANK=str(rank), LOCAL_RANK=str(ranks.index(rank)), LOCAL_WORLD_SIZE=str(len(ranks)))
    for name, value in attempt.plan["defaults"].items():
        env.setdefault(name, value)
    env["PREFECT_HOROVOD_NOTES"] = attempt.notes(f"rank-{rank}")
    env["PREFECT_HOROVOD_STACKS"] = attempt.stacks
    hooks = os.path.join(attempt.job.code, "hooks")
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [hooks, env.get("PYTHONPATH")]))
    return env


def main() -> None:
    env = own_environment()
    _restore_variables(env)
    attempt = AttemptFolder(env[FOLDER_VARIABLE])
    rank = next(int(env[name]) for name in _RANK_VARIABLES if name in env)
    if rank not in attempt.plan["ranks"]:
        sys.exit(
            f"prefect-horovod: mpirun put rank {rank} on a host that was to have {attempt.plan['ranks']}"
        )
    os.chdir(attempt.plan["workdir"])
    env["PWD"] = attempt.plan["workdir"]
    secrets = secret_values(env, attempt.plan["secret_names"], attempt.plan["plain_names"])
    wrapper = Wrapper(attempt, f"rank-{rank}", secrets)
    wrapper.start(attempt.plan["command"], _rank_environment(attempt, env, rank))
    sys.exit(wrapper.wait())
