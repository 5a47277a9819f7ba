"""The settings that SageMaker's own MPI runner launches with. EFA's are in mpi/, for every platform."""

import os
import re
import shlex
import shutil
from dataclasses import dataclass
from typing import Any

from prefect_horovod.model.errors import BadInput
from prefect_horovod.sagemaker.container import Container

_CUSTOM_OPTIONS = "sagemaker_mpi_custom_mpi_options"
_DEFAULTS = {
    "NCCL_DEBUG": "INFO",
    "NCCL_MIN_NRINGS": "4",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "^openib",
    # A container may not read another process's memory.
    "OMPI_MCA_btl_vader_single_copy_mechanism": "none",
}


@dataclass(frozen=True)
class MPISettings:
    slots: int | None
    processes: int | None
    options: list[str]
    variables: dict[str, str]
    prefix: list[str]
    """Goes before the command."""


def mpi_settings(container: Container) -> MPISettings:
    options, chosen = _custom_options(container.settings.get(_CUSTOM_OPTIONS) or "")
    defaults, prefix = dict(_DEFAULTS), []
    if parallel := container.hyperparameters.get("mp_parameters"):
        defaults |= _model_parallel_variables()
        backend = parallel.get("ddp_dist_backend", "auto") if isinstance(parallel, dict) else "auto"
        if backend == "auto" and shutil.which("smddpmprun"):
            prefix = ["smddpmprun", "-i", container.resources.current_instance_type, "--allow-bypass"]
    return MPISettings(
        slots=_count(container, "sagemaker_mpi_num_of_processes_per_host") or container.neurons or None,
        processes=_count(container, "sagemaker_mpi_num_processes"),
        options=options,
        variables={
            **{name: value for name, value in defaults.items() if name not in os.environ},
            # Images often say ^docker0, which lets NCCL pick the loopback.
            "NCCL_SOCKET_IFNAME": container.resources.network_interface_name,
            **chosen,
        },
        prefix=prefix,
    )


def _custom_options(text: Any) -> tuple[list[str], dict[str, str]]:
    """Those for mpirun, and the variable that --NCCL_DEBUG stands for."""
    try:
        words = iter(shlex.split(str(text)))
    except ValueError as error:
        raise BadInput(f"the hyperparameter {_CUSTOM_OPTIONS}: {str(error).lower()}") from None
    options, variables = [], {}
    for word in words:
        flag, has_value, value = word.partition("=")
        if flag != "--NCCL_DEBUG":
            options.append(word)
        elif re.fullmatch(r"\w+", level := value if has_value else next(words, "")):
            variables["NCCL_DEBUG"] = level
        else:
            raise BadInput(f"the hyperparameter {_CUSTOM_OPTIONS}: --NCCL_DEBUG needs a level, such as WARN")
    return options, variables


def _model_parallel_variables() -> dict[str, str]:
    torch = re.match(r"\d+", os.environ.get("SM_DLC_TORCH_VERSION", ""))
    if not torch:
        return {}
    return {"NCCL_PROTO": "simple"} | ({"NCCL_ALGO": "ring"} if int(torch[0]) >= 2 else {})


def _count(container: Container, name: str) -> int | None:
    value = container.settings.get(name)
    if value is not None and not re.fullmatch(r"[1-9][0-9]{0,5}", str(value)):
        raise BadInput(f"the hyperparameter {name} must be a whole number from 1 up, not {value!r}")
    return None if value is None else int(value)
