"""Users' own checks."""

from collections.abc import Iterator, Sequence

from pydantic import Field

from prefect_horovod.agent.protocol import CheckOutput, RunCheck
from prefect_horovod.model.base import Settings
from prefect_horovod.model.cause import Category, Finding
from prefect_horovod.preflight.findings import Fault, on_each, unchecked
from prefect_horovod.preflight.inspection import MARGIN_SECONDS
from prefect_horovod.remote.connection import AgentConnection
from prefect_horovod.remote.pool import ask_all

# A shell's statuses for a command that it can't execute, or can't find.
_DID_NOT_RUN = (126, 127)


class Check(Settings):
    """A check of your own: a shell command that must succeed on every host, in the ranks' environment.

    Example:
        from prefect_horovod import Check, Checks

        data = Check(name="data", command="test -d /fsx/books", fix="Mount /fsx there.", category="disk")
        checks = Checks(extra=[data])
    """

    name: str = Field(pattern=r"^[a-z0-9][a-z0-9_-]{0,39}$", description="For `skip`, `warn` and the report.")
    command: str = Field(min_length=1, description="Shell code. Exit status 0 is a pass.")
    fix: str = Field(default="Run the command there, and mend what it reports.", description="What to do.")
    category: Category = Field(default="toolchain", description="The kind of fault that a failure is.")
    timeout: float = Field(default=30, gt=0, le=3600, description="Seconds, after which it is `unchecked`.")


async def run_check(check: Check, connections: Sequence[AgentConnection], environment: str) -> list[Finding]:
    request = RunCheck(environment=environment, command=check.command, timeout=check.timeout)
    answers = await ask_all(connections, lambda each: each.call(request, check.timeout + MARGIN_SECONDS))

    def judge(answer: CheckOutput) -> Iterator[Fault]:
        status, said = answer.status, " ".join(answer.said.strip().splitlines()[-3:])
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
