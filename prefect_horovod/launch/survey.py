"""A host's answer to what a launch must know of it."""

from prefect_horovod.model.base import Record


class Survey(Record):
    mpirun: str | None = None
    banner: str = ""
    """What `mpirun --version` prints. Like `free_port`, it is asked only of the first host."""
    free_port: int | None = None
    mpi_libraries: str | None = None
    parameter_files: dict[str, str] = {}
    variables: dict[str, str] = {}
    """Open MPI's own and those that we asked for, out of the job's environment."""
    gpus: int = 0
    """Those that the log-in may open, whatever CUDA_VISIBLE_DEVICES says."""
    has_rdma: bool = False
    has_efa: bool = False
    efa_plugin: str | None = None
    product: str = ""
    """On EC2, the instance type."""
