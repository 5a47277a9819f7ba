"""The name that `prefect_horovod.model` had in 0.1. Programs import it, and persisted results name it."""

import importlib
import sys

_MODULES = "base cause checkpoints errors events evidence folding host job result run_folder stacks"

for _name in _MODULES.split():
    _module = importlib.import_module(f"prefect_horovod.model.{_name}")
    sys.modules[f"{__name__}.{_name}"] = globals()[_name] = _module
