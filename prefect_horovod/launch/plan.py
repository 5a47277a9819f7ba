"""A launch as it will be: which MPI, which ranks on which host, over which interface."""

from prefect_horovod.launch.mpi.flavour import Flavour
from prefect_horovod.model.base import Record
from prefect_horovod.remote.machine import Interface


class HostPlan(Record):
    name: str
    ranks: list[int]
    interface: Interface | None
    """None when the job has one host."""
    gpus: int = 0
    variables: dict[str, str] = {}
    """Set for its ranks."""
    defaults: dict[str, str] = {}
    """Set for its ranks, unless the job's environment has them."""
    daemon_variables: dict[str, str] = {}
    """Set for mpirun or its daemon there, unless the job's environment has them."""

    @property
    def mpi_name(self) -> str:
        """Its address, so that hosts needn't resolve each other, and no name is cut at a dot."""
        return self.interface.address if self.interface else "localhost"


class Plan(Record):
    flavour: Flavour
    mpirun: str
    hosts: list[HostPlan]
    """mpirun runs on the first."""
    preset: list[str] = []
    """What the hosts' Open MPI variables and parameter files set in place of our options, as options."""
    unset: list[str] = []
    """Prefixes of variables that mpirun, its daemons and the ranks don't inherit."""

    @property
    def size(self) -> int:
        return sum(len(host.ranks) for host in self.hosts)
