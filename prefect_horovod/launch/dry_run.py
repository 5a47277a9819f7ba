"""What a launch would run, as text. Nothing of the job is started, though its set-up command runs."""

import shlex
from collections.abc import Iterator, Mapping
from typing import Any

from prefect_horovod.agent.runtime.masking import mask
from prefect_horovod.agent.runtime.state import JobFolder
from prefect_horovod.hosts import Allocation
from prefect_horovod.launch.mpi.command import hostfile, mpirun_command
from prefect_horovod.launch.plan import HostPlan, Plan
from prefect_horovod.launch.planner import plan_launch
from prefect_horovod.model.folding import fold_hosts, fold_numbers
from prefect_horovod.model.job import Job
from prefect_horovod.remote.failures import raise_for
from prefect_horovod.remote.pool import ConnectionPool, ask_all

_ENVIRONMENT = "dry-run"


async def describe_launch(pool: ConnectionPool, allocation: Allocation, job: Job) -> str:
    """Secrets are masked. Raises Failure or BadInput where a launch would."""
    connections = list(raise_for(await pool.connect(allocation.hosts)).values())
    raise_for(
        await ask_all(connections, lambda connection: connection.prepare_environment(_ENVIRONMENT, job))
    )
    plan = await plan_launch(connections, allocation, job, _ENVIRONMENT)
    seen = raise_for(
        await ask_all(
            connections, lambda connection: connection.call("survey.for_dry_run", name=_ENVIRONMENT)
        )
    )
    secrets = [secret.get_secret_value() for secret in job.secrets.values()]
    return mask("\n".join(_lines(plan, job, seen)) + "\n", secrets)


def _lines(plan: Plan, job: Job, seen: Mapping[str, Any]) -> Iterator[str]:
    first = plan.hosts[0].name
    folder = JobFolder(f"{seen[first]['state']}/KEY")
    hostfile_path = f"{folder.attempt(1).path}/hostfile"
    yield f"# On {first}, with {plan.flavour}. KEY stands for the job's key."
    yield shlex.join(mpirun_command(plan, job.mpirun_options, f"{folder.code}/relay.sh", hostfile_path))
    for name, value in plan.hosts[0].daemon_variables.items():
        yield f"# It and its daemons get {name}={value}, unless that is set."

    yield f"\n# {hostfile_path}"
    for host, line in zip(plan.hosts, hostfile(plan).splitlines(), strict=True):
        yield f"{line}  # {host.name}: rank{'s' if len(host.ranks) > 1 else ''} {fold_numbers(host.ranks)}"

    steps = {host.name: _preparation(plan, job, host, seen[host.name]) for host in plan.hosts}
    common = set.intersection(*map(set, steps.values()))
    yield "\n# For every rank, on top of a log-in's environment and its own RANK and LOCAL_RANK:"
    yield from (step for step in steps[first] if step in common)
    alike: dict[tuple[str, ...], list[str]] = {}
    for name, own in steps.items():
        alike.setdefault(tuple(step for step in own if step not in common), []).append(name)
    for rest, names in alike.items():
        if rest:
            yield f"# On {fold_hosts(names)}:"
            yield from rest

    yield "\n# The wrapper then runs:"
    yield shlex.join(job.command)


def _preparation(plan: Plan, job: Job, host: HostPlan, seen: Mapping[str, Any]) -> list[str]:
    """Shell commands that lead from a log-in on that host to a rank's folder and variables."""
    hidden = {name for name in seen["names"] if name.startswith(tuple(plan.unset))}
    inherited = set(seen["names"]) - hidden
    own = job.env | dict.fromkeys(job.secrets, "********") | seen["set"]
    variables = {name: value for name, value in host.defaults.items() if name not in inherited}
    variables |= {name: value for name, value in own.items() if name in inherited}
    variables |= host.variables | {"LOCAL_WORLD_SIZE": str(len(host.ranks))}
    return [
        f"cd {shlex.quote(seen['workdir'])}",
        *(f"unset {name}" for name in sorted(hidden - variables.keys())),
        *(f"export {name}={shlex.quote(value)}" for name, value in sorted(variables.items())),
    ]
