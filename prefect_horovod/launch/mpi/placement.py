"""Where Open MPI's own options put the ranks."""

import re
from collections.abc import Mapping

from prefect_horovod.launch.mpi.options import MAPPING, RANKING, Option
from prefect_horovod.launch.placement import Placement, fill_in_order
from prefect_horovod.model.errors import BadInput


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
    return fill_in_order(counts, sum(counts.values()))


def _deal(slots: Mapping[str, int], wanted: int) -> Placement:
    """One rank to each host in turn, passing over those that are full."""
    turns = (name for lap in range(max(slots.values())) for name, count in slots.items() if lap < count)
    placed: Placement = {}
    for rank, name in zip(range(wanted), turns, strict=False):
        placed.setdefault(name, []).append(rank)
    return placed
