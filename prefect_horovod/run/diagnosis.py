"""Diagnosis for a run: beside the supervisor's loop, in bounded time, and whatever goes wrong in it."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field

from prefect_horovod.diagnose import diagnose, group_stacks, roles
from prefect_horovod.diagnose.damage import shows_broken_gpu
from prefect_horovod.model.cause import Cause, Sign
from prefect_horovod.model.concurrency import in_thread
from prefect_horovod.model.evidence import Evidence
from prefect_horovod.model.result import Role
from prefect_horovod.model.stacks import StackGroup
from prefect_horovod.preflight.gpus import is_of_hardware

_TIMEOUT = 60


@dataclass
class Diagnosis:
    cause: Cause
    roles: dict[int, Role] = field(default_factory=dict)
    stacks: list[StackGroup] = field(default_factory=list)
    broken_hosts: list[str] = field(default_factory=list)
    """Those with evidence against their hardware, which the other hosts don't share."""


async def diagnose_safely(evidence: Evidence, signs: Sequence[Sign], known: Cause | None = None) -> Diagnosis:
    """`known` is the cause, if there is one already. A sign of the user's that takes too long is left out."""
    problem = None
    for tried in [signs, []] if signs else [signs]:
        try:
            async with asyncio.timeout(_TIMEOUT):
                return await in_thread(lambda: _diagnose(evidence, tried, known))  # noqa: B023 (it is awaited)
        except Exception as error:
            problem = error
    summary = f"We couldn't work out the cause ({evidence.trigger}), for a fault of our own: {problem!r}."
    fix = "Read the ranks' logs, and report this with the attempt's evidence.json."
    return Diagnosis(known or Cause(category="unknown", summary=summary, fix=fix))


def _diagnose(evidence: Evidence, signs: Sequence[Sign], known: Cause | None) -> Diagnosis:
    cause = known or diagnose(evidence, signs)
    return Diagnosis(
        cause, roles(evidence, cause), group_stacks(evidence), _broken_hosts(evidence, cause, signs)
    )


def _broken_hosts(evidence: Evidence, cause: Cause, signs: Sequence[Sign]) -> list[str]:
    broken = {host.name for host in evidence.hosts if any(map(is_of_hardware, host.findings))}
    broken.update(cause.hosts if shows_broken_gpu(cause, signs) else [])
    # GPUs don't break everywhere at once. What all hosts share is software, or power, or a switch.
    is_shared = len(broken) == len(evidence.hosts) > 1
    return (
        [name for name in cause.hosts if name in broken] if cause.category == "gpu" and not is_shared else []
    )
