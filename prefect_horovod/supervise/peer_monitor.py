"""Asks other machines for a host that we don't reach. Only they can tell a lost host from our fault."""

import asyncio
import ipaddress
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import NoReturn

from prefect_horovod.launch.plan import Launch
from prefect_horovod.model.log import log
from prefect_horovod.remote.connection import AgentConnection
from prefect_horovod.remote.session import is_cut_off
from prefect_horovod.supervise.host_monitor import HostMonitor
from prefect_horovod.supervise.notices import Notices

FindSpares = Callable[[], Awaitable[list[AgentConnection]]]
"""Gives machines that can look for the hosts, when we reach none of them."""


class PeerMonitor:
    """Has peers look for each host that is silent, and sets its `cut_off`."""

    def __init__(
        self, launch: Launch, hosts: Sequence[HostMonitor], notices: Notices, find_spares: FindSpares | None
    ) -> None:
        self.spare_witnesses: list[str] = []
        self._launch, self._hosts, self._notices, self._find_spares = launch, hosts, notices, find_spares

    async def run(self) -> NoReturn:
        while True:
            await asyncio.sleep(self._hosts[0].heartbeat / 2)
            now = time.monotonic()
            unheard = [host for host in self._hosts if not host.is_in_touch(now)]
            await self.probe(unheard)
            self._notices.of_unheard_hosts(unheard, now)

    async def probe(self, unheard: Sequence[HostMonitor]) -> None:
        names = {host.name for host in unheard}
        witnesses = [
            host.session.connection for host in self._hosts if host.name not in names and not host.cut_off
        ]
        if unheard and not witnesses and self._find_spares and all(host.failures for host in unheard):
            witnesses = [spare for spare in await self._find_spares() if self._should_reach_the_hosts(spare)]
            self.spare_witnesses = [spare.name for spare in witnesses]

        async def probe(host: HostMonitor) -> None:
            heard, was_cut_off = host.heard, host.cut_off
            host.cut_off = (
                await is_cut_off(self._launch.address_of(host.plan), witnesses) and host.heard == heard
            )
            if host.cut_off and not was_cut_off:
                log.info("%s: its peers can't reach it either.", host.name)

        await asyncio.gather(*map(probe, unheard))

    def _should_reach_the_hosts(self, spare: AgentConnection) -> bool:
        """The spare of a job on one host need never talk to that host, and may lie in another network."""
        address = self._launch.address_of(self._hosts[0].plan)
        if len(self._hosts) > 1 or address is None:
            return True
        return any(ipaddress.ip_address(address) in each.network for each in spare.machine.interfaces)
