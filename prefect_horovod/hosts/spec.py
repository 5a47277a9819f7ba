"""A SPEC: an inline list, a file's path, or `auto`."""

import os
import re

from prefect_horovod.hosts.sources import HostFile, HostList, HostSource, SchedulerHosts
from prefect_horovod.model.errors import BadInput
from prefect_horovod.model.host import Host

_PATH = re.compile(
    r"^[.~/]|[^\s/]/|^[a-z]:\\"
    r"|^(?:hosts|[\w.-]*(?:host|machine|node)[_-]?file[\w.-]*)$"
    r"|^[^,]*\.(?:txt|json|csv|tsv|cfg|conf|ini|lst|list|hosts|ya?ml|sh)$",
    re.IGNORECASE,
)


def read_hosts(spec: str) -> list[Host]:
    """The hosts in an inline list, in a file, or (for `auto`) in the scheduler's environment.

    Raises BadInput if the list is wrong, ambiguous, empty or too long.
    """
    return source_for(spec).list_hosts()


def source_for(spec: str) -> HostSource:
    if spec.strip() == "auto":
        return SchedulerHosts()
    path = os.path.expanduser(spec)
    looks_like_path = "\n" not in spec and len(spec) < 4096 and _PATH.search(spec.partition("#")[0])
    if os.path.isdir(path) and not looks_like_path:
        raise BadInput(f"{spec!r} is a folder here; for the host of that name, write {spec + ','!r}")
    if os.path.lexists(path) or looks_like_path:
        return HostFile(path=spec)
    return HostList(hosts=spec)
