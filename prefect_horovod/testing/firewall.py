"""A host's firewall, as nftables rules."""

from collections.abc import Iterable

from prefect_horovod.model.errors import BadInput

Ports = int | range | Iterable[int | range]


def blocking_rule(
    addresses: Iterable[str],
    ports: Ports | None,
    allow: Ports | None,
    *,
    outbound: bool,
    reject: bool,
    established: bool,
) -> str:
    chain, side = ("output", "daddr") if outbound else ("input", "saddr")
    words = [f"ip {side} {{ {', '.join(addresses)} }} ip protocol tcp"]
    if ports is not None:
        words.append(f"tcp dport {_set(ports)}")
    if allow is not None:
        words.append(f"tcp dport != {_set(allow)}")
    if not established:
        # Only a connection's first packet, so that replies pass, as they do through a security group.
        words.append("tcp flags & (syn | ack) == syn")
    words.append("reject with tcp reset" if reject else "drop")
    return (
        "add table ip sandbox\n"
        f"add chain ip sandbox {chain} {{ type filter hook {chain} priority 0; }}\n"
        f"add rule ip sandbox {chain} {' '.join(words)}\n"
    )


def _set(ports: Ports) -> str:
    listed = [ports] if isinstance(ports, int | range) else list(ports)
    spans = [port if isinstance(port, range) else range(port, port + 1) for port in listed]
    if not spans or not all(span and span.step == 1 and span[0] >= 1 and span[-1] <= 65535 for span in spans):
        raise BadInput(f"{ports!r} aren't ports: give numbers or ranges from 1 to 65535")
    return (
        "{ " + ", ".join(f"{span[0]}-{span[-1]}" if len(span) > 1 else str(span[0]) for span in spans) + " }"
    )
