"""Where a host is and who we are there: our settings laid over the user's SSH configuration."""

import os
from dataclasses import dataclass

from prefect_horovod.model.errors import BadInput
from prefect_horovod.model.host import Host, SSHSettings
from prefect_horovod.ssh.config import Options, SSHConfig

_MOST_JUMPS = 8


@dataclass(frozen=True)
class Destination:
    host: Host
    address: str
    port: int
    user: str
    is_jump: bool
    jump: "Destination | None"
    proxy_command: str
    known_hosts: tuple[str, ...]
    """New keys go to the first."""
    accept_new: bool
    connect_timeout: float
    options: Options

    @property
    def way(self) -> str:
        """Equal for destinations that can share a connection."""
        return f"{self.jump.way if self.jump else self.proxy_command},{self.user}@{self.address}:{self.port}"


def destination(host: Host, ssh: SSHSettings, config: SSHConfig) -> Destination:
    options = config.look_up(host.name, host.user or ssh.user, host.port or ssh.port)
    return _describe(host, options, ssh.jump_host or "", ssh, config, behind=[])


def _describe(
    host: Host, options: Options, hops: str, ssh: SSHSettings, config: SSHConfig, behind: list[str]
) -> Destination:
    """`hops` overrides the configuration's way there. `behind` has the hosts that this one is a jump to."""
    if len(behind) > _MOST_JUMPS:
        raise BadInput(f"the jump hosts to {behind[0]} go round in a circle: {' via '.join(behind[:4])} ...")
    if not 0 < options.port < 65536:
        raise BadInput(f"the SSH configuration has port {options.port} for {host.name}: give 1 to 65535")
    proxy_command = "" if hops else options.expand(options.get("proxycommand"))
    before, _, last = (hops or options.expand(options.get("proxyjump"))).rpartition(",")
    jump = None
    # `Host *` with a ProxyJump takes in the jump host itself.
    if last and (hop := _parse_hop(last)).name != (host.name if behind else None):
        its_options = config.look_up(hop.name, hop.user, hop.port)
        jump = _describe(hop, its_options, before, ssh, config, [*behind, host.name])
    own_files = options.paths("userknownhostsfile", "~/.ssh/known_hosts", "~/.ssh/known_hosts2")
    if ssh.known_hosts:
        own_files = (os.path.expanduser(ssh.known_hosts),)
    checking = ssh.host_keys or options.get("stricthostkeychecking").lower()
    timeout = None if "connect_timeout" in ssh.model_fields_set else options.number("connecttimeout")
    return Destination(
        host=host,
        address=options.address,
        port=options.port,
        user=options.user,
        is_jump=bool(behind),
        jump=jump,
        proxy_command=proxy_command,
        known_hosts=(own_files or (os.devnull,))
        + options.paths("globalknownhostsfile", "/etc/ssh/ssh_known_hosts"),
        accept_new=checking in ("accept-new", "no", "off", "false"),
        connect_timeout=timeout or ssh.connect_timeout,
        options=options,
    )


def _parse_hop(hop: str) -> Host:
    user, _, place = hop.strip().removeprefix("ssh://").rpartition("@")
    name, colon, port = place.rpartition(":")
    if not colon or (":" in name and not name.endswith("]")):
        name, port = place, ""
    try:
        return Host(name=name.strip("[]"), user=user or None, port=int(port) if port else None)
    except ValueError:
        raise BadInput(f"the jump host {hop!r} is not of the form [user@]host[:port]") from None
