"""The variables that the launch adds to each host's environment."""

from collections.abc import Collection, Mapping

from prefect_horovod.launch.efa import efa_variables
from prefect_horovod.launch.mpi.options import MAPPING
from prefect_horovod.launch.plan import HostPlan, Plan
from prefect_horovod.launch.survey import Survey

LIBRARY_PATH = "LD_LIBRARY_PATH"


def add_variables(plan: Plan, surveys: Mapping[str, Survey], chosen: Collection[str]) -> None:
    """`chosen` has the topics of the Open MPI parameters that the user has set, in whichever way."""
    used = [surveys[host.name] for host in plan.hosts]
    first = plan.hosts[0].interface
    # Hosts must agree on a transport, so a fabric counts only if all have it.
    has_rdma = all(survey.has_rdma for survey in used)
    any_rdma = any(survey.has_rdma for survey in used)
    has_efa = len(used) > 1 and all(survey.has_efa for survey in used)
    for position, (host, survey) in enumerate(zip(plan.hosts, used, strict=True)):
        host.variables.update(WORLD_SIZE=str(plan.size), GROUP_RANK=str(position))
        host.defaults.update(
            PYTHONUNBUFFERED="1",
            MASTER_ADDR=first.address if first else "127.0.0.1",
            MASTER_PORT=str(used[0].free_port),
            **_sockets(host, has_rdma),
            **(efa_variables(survey, plan.flavour) if has_efa else {}),
        )
        if not plan.flavour.is_mpich:
            parameters = _open_mpi_parameters(host, has_rdma).items()
            host.defaults |= {f"OMPI_MCA_{name}": value for name, value in parameters if name not in chosen}
            if not any_rdma and MAPPING not in chosen:
                # Most of a daemon's start goes into a scan of the PCI bus, which only a fabric needs.
                host.daemon_variables["HWLOC_COMPONENTS"] = "-pci,-linux:pci,-linux:io"
        if survey.mpi_libraries:
            rest = host.variables.get(LIBRARY_PATH, survey.variables.get(LIBRARY_PATH))
            host.variables[LIBRARY_PATH] = ":".join(filter(None, [survey.mpi_libraries, rest]))


def _sockets(host: HostPlan, has_rdma: bool) -> dict[str, str]:
    """Left to itself, each library may pick another interface, such as docker0."""
    name = _interface(host)
    variables = dict.fromkeys(("GLOO_SOCKET_IFNAME", "HOROVOD_GLOO_IFACE", "FI_TCP_IFACE"), name)
    variables["NCCL_SOCKET_IFNAME"] = f"={name}"  # Without the sign it is a prefix.
    if not has_rdma:
        variables["UCX_NET_DEVICES"] = name
    return variables


def _interface(host: HostPlan) -> str:
    return host.interface.name if host.interface else "lo"


def _open_mpi_parameters(host: HostPlan, has_rdma: bool) -> dict[str, str]:
    parameters = {"btl_tcp_if_include": _interface(host)}
    if not has_rdma:
        parameters["pml"] = "ob1"  # UCX and libfabric are for fabrics, and may pick the wrong interface.
    return parameters
