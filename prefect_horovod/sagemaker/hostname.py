"""A container's kernel doesn't call it algo-N. A library in SageMaker's images makes programs do so."""

import os
import socket
import subprocess
from contextlib import suppress
from pathlib import Path

from prefect_horovod.hosts.commands import run_command
from prefect_horovod.sagemaker.program import training_python

# The start-up script of the deep learning containers builds this one.
_BUILT_AT_START = "/libchangehostname.so"
_TIMEOUT = 20


async def hostname_variables(name: str) -> dict[str, str] | None:
    """What makes programs see `name` as the hostname. None if the image has nothing that does."""
    if socket.gethostname() == name:
        return {}
    for library in [*await _toolkit_libraries(), _BUILT_AT_START]:
        variables = {"LD_PRELOAD": ":".join(filter(None, [library, os.environ.get("LD_PRELOAD")]))}
        # The toolkit's is a Python extension, so it must be tried in a program that isn't Python.
        if os.path.isfile(library) and await _says(["bash", "-c", "echo $HOSTNAME"], variables) == name:
            return variables
    return None


async def _toolkit_libraries() -> list[str]:
    listing = await _says([training_python(), "-m", "site"], {})
    folders = [line.strip(" ,'") for line in listing.splitlines() if line.startswith("    '/")]
    return [str(library) for folder in folders for library in sorted(Path(folder).glob("gethostname*.so"))]


async def _says(command: list[str], variables: dict[str, str]) -> str:
    environment = {name: value for name, value in os.environ.items() if name != "HOSTNAME"} | variables
    with suppress(OSError, subprocess.SubprocessError):
        return (await run_command(command, _TIMEOUT, environment)).stdout.decode(errors="replace").strip()
    return ""
