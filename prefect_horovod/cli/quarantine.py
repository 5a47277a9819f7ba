"""`prefect-horovod quarantine`: the machines that are kept out of runs."""

import click

from prefect_horovod.model.errors import BadInput
from prefect_horovod.report.text import one_line
from prefect_horovod.run.quarantine import QuarantineFolder


@click.command()
@click.option("--release", metavar="HOST", help="Let this host, or the machine of this identity, run again.")
def quarantine(release: str | None) -> None:
    """List the hosts in quarantine: this machine's records, and those of the configured Prefect API."""
    from prefect_horovod.prefect_api import errors_explained
    from prefect_horovod.tasks import stores

    chosen = stores.quarantine()
    kept = [chosen] if isinstance(chosen, QuarantineFolder) else [QuarantineFolder(), chosen]
    with errors_explained():
        found = [(store, record) for store in kept for record in store.records() if record.holds]
        if release is None:
            lines = [
                f"{r.host} ({r.identity}) until {r.until:%Y-%m-%d %H:%M} UTC: {r.reason}" for _, r in found
            ]
            return click.echo("\n".join(map(one_line, lines)) or "No host is in quarantine.")
        matching = [(store, record) for store, record in found if release in (record.host, record.identity)]
        if not matching:
            raise BadInput(f"{release[:80]!r} is not in quarantine")
        for store, record in matching:
            store.release(record)
            click.echo(f"Released {record.host} ({record.identity}).")
