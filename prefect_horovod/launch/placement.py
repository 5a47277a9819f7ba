"""Which ranks run on which host."""

import itertools
import re
from collections.abc import Mapping, Sequence

from prefect_horovod.launch.mpi.options import MAPPING, RANKING, Option
from prefect_horovod.model.cause import Cause
from prefect_horovod.model.errors import BadInput, Failure
from prefect_horovod.model.host import Host

Placement = dict[str, list[int]]
"""Ranks by host name."""


def slots_of(host: Host, gpus: int) -> int:
    return host.slots or gpus or 1


def place_ranks(hosts: Sequence[Host], gpus: Mapping[str, int], processes: int | None) -> Placement:
    """Fill each host's slots in turn, as horovodrun does. A host that gets no rank is left out."""
    slots = {host.name: slots_of(host, gpus.get(host.name, 0)) for host in hosts}
    available = sum(slots.values())
    wanted = processes or available
    if wanted > available:
        raise Failure(
            Cause(
                category="placement",
                summary=f"The job asks for {wanted} ranks, but the hosts have {available} slots.",
                fix="Ask for fewer ranks, add hosts, or give each host's slots, as in n1:8.",
            )
        )
    return _fill(slots, wanted)


def follow_policy(placed: Placement, slots: Mapping[str, int], options: Mapping[str, Option]) -> Placement:
    """Where Open MPI's --map-by and --rank-by put those ranks instead. `slots` is for all hosts."""
    mapping, ranking = (
        options[topic].values[0].lower() if topic in options else "" for topic in (MAPPING, RANKING)
    )
    counts = {name: len(ranks) for name, ranks in placed.items()}
    for topic, policy in ((MAPPING, mapping), (RANKING, ranking)):
        if re.search(r"span|^seq|^rankfile", policy):
            raise BadInput(f"--{topic} {policy} isn't supported: ranks go to hosts by slot or by node")
    if (each := re.match(r"ppr:([0-9]+):node", mapping)) and max(counts.values()) != int(each[1]):
        raise BadInput(f"--map-by {mapping} differs from the host list: give the slots as in n1:{each[1]}")
    if mapping.startswith("node"):
        counts = {name: len(ranks) for name, ranks in _deal(slots, sum(counts.values())).items()}
    if (ranking or mapping).startswith("node"):
        return _deal(counts, sum(counts.values()))
    return _fill(counts, sum(counts.values()))


def _fill(slots: Mapping[str, int], wanted: int) -> Placement:
    ranks = iter(range(wanted))
    placed = {name: list(itertools.islice(ranks, count)) for name, count in slots.items()}
    return {name: own for name, own in placed.items() if own}


def _deal(slots: Mapping[str, int], wanted: int) -> Placement:
    """One rank to each host in turn, passing over those that are full."""
    turns = (name for lap in range(max(slots.values())) for name, count in slots.items() if lap < count)
    placed: Placement = {}
    for rank, name in zip(range(wanted), turns, strict=False):
        placed.setdefault(name, []).append(rank)
    return placed
