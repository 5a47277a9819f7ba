"""The hosts that a scheduler gave this process, from its environment."""

import os
import re
from collections.abc import Callable

from prefect_horovod.hosts.files import read_host_file
from prefect_horovod.hosts.parsing import blamed_on, parse_hosts, slot_count
from prefect_horovod.model.errors import BadInput
from prefect_horovod.model.host import Host

SAGEMAKER_CONFIG = "/opt/ml/input/config/resourceconfig.json"

_TASKS = re.compile(r"([0-9]+)(?:\(x([0-9]{1,9})\))?")


def scheduler_hosts() -> list[Host]:
    for variable, read in _READERS.items():
        if os.environ.get(variable, "").strip():
            return read(variable)
    if os.path.isfile(SAGEMAKER_CONFIG):
        return _with_gpus(read_host_file(SAGEMAKER_CONFIG), "SM_NUM_GPUS")
    raise BadInput(f"'auto' found no scheduler: none of {', '.join(_READERS)} is set")


def _listed(variable: str) -> list[Host]:
    return parse_hosts(os.environ[variable], variable, counts_add=True)


def _in_file(variable: str) -> list[Host]:
    try:
        return read_host_file(os.environ[variable])
    except BadInput as error:
        raise BadInput(f"{variable}: {error}") from None


def _name_a_slot(hosts: list[Host]) -> list[Host]:
    return [host.model_copy(update={"slots": host.slots or 1}) for host in hosts]


def _with_gpus(hosts: list[Host], variable: str) -> list[Host]:
    gpus = os.environ.get(variable, "").strip()
    if gpus in ("", "0"):
        return hosts
    with blamed_on(variable):
        slots = slot_count(gpus)
    return [host.model_copy(update={"slots": slots}) for host in hosts]


def _slurm(variable: str) -> list[Host]:
    hosts = _listed(variable)
    tasks = os.environ.get("SLURM_TASKS_PER_NODE", "").strip()
    if not tasks:
        return hosts
    with blamed_on("SLURM_TASKS_PER_NODE"):
        runs = [_task_run(part.strip()) for part in tasks.split(",")]
        if (described := sum(repeat for _, repeat in runs)) != len(hosts):
            raise ValueError(f"{tasks[:80]!r} is for {described} hosts, but {variable} has {len(hosts)}")
    counts = (slots for slots, repeat in runs for _ in range(repeat))
    return [host.model_copy(update={"slots": slots}) for host, slots in zip(hosts, counts, strict=True)]


def _task_run(text: str) -> tuple[int, int]:
    if not (match := _TASKS.fullmatch(text)):
        raise ValueError(f"{text[:80]!r} is not a count such as 8 or 4(x2)")
    return slot_count(match[1]), int(match[2] or 1)


# The first that is set wins. SkyPilot can run on Slurm, and Slurm sites can set PBS's variables too.
_READERS: dict[str, Callable[[str], list[Host]]] = {
    "SM_HOSTS": lambda variable: _with_gpus(_listed(variable), "SM_NUM_GPUS"),
    "SKYPILOT_NODE_IPS": lambda variable: _with_gpus(_listed(variable), "SKYPILOT_NUM_GPUS_PER_NODE"),
    "SLURM_JOB_NODELIST": _slurm,
    "SLURM_NODELIST": _slurm,
    "PBS_NODEFILE": lambda variable: _name_a_slot(_in_file(variable)),
    "LSB_MCPU_HOSTS": _listed,
    "LSB_HOSTS": lambda variable: _name_a_slot(_listed(variable)),
    "PE_HOSTFILE": _in_file,
}
