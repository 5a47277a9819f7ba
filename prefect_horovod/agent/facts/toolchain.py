"""Asks the job's own Python and MPI what they are."""

import marshal
import os
import re
from typing import List, Optional

from ..inject.packages import MARK
from ..messages import parse
from ..protocol import AgentError, DescribeSoftware, ErrorKind, Python, Software
from ..runtime.files import read_bytes
from .commands import run
from .environment import Environment, native
from .survey import mpi_banner, mpi_libraries

_SHIM_TIMEOUT = 10
_SYSTEM_LIBRARIES = (
    "/usr/lib/x86_64-linux-gnu",
    "/usr/lib/aarch64-linux-gnu",
    "/usr/lib64",
    "/usr/local/lib",
)


def describe(environment: Environment, request: DescribeSoftware) -> Software:
    mpirun, variables = request.mpirun, dict(environment.variables)
    path = environment.which(mpirun) if mpirun else None
    libraries = mpi_libraries(environment, mpirun) if mpirun else None
    if libraries:  # As the ranks get it.
        variables["LD_LIBRARY_PATH"] = ":".join(filter(None, [libraries, variables.get("LD_LIBRARY_PATH")]))
    found = Software(
        banner=mpi_banner(environment, path) if path else None,
        cuda=_library_version(environment, "libcudart.so", ["/usr/local/cuda/lib64"]),
        nccl=_library_version(environment, "libnccl.so", ["/usr/local/cuda/lib"]),
    )
    if request.python:
        argv = [request.python, "-B", "-c", request.probe, *map(native, request.arguments)]
        output = run(argv, request.timeout, variables, environment.workdir)
        # It reports before it loads MPI's library and again after, in case that is the end of it.
        reports = [
            line[len(MARK) :] for line in output.stdout.decode("latin-1").split("\n") if line.startswith(MARK)
        ]
        if reports:
            found.python = parse(Python, marshal.loads(bytes.fromhex(reports[-1])))
        else:
            said = environment.mask(output.stderr.decode("utf-8", "replace")).strip().splitlines()[-1:]
            found.python_status, found.python_said = output.status, "".join(said)[:300]
    return found


def search_path(environment: Environment, python: str) -> List[str]:
    output = run([python, "-m", "site"], _SHIM_TIMEOUT, environment.variables, environment.workdir)
    return re.findall(r"^    '(.*)',$", os.fsdecode(output.stdout), re.MULTILINE)


def _library_version(environment: Environment, name: str, usual: List[str]) -> Optional[str]:
    """From the file that the library's links lead to. Only a host with NVIDIA's software is searched."""
    folders = [folder for folder in environment.variables.get("LD_LIBRARY_PATH", "").split(":") if folder]
    if os.fsencode(name) in read_bytes("/etc/ld.so.cache"):
        folders += _SYSTEM_LIBRARIES
    for folder in [*folders, *usual]:
        try:
            files = [file for file in os.listdir(folder) if file.startswith(name + ".")]
        except OSError:
            continue
        if files:
            target = os.path.basename(os.path.realpath(os.path.join(folder, min(files, key=len))))
            return target.partition(".so.")[2] or None
    return None


def mca_parameters(environment: Environment, mpirun: str, timeout: float) -> List[str]:
    """The names that this Open MPI knows. From version 5, those of its runtime are listed apart."""
    folders = [os.path.dirname(mpirun), os.path.dirname(os.path.realpath(mpirun))]
    # A wrong value among the user's settings would keep a tool from listing that component.
    variables = {key: value for key, value in environment.variables.items() if "_MCA_" not in key}

    def listing(tool: str, *options: str) -> str:
        path = next(filter(None, (environment.which(os.path.join(folder, tool)) for folder in folders)), None)
        return run([path, *options], timeout, variables).stdout.decode("latin-1") if path else ""

    names = set(re.findall(r":param:(\w+)", listing("ompi_info", "--all", "--parsable")))
    if not names:
        raise AgentError(ErrorKind.NO_TOOL, f"no ompi_info beside {mpirun} lists the parameters")
    if "plm" not in names:
        runtime = listing("prte_info", "--all")
        if not runtime:
            raise AgentError(
                ErrorKind.NO_TOOL, f"no prte_info beside {mpirun} lists the runtime's parameters"
            )
        names.update(re.findall(r'"(\w+)"\s+\(current', runtime))
        names.update(" ".join(re.findall(r"synonyms:([\w\s,]+)", runtime)).replace(",", " ").split())
    return sorted(names)
