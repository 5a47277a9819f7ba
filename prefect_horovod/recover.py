"""The name that `prefect_horovod.run` had in 0.1. Programs import it, and a pickled `Policy` names it."""

import sys

from prefect_horovod.run import Policy, run_job

__all__ = ["Policy", "run_job"]

sys.modules[f"{__name__}.policy"] = sys.modules[Policy.__module__]
sys.modules[f"{__name__}.whole"] = sys.modules[run_job.__module__]
