"""What a launch must know of a host: its MPI, GPUs and fabric, as the job's environment shows them."""

import glob
import os
import re
from typing import Dict, List, Optional

from ..protocol import HostSurvey, SurveyHost
from ..runtime.files import list_folder, read_bytes
from .commands import run
from .environment import Environment
from .peers import free_ports

_COMMAND_TIMEOUT = 12
_FABRICS = "/sys/class/infiniband"
_PLUGIN_FOLDERS = ("/opt/amazon/ofi-nccl/lib*", "/opt/amazon/ofi-nccl/lib/*", "/opt/aws-ofi-nccl/lib*")
_SYSTEM_FOLDERS = ("/usr/local/lib*", "/usr/lib*", "/usr/lib/*-linux-gnu")


def survey(environment: Environment, request: SurveyHost) -> HostSurvey:
    path = environment.which(request.mpirun) if request.mpirun else None
    has_efa, secrets = bool(efa_devices()), environment.secrets()
    return HostSurvey(
        mpirun=path,
        banner=mpi_banner(environment, path) if path and request.leads else "",
        free_ports=free_ports(2) if request.leads else [],
        mpi_libraries=mpi_libraries(environment, request.mpirun) if request.mpirun else None,
        parameter_files=parameter_files(environment, path),
        variables={
            key: value
            for key, value in environment.variables.items()
            if (key in request.read or key.startswith(("OMPI_MCA_", "PRTE_MCA_"))) and value not in secrets
        },
        gpus=_count_gpus(environment),
        has_rdma=bool(list_folder(_FABRICS)),
        has_efa=has_efa,
        efa_plugin=efa_plugin_version(environment) if has_efa else None,
        product=_read("/sys/class/dmi/id/product_name").strip(),
    )


def mpi_banner(environment: Environment, mpirun: str) -> str:
    # Some versions of Open MPI refuse root even this.
    variables = dict(environment.variables, OMPI_ALLOW_RUN_AS_ROOT="1", OMPI_ALLOW_RUN_AS_ROOT_CONFIRM="1")
    output = run([mpirun, "--version"], _COMMAND_TIMEOUT, variables, environment.workdir)
    return environment.mask((output.stdout + output.stderr).decode("utf-8", "replace"))[:2000]


def mpi_libraries(environment: Environment, mpirun: str) -> Optional[str]:
    """The folder that ranks need first in LD_LIBRARY_PATH, if their MPI is known only by mpirun's path."""
    path = environment.which(mpirun)
    if not path or "/" not in mpirun or _prefix(path) in ("/", "/usr"):
        return None
    found = sorted(glob.glob(os.path.join(glob.escape(_prefix(path)), "lib*", "libmpi.so*")))
    return os.path.dirname(found[0]) if found else None


def efa_devices() -> List[str]:
    """Those that can be used. A container sees the host's in /sys, even if it was given none."""
    if not glob.glob("/dev/infiniband/uverbs*"):
        return []
    return [
        name for name in list_folder(_FABRICS) if "DRIVER=efa\n" in _read(_FABRICS, name, "device/uevent")
    ]


def efa_plugin_version(environment: Environment) -> Optional[str]:
    """Of aws-ofi-nccl, which carries NCCL over EFA. None if it isn't found; "0" if too old to say."""
    registered = "".join(_read(path) + "\n" for path in sorted(glob.glob("/etc/ld.so.conf.d/*.conf")))
    folders = [*environment.variables.get("LD_LIBRARY_PATH", "").split(":"), *registered.splitlines()]
    patterns = [environment.variables.get("NCCL_NET_PLUGIN", "")]
    patterns += [f"{folder}/libnccl-net*.so" for folder in (*folders, *_PLUGIN_FOLDERS, *_SYSTEM_FOLDERS)]
    for path in (path for pattern in patterns for path in sorted(glob.glob(pattern))):
        library = read_bytes(path)
        version = re.search(rb"aws-ofi-nccl (\d+\.\d+\.\d+)", library)
        if version or b"NET/OFI" in library:
            return version.group(1).decode() if version else "0"
    return None


def _read(*path: str) -> str:
    return read_bytes(os.path.join(*path)).decode("utf-8", "replace")


def _prefix(mpirun: str) -> str:
    return os.path.dirname(os.path.dirname(os.path.realpath(mpirun)))


def parameter_files(environment: Environment, mpirun: Optional[str]) -> Dict[str, str]:
    """What Open MPI's files set. A user's file overrides the installation's."""
    paths = [os.path.join(environment.variables.get("HOME", "/"), ".openmpi/mca-params.conf")]
    if mpirun:
        system = "/etc/openmpi*" if _prefix(mpirun) == "/usr" else glob.escape(_prefix(mpirun)) + "/etc"
        paths[:0] = glob.glob(system + "/openmpi-mca-params.conf")
    lines = "\n".join(map(_read, paths))
    return dict(re.findall(r"""(?m)^[ \t]*(\w+)[ \t]*=[ \t]*["']?([^\s"'#]+)""", lines))


def _count_gpus(environment: Environment) -> int:
    """By their device files, where there are any: nvidia-smi takes seconds on a large host, and can hang."""
    files = glob.glob("/dev/nvidia[0-9]*")
    if files:
        return sum(os.access(path, os.R_OK) for path in files)  # A scheduler's cgroup denies the others.
    tool = environment.which("nvidia-smi")
    if not tool:
        return 0
    query = [tool, "--query-gpu=index", "--format=csv,noheader"]
    output = run(query, _COMMAND_TIMEOUT, environment.variables)
    return len(re.findall(rb"(?m)^\d+", output.stdout))
