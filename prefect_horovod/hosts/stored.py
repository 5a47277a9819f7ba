"""Sources in the form in which a block stores them."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from prefect_horovod.hosts.discovery import DiscoveryCommand, PythonSource
from prefect_horovod.hosts.ec2 import EC2Instances
from prefect_horovod.hosts.sources import HostFile, HostList, HostSource, SchedulerHosts

_BUILT_IN = (HostList, HostFile, SchedulerHosts, DiscoveryCommand, EC2Instances, PythonSource)


def by_name(source: HostSource) -> HostSource:
    """A user's subclass as its import path and its fields. A built-in source stays as it is."""
    if type(source) in _BUILT_IN:
        return source
    settings: dict[str, Any] = {"timeout": source.timeout} if hasattr(source, "timeout") else {}
    return PythonSource.model_construct(
        target=f"{type(source).__module__}:{type(source).__qualname__}",
        arguments=source.model_dump(mode="json"),
        **settings,
    )


def _storable(value: object) -> object:
    if not isinstance(value, HostSource) or type(value) in _BUILT_IN:
        return value
    name = type(value).__qualname__
    if "<locals>" in name:
        raise ValueError(f"{name} can't be imported again: define it at the top level of a module")
    if type(value).model_validate(value.model_dump(mode="json")) != value:
        raise ValueError(f"the fields of {name} don't survive as JSON: load secrets inside list_hosts")
    return by_name(value)


AnyHostSource = Annotated[
    HostList | HostFile | SchedulerHosts | DiscoveryCommand | EC2Instances | PythonSource,
    Field(discriminator="kind"),
    BeforeValidator(_storable),
]
