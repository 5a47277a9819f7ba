"""What a host tells the quick checks. A fact is None if its check was skipped, or couldn't run."""

from prefect_horovod.model.base import Record


class DiskUsage(Record):
    path: str
    size: int | None = None
    free: int | None = None
    free_files: int | None = None
    writable: bool = True


class Limits(Record):
    """None is unlimited."""

    files: int | None = None
    threads: int | None = None
    locked: int | None = None
    free_pids: int | None = None
    root: bool = False


class Mounts(Record):
    hung: list[str] = []
    blocked: list[str] = []
    """The job's paths that lie on them."""


class Programs(Record):
    """Paths as the ranks' environment resolves them."""

    program: str | None = None
    exists: bool = True
    interpreter: str | None = None
    """What the program's first line names, if that isn't there."""
    python: str | None = None
    runs_python: bool = True
    """If not, `python` is only the one on the PATH, which the program may or may not use."""
    script: str | None = None
    checksum: str | None = None
    mpirun: str | None = None
    daemons: list[str] = []
    site_ports: dict[str, str] = {}
    fingerprint: str = ""


class Leftover(Record):
    pid: int
    name: str
    stopped: bool = False


class OtherJob(Record):
    key: str
    label: str


class GpuQuery(Record):
    status: int | None
    """None if nvidia-smi ran out of time."""
    fields: list[str]
    text: str


class GpuFacts(Record):
    hardware: int = 0
    """GPUs that the kernel's driver shows."""
    query: GpuQuery | None = None
    """None without nvidia-smi."""
    xids: list[str] | None = None
    lacks_fabric_manager: bool = False


class Port(Record):
    device: str
    efa: bool = False
    active: bool = True
    rate: str = ""


class Fabric(Record):
    ports: list[Port] = []
    efa_usable: bool | None = None
    nccl_plugin: bool | None = None
    libfabric_finds_efa: bool | None = None

    @property
    def has_efa(self) -> bool:
        return any(port.efa for port in self.ports)


class Facts(Record):
    names: str | None = None
    """The address that its hostname resolves to."""
    busy: list[OtherJob] | None = None
    programs: Programs | None = None
    limits: Limits | None = None
    shm: DiskUsage | None = None
    disk: dict[str, DiskUsage] | None = None
    leftovers: list[Leftover] | None = None
    logind: bool | None = None
    gpu: GpuFacts | None = None
    fabric: Fabric | None = None
    variables: dict[str, str] = {}
    unknown: dict[str, str] = {}
    """Why a fact couldn't be had."""

    # The launcher fills in the rest.
    granted_gpus: list[int] | None = None
    """By a scheduler."""
    ranks: int = 1
    gpus: int = 0
    """Those that the ranks can see."""
