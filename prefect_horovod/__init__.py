"""Multi-node training under mpirun. These names, and those in `prefect_horovod.tasks`, are the interface.

Each is imported when it is first used, since Prefect takes a second to load and most commands don't need it.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from prefect_horovod.blocks import Cluster
    from prefect_horovod.diagnose import explain
    from prefect_horovod.hosts import Allocation, provision
    from prefect_horovod.model.cause import Cause, Sign
    from prefect_horovod.model.checkpoints import Checkpoints
    from prefect_horovod.model.errors import (
        BadInput,
        Failure,
        HorovodError,
        PreflightFailed,
        Superseded,
        TrainingFailed,
    )
    from prefect_horovod.model.host import Host, SSHSettings
    from prefect_horovod.model.job import Job, Progress
    from prefect_horovod.model.result import Result
    from prefect_horovod.preflight import Check, Checks
    from prefect_horovod.run import Policy, run_job

__all__ = [
    "Allocation",
    "BadInput",
    "Cause",
    "Check",
    "Checkpoints",
    "Checks",
    "Cluster",
    "Failure",
    "HorovodError",
    "Host",
    "Job",
    "Policy",
    "PreflightFailed",
    "Progress",
    "Result",
    "SSHSettings",
    "Sign",
    "Superseded",
    "TrainingFailed",
    "explain",
    "provision",
    "run_job",
]

_HOMES = {
    "blocks": ["Cluster"],
    "diagnose": ["explain"],
    "hosts": ["Allocation", "provision"],
    "preflight": ["Check", "Checks"],
    "model.cause": ["Cause", "Sign"],
    "model.checkpoints": ["Checkpoints"],
    "model.errors": [
        "BadInput",
        "Failure",
        "HorovodError",
        "PreflightFailed",
        "Superseded",
        "TrainingFailed",
    ],
    "model.host": ["Host", "SSHSettings"],
    "model.job": ["Job", "Progress"],
    "model.result": ["Result"],
    "run": ["Policy", "run_job"],
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
