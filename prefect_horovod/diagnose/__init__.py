"""Evidence in, cause out. Nothing here touches a host."""

from prefect_horovod.diagnose.attempt import diagnose, roles
from prefect_horovod.diagnose.logs import explain
from prefect_horovod.diagnose.stacks import group_stacks

__all__ = ["diagnose", "explain", "group_stacks", "roles"]
