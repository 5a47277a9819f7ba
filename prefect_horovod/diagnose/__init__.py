"""Evidence in, cause out. Nothing here touches a host."""

from prefect_horovod.diagnose.attempt import diagnose, roles
from prefect_horovod.diagnose.hangs import group_stacks
from prefect_horovod.diagnose.logs import explain

__all__ = ["diagnose", "explain", "group_stacks", "roles"]
