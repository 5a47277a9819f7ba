"""A cluster on one machine: real hosts to log in to, and faults to rehearse on them. It needs root."""

from prefect_horovod.testing.host import Process, SandboxHost
from prefect_horovod.testing.sandbox import Sandbox
from prefect_horovod.testing.system import SandboxError
from prefect_horovod.testing.waiting import wait_until

__all__ = ["Process", "Sandbox", "SandboxError", "SandboxHost", "wait_until"]
