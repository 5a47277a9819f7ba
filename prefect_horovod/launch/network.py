"""Which network connects the hosts, judged by their interfaces. Preflight then tries the candidates."""

import ipaddress
from collections import Counter
from collections.abc import Mapping

from prefect_horovod.model.cause import Cause
from prefect_horovod.model.errors import Failure
from prefect_horovod.model.folding import fold_hosts
from prefect_horovod.remote.machine import Interface, Machine

Network = dict[str, Interface]
"""The interface that each host uses, by host name."""

# Bridges that lead to containers and guests on the host itself.
_LOCAL_BRIDGES = ("docker", "br-", "virbr", "veth", "cni", "lxc", "lxd", "podman", "kube-")


def candidate_networks(machines: Mapping[str, Machine], wanted: str | None = None) -> list[Network]:
    """The likeliest first. `wanted` is an interface's name or a CIDR. Raises Failure if there is none."""
    seen = Counter(each.address for machine in _distinct(machines) for each in machine.interfaces)
    usable = {
        name: sorted(
            (each for each in machine.interfaces if seen[each.address] == 1 and _fits(each, wanted)),
            key=lambda each: (each.name.startswith(_LOCAL_BRIDGES), each.address != machine.ssh_address),
        )
        for name, machine in machines.items()
    }
    if lacking := [name for name, interfaces in usable.items() if not interfaces]:
        what = f"interface that matches {wanted}" if wanted else "IPv4 address of its own"
        raise Failure(
            Cause(
                category="network",
                summary=f"There is no {what} on {fold_hosts(lacking)}.",
                fix="Give --interface a name that all hosts have, or their subnet, as in 10.0.0.0/16.",
                hosts=lacking if len(lacking) < len(machines) else [],
            )
        )
    first = next(iter(usable.values()))
    groupings = [
        *(
            {name: [i for i in own if i.network == lead.network] for name, own in usable.items()}
            for lead in first
        ),
        usable,  # Routed subnets: on each host, the interface that we came in on.
        *({name: [i for i in own if i.name == lead.name] for name, own in usable.items()} for lead in first),
    ]
    candidates: list[Network] = []
    for grouping in groupings:
        if all(grouping.values()):
            network = {name: interfaces[0] for name, interfaces in grouping.items()}
            if network not in candidates:
                candidates.append(network)
    return sorted(
        candidates, key=lambda network: any(i.name.startswith(_LOCAL_BRIDGES) for i in network.values())
    )


def _distinct(machines: Mapping[str, Machine]) -> list[Machine]:
    return list({machine.instance: machine for machine in machines.values()}.values())


def _fits(interface: Interface, wanted: str | None) -> bool:
    address = ipaddress.IPv4Address(interface.address)
    if wanted is None:
        return not address.is_loopback and not address.is_link_local
    try:
        return address in ipaddress.IPv4Network(wanted, strict=False)
    except ValueError:
        return interface.name in wanted.split(",")
