"""The variables for AWS's Elastic Fabric Adapter, after doc/efa-env-var.md of aws-ofi-nccl."""

from prefect_horovod.launch.mpi.flavour import Flavour
from prefect_horovod.launch.survey import Survey

# Those with RDMA that a plugin before 1.7 can run on. Elsewhere libfabric aborts when it is asked for RDMA.
_RDMA_INSTANCES = ("p4d.24xlarge", "p4de.24xlarge", "p5.48xlarge")


def efa_variables(survey: Survey, flavour: Flavour) -> dict[str, str]:
    """A plugin that we didn't find counts as old: old ones corrupt data without these, new ones only slow."""
    plugin = tuple(map(int, (survey.efa_plugin or "0").split(".")))
    variables = {"FI_EFA_FORK_SAFE": "1"}
    # MPICH can't start if its own libfabric lacks the provider, and only old plugins need to be told.
    if not flavour.is_mpich or (survey.efa_plugin and plugin < (1, 6)):
        variables["FI_PROVIDER"] = "efa"
    if plugin < (1, 6):
        variables["NCCL_PROTO"] = "simple"
    if plugin < (1, 7) and survey.product in _RDMA_INSTANCES:
        variables["FI_EFA_USE_DEVICE_RDMA"] = "1"
    return variables
