"""Whether the user's own choice of interfaces agrees with the network that connects the hosts."""

import ipaddress
from collections.abc import Iterator, Mapping, Sequence

from prefect_horovod.launch.mpi.options import exported, mca_settings
from prefect_horovod.launch.network import Network
from prefect_horovod.model.cause import Finding
from prefect_horovod.preflight.facts import Facts
from prefect_horovod.preflight.findings import Fault, differences, on_each
from prefect_horovod.remote.machine import Interface, Machine

_FIX = "Leave it unset, or name the network with --interface, which sets it for MPI, NCCL and Gloo alike."


def interface_findings(
    network: Network, machines: Mapping[str, Machine], hosts: Mapping[str, Facts], options: Sequence[str]
) -> list[Finding]:
    def judge(name: str) -> Iterator[Fault]:
        facts, own = hosts[name], machines[name].interfaces
        variables = {**facts.variables, **exported(options)}
        mca = mca_settings(options, facts.variables)
        if wanted := variables.get("NCCL_SOCKET_IFNAME"):
            # Given several, NCCL starts up over the first. Without GPUs it doesn't run at all.
            yield from _compare(
                f"NCCL_SOCKET_IFNAME={wanted}", _nccl(wanted, own)[:1], network[name], facts.gpus > 0
            )
        for variable in ("GLOO_SOCKET_IFNAME", "HOROVOD_GLOO_IFACE"):
            if wanted := variables.get(variable):
                yield from _compare(f"{variable}={wanted}", _listed(wanted, own), network[name], False)
        for setting in ("btl_tcp_if_include", "oob_tcp_if_include"):
            if wanted := mca.get(setting):
                yield from _compare(f"{setting}={wanted}", _listed(wanted, own), network[name], True)

    mtus = {name: str(interface.mtu) for name, interface in network.items()}
    fix = (
        "Set one MTU on all hosts (`ip link set NAME mtu N`). Else large packets can vanish, and a job hang."
    )
    return on_each("interfaces", {name: name for name in hosts if name in network}, judge) + differences(
        "interfaces", "warning", "network", "The MTU", mtus, fix
    )


def _compare(setting: str, picked: list[Interface], tried: Interface, is_used: bool) -> Iterator[Fault]:
    if not picked:
        yield Fault("error" if is_used else "warning", "network", f"{setting} matches no interface.", _FIX)
    elif all(each.address.startswith("127.") for each in picked):
        what = f"{setting} picks {picked[0].name}, which reaches no other host."
        yield Fault("error" if is_used else "warning", "network", what, _FIX)
    elif others := [each.name for each in picked if each.name not in (tried.name, "lo")]:
        what = f"{setting} picks {others[0]}, but the hosts were connected over {tried.name}."
        yield Fault("warning", "network", what, _FIX)


def _nccl(wanted: str, interfaces: list[Interface]) -> list[Interface]:
    """NCCL's syntax: prefixes, `^` for all but these, and `=` for whole names."""
    exact = wanted.removeprefix("^").startswith("=")
    names = tuple(filter(None, wanted.lstrip("^=").split(",")))
    return [
        each
        for each in interfaces
        if (each.name in names if exact else each.name.startswith(names)) != wanted.startswith("^")
    ]


def _listed(wanted: str, interfaces: list[Interface]) -> list[Interface]:
    return [each for each in interfaces if any(_is(each, word.strip()) for word in wanted.split(","))]


def _is(interface: Interface, word: str) -> bool:
    try:
        return ipaddress.IPv4Address(interface.address) in ipaddress.IPv4Network(word, strict=False)
    except ValueError:
        return interface.name == word
