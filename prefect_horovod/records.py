"""The name that `prefect_horovod.model` had in 0.1. Programs import it, and persisted results name it."""

import sys

from prefect_horovod.model import (
    base,
    cause,
    checkpoints,
    errors,
    events,
    evidence,
    folding,
    host,
    job,
    result,
    run_folder,
    stacks,
)

for _module in (
    base,
    cause,
    checkpoints,
    errors,
    events,
    evidence,
    folding,
    host,
    job,
    result,
    run_folder,
    stacks,
):
    sys.modules[_module.__name__.replace(".model.", ".records.")] = _module
