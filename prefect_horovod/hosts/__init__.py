"""Host lists from text, files, schedulers and clouds."""

from prefect_horovod.hosts.allocation import Allocation, AnyHostSource, provision
from prefect_horovod.hosts.discovery import DiscoveryCommand, PythonSource
from prefect_horovod.hosts.ec2 import EC2Instances
from prefect_horovod.hosts.security_groups import security_group_findings
from prefect_horovod.hosts.slurm import SlurmJob
from prefect_horovod.hosts.sources import (
    HostFile,
    HostList,
    HostSource,
    SchedulerHosts,
    read_hosts,
    source_for,
)

__all__ = [
    "Allocation",
    "AnyHostSource",
    "DiscoveryCommand",
    "EC2Instances",
    "HostFile",
    "HostList",
    "HostSource",
    "PythonSource",
    "SchedulerHosts",
    "SlurmJob",
    "provision",
    "read_hosts",
    "security_group_findings",
    "source_for",
]
