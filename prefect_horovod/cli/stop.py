"""`prefect-horovod stop`: end a job, and confirm that nothing of it is left."""

import asyncio
import re

import click

from prefect_horovod.cli import FAILED
from prefect_horovod.cli.options import SshOptions, access_options
from prefect_horovod.model.errors import BadInput
from prefect_horovod.model.folding import fold_hosts
from prefect_horovod.model.run_folder import RunFolder
from prefect_horovod.remote.pool import ConnectionPool, ask_all
from prefect_horovod.run.stopping import stop_run

_LONGEST_GRACE = 3600


@click.command()
@access_options
@click.argument("job", metavar="RUN_DIR|KEY")
def stop(access: SshOptions, job: str) -> None:
    """End the job of RUN_DIR, and collect its logs.

    Without its folder, give --hosts and the KEY that `status --hosts` shows.
    """
    if access.names_hosts:
        unconfirmed = asyncio.run(_stop_by_key(access, job))
        if not unconfirmed:
            click.echo(f"The job {job} was stopped.")
    else:
        folder = RunFolder(job)
        asyncio.run(stop_run(folder, access.ssh))
        result = folder.read_result()
        unconfirmed = result.attempts[-1].unconfirmed_hosts if result.attempts else []
        click.echo(
            "The run wasn't stopped."
            if result.status == "running"
            else f"The run has ended: {result.status}."
        )
    if unconfirmed:
        click.echo(
            f"We couldn't confirm that all has stopped on {fold_hosts(unconfirmed)}. "
            "Run this again once they answer, with any SSH options that it takes."
        )
        click.get_current_context().exit(FAILED)


async def _stop_by_key(access: SshOptions, key: str) -> list[str]:
    if not re.fullmatch(r"\w[\w-]*", key):
        raise BadInput(f"{key[:80]!r} is not a job's key; `status --hosts` lists them")
    allocation = await access.allocation()

    async with ConnectionPool(allocation.ssh) as pool:
        reached = await pool.connect(allocation.hosts)
        connections = reached.values
        # In two steps, since mpirun would cut a host's grace short once another's ranks are swept.
        ended = await ask_all(
            connections.values(),
            lambda connection: connection.call("stop.by_request", key=key, deadline=_LONGEST_GRACE + 30),
        )
        having = [connections[name] for name, has_it in ended.values.items() if has_it]
        swept = await ask_all(having, lambda connection: connection.call("stop.the_rest_by_request", key=key))
        unconfirmed = [
            *reached.errors,
            *ended.errors,
            *(h.name for h in having if swept.values.get(h.name) != []),
        ]
        if not unconfirmed and not having:
            raise BadInput(f"these hosts have no job {key}; `status --hosts` lists those that they have")
        if not unconfirmed:
            await ask_all(
                having[:1], lambda connection: connection.call("checkpoints.release_planned", key=key)
            )
    return unconfirmed
