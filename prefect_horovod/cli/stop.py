"""`prefect-horovod stop`: end a job, and confirm that nothing of it is left."""

import asyncio

import click

from prefect_horovod.cli import FAILED
from prefect_horovod.cli.options import SshOptions, ssh_options
from prefect_horovod.model.folding import fold_hosts
from prefect_horovod.model.run_folder import RunFolder
from prefect_horovod.run.stopping import stop_by_key, stop_run


@click.command()
@ssh_options
@click.argument("job", metavar="RUN_DIR|KEY")
def stop(login: SshOptions, job: str) -> None:
    """End the job of RUN_DIR, and collect its logs.

    Without its folder, give --hosts and the KEY that `status --hosts` shows.
    """
    if login.names_hosts:
        unconfirmed = asyncio.run(_stop_by_key(login, job))
        if not unconfirmed:
            click.echo(f"The job {job} was stopped.")
    else:
        folder = RunFolder(job)
        asyncio.run(stop_run(folder, login.ssh))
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


async def _stop_by_key(login: SshOptions, key: str) -> list[str]:
    return await stop_by_key(await login.allocation(), key)
