"""The hosts that one job has claimed, and its launcher's hold on them across reconnections."""

import asyncio
import os
import secrets
import socket
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any

from prefect_horovod.model.errors import Superseded
from prefect_horovod.model.host import Host
from prefect_horovod.model.job import Job
from prefect_horovod.remote.connection import CALL_TIMEOUT, Link
from prefect_horovod.remote.errors import NoAnswer, Refused
from prefect_horovod.remote.failures import raise_for
from prefect_horovod.remote.pool import Fleet, ask_all
from prefect_horovod.remote.upload import upload
from prefect_horovod.ssh.errors import RemoteError

_PROBE_TIMEOUT = 1
_RECLAIM_TIMEOUT = 10
_WITNESSES = 3
# Nothing need listen there: a refusal shows life too. Firewalls that close port 22 leave MPI's range open.
_HIGH_PORT = 45_017


class Post:
    """One host's part in the job."""

    def __init__(self, crew: "Crew", link: Link) -> None:
        self.name = link.name
        self.link = link
        self.was_claimed = False
        self._claimed_boot: str | None = None
        self._crew = crew
        self._claimed_on = self._prepared_on = self._recalled_on = 0  # By the link's count of connections.
        self._claiming = asyncio.Lock()
        link.ping_every = min(link.ping_every, crew.job.lease / 4)

    async def claim(self, share: bool) -> None:
        crew = self._crew
        await self.link.connect()
        await self._ask(
            "custody.claim",
            owner=crew.owner,
            launcher=crew.launcher,
            label=crew.label,
            lease=crew.job.lease,
            share=share,
            ends_in=crew.ends_at.timestamp() - time.time() if crew.ends_at else None,
            again=self._claimed_boot == self.link.machine.boot,
        )
        self._claimed_on, self._claimed_boot = self.link.connections, self.link.machine.boot
        self.was_claimed = True

    def forget_claim(self) -> None:
        """From now on, finding nothing of the job on this host is no sign of another launcher."""
        self._claimed_boot = None

    async def prepare(self) -> None:
        """For a launch only, since it runs the set-up command."""
        if self._prepared_on != self.link.connections and self._crew.has_secrets:
            await self.link.prepare_environment(self._crew.key, self._crew.job, self._crew.key)
            self._prepared_on = self.link.connections

    async def call(self, function: str, /, *, deadline: float = CALL_TIMEOUT, **arguments: Any) -> Any:
        return (await self.call_bulk(function, deadline=deadline, **arguments))[0]

    async def call_bulk(
        self, function: str, /, *, deadline: float = CALL_TIMEOUT, **arguments: Any
    ) -> tuple[Any, bytes]:
        """Ask about this job, logging in again if need be. Raises a RemoteError, or Superseded."""
        await self._regain()
        try:
            return await self._ask(function, deadline=deadline, **arguments)
        except Refused as refusal:
            if refusal.kind == "unclaimed":
                self._claimed_on = 0
                await self._regain()
            elif refusal.kind == "unprepared":
                await self.prepare()
            else:
                raise
        return await self._ask(function, deadline=deadline, **arguments)

    async def call_within(self, seconds: float, function: str, /, **arguments: Any) -> Any:
        """Like `call`, for one that is safe to repeat. The time for logging in counts too."""

        async def twice() -> Any:
            with suppress(NoAnswer):  # A connection may have died unnoticed.
                return await self.call(function, deadline=seconds, **arguments)
            return await self.call(function, deadline=seconds, **arguments)

        try:
            return await asyncio.wait_for(twice(), seconds)
        except TimeoutError:
            raise NoAnswer(f"no answer in {seconds:g} s") from None

    async def _regain(self) -> None:
        async with self._claiming:
            if not self.link.is_up or self._claimed_on != self.link.connections:
                await self.claim(share=True)
            if self.link.connections not in (self._prepared_on, self._recalled_on) and self._crew.has_secrets:
                await self.link.recall_environment(self._crew.key, self._crew.job)
                self._recalled_on = self.link.connections

    async def _ask(self, function: str, /, **arguments: Any) -> tuple[Any, bytes]:
        try:
            return await self.link.call_bulk(function, key=self._crew.key, **arguments)
        except Refused as refusal:
            if refusal.kind == "superseded":
                raise Superseded(str(refusal)) from None
            raise


class Crew:
    def __init__(self, fleet: Fleet, job: Job, key: str, label: str, ends_at: datetime | None = None) -> None:
        self.fleet = fleet
        self.job = job
        self.key = key
        self.label = label
        self.launcher = f"process {os.getpid()} on {socket.gethostname()} ({secrets.token_hex(2)})"
        self.ends_at = ends_at
        """When a scheduler takes the hosts back. No lease lasts beyond it."""
        self.owner = int(time.time())  # So it outranks an old claim even on a host that we can't ask now.
        self.has_secrets = True
        """Without the job's secrets nothing can be masked, so the agents are given no environment."""
        self._posts: dict[str, Post] = {}
        self._uploaded: set[str] = set()

    def post(self, host: Host) -> Post:
        if host.name not in self._posts:
            self._posts[host.name] = Post(self, self.fleet.link(host))
        return self._posts[host.name]

    async def look_for_job(self, hosts: Iterable[Host]) -> list[Link]:
        """The hosts that know our key. From here on, our claims outrank those that they hold."""
        links = (await self.fleet.connect(hosts, wait=0)).values
        listed = (await ask_all(links.values(), lambda link: link.call("custody.jobs"))).values
        owners = {name: job["owner"] for name in listed for job in listed[name] if job["key"] == self.key}
        self.owner = max(self.owner, max(owners.values(), default=0) + 1)
        return [links[name] for name in owners]

    async def was_stopped_by_key(self, links: Sequence[Link]) -> bool:
        listed = (await ask_all(links, lambda link: link.call("custody.jobs"))).values.values()
        return any((job["key"], job["ending"]) == (self.key, "cancelled") for jobs in listed for job in jobs)

    async def refuse_if_busy(self, links: Sequence[Link]) -> None:
        """Raises Failure if another job has one of them. Only a claim keeps them free."""
        if not self.job.share_hosts:
            raise_for(await ask_all(links, lambda link: link.call("custody.refuse_if_busy", key=self.key)))

    async def enlist(self, hosts: Sequence[Host]) -> list[Post]:
        """Claim the hosts for a launch, and give them the job's environment. Raises Failure."""
        raise_for(await self.fleet.connect(hosts))
        posts = [self.post(host) for host in hosts]
        until = time.monotonic() + self.job.busy_timeout
        while True:
            claims = await ask_all(posts, lambda post: post.claim(self.job.share_hosts))
            busy = [isinstance(error, Refused) and error.kind == "busy" for error in claims.errors.values()]
            if not busy or not all(busy) or time.monotonic() >= until:
                break
            await self.dismiss(posts)  # Or two waiting jobs could each hold half.
            await asyncio.sleep(0.5 + secrets.randbelow(100) / 100)
        raise_for(claims)
        # To all or none, so that they never have different code.
        if not self._uploaded.issuperset(machines := [post.link.machine.instance for post in posts]):
            await upload([post.link for post in posts], self.job)
            self._uploaded.update(machines)
        raise_for(await ask_all(posts, Post.prepare))
        return posts

    async def reclaim(self, posts: Sequence[Post]) -> list[Post]:
        """Take command on hosts that have had the job. Gives those that answer."""
        answers = await ask_all(posts, lambda post: post.call_within(_RECLAIM_TIMEOUT, "custody.recall"))
        return [post for post in posts if post.name in answers.values]

    async def dismiss(self, posts: Iterable[Post] | None = None) -> None:
        """Remove the job's files from those hosts, else from all, wherever nothing of it still runs."""
        chosen = list(self._posts.values() if posts is None else posts)
        claimed = [post for post in chosen if post.was_claimed and post.link.is_up]

        async def finish(post: Post) -> None:
            with suppress(Superseded):
                await post.call_within(5, "custody.finish")

        await ask_all(claimed, finish)
        for post in chosen:
            post.forget_claim()
        for post in claimed:
            self._posts.pop(post.name, None)

    async def dismiss_all_but(self, names: Iterable[str]) -> None:
        await self.dismiss([self._posts[name] for name in self._posts.keys() - set(names)])


async def is_cut_off(address: str | None, witnesses: Sequence[Link]) -> bool:
    """Whether some of a host's peers tried its address, and none found life there."""
    if address is None:
        return False

    async def reaches(witness: Link, port: int) -> bool | None:
        with suppress(RemoteError):
            question = {"address": address, "port": port, "timeout": _PROBE_TIMEOUT}
            return bool(await witness.call("machine.reaches", deadline=_PROBE_TIMEOUT + 1, **question))
        return None

    answers = await asyncio.gather(
        *(
            reaches(witness, port)
            for witness in [link for link in witnesses if link.is_up][:_WITNESSES]
            for port in (witness.machine.ssh_port or 22, _HIGH_PORT)
        )
    )
    return False in answers and True not in answers
