"""Users' own checks."""

from collections.abc import Iterator, Sequence
from typing import Any

from prefect_horovod.model.cause import Finding
from prefect_horovod.preflight.findings import Fault, on_each, unchecked
from prefect_horovod.preflight.inspection import MARGIN
from prefect_horovod.preflight.settings import Check
from prefect_horovod.remote.connection import AgentConnection
from prefect_horovod.remote.pool import ask_all

# A shell's statuses for a command that it can't execute, or can't find.
_DID_NOT_RUN = (126, 127)


async def run_check(check: Check, connections: Sequence[AgentConnection], environment: str) -> list[Finding]:
    answers = await ask_all(
        connections,
        lambda connection: connection.call(
            "facts.run_check",
            deadline=check.timeout + MARGIN,
            name=environment,
            command=check.command,
            timeout=check.timeout,
        ),
    )

    def judge(answer: dict[str, Any]) -> Iterator[Fault]:
        status, said = answer["status"], " ".join(answer["said"].strip().splitlines()[-3:])
        if status is None:
            what = f"the check {check.name} didn't end within {check.timeout:g} s."
            yield Fault("unchecked", check.category, what, "Run it there, or raise its timeout.", said)
        elif status in _DID_NOT_RUN:
            what = f"the check {check.name} couldn't run its command."
            yield Fault("unchecked", check.category, what, "Install what it runs.", said)
        elif status:
            what = f"the check {check.name} failed with status {status}."
            yield Fault("error", check.category, what, check.fix, said)

    silent = {name: str(error) for name, error in answers.errors.items()}
    return on_each(check.name, answers.values, judge) + unchecked(check.name, check.category, silent)
