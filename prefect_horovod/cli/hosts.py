"""`prefect-horovod hosts`: show how a host list is read."""

import json

import click

from prefect_horovod.hosts import read_hosts
from prefect_horovod.model.host import Host


# An unknown option is taken as the SPEC, so that a name that starts with '-' is refused as that.
@click.command(context_settings={"ignore_unknown_options": True})
@click.argument("spec")
@click.option("--json", "as_json", is_flag=True, help="Print the names and slots as JSON.")
def hosts(spec: str, as_json: bool) -> None:
    """Show the hosts in SPEC, without connecting to them.

    SPEC is an inline list such as 'gpu[01-16]:8', a file's path, or 'auto' for the scheduler's environment.
    """
    listed = read_hosts(spec)
    if as_json:
        click.echo(json.dumps([{"name": host.name, "slots": host.slots} for host in listed]))
    else:
        click.echo(_table(listed))


def _table(listed: list[Host]) -> str:
    columns = [["HOST", *(h.name for h in listed)], ["SLOTS", *(str(h.slots or "auto") for h in listed)]]
    for title, values in (("USER", [h.user for h in listed]), ("PORT", [h.port for h in listed])):
        if any(values):
            columns.append([title, *(str(value or "-") for value in values)])
    widths = [max(map(len, column)) for column in columns]
    rows = zip(*columns, strict=True)
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
