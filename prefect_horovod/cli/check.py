"""`prefect-horovod check`: preflight by itself."""

import asyncio
import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import click

from prefect_horovod.cli import FAILED
from prefect_horovod.cli.options import COMMAND_FOLLOWS, JobOptions, where_options
from prefect_horovod.hosts import Allocation
from prefect_horovod.model.cause import Finding
from prefect_horovod.model.errors import Failure
from prefect_horovod.model.job import Job
from prefect_horovod.preflight import Checks, OnProgress, Report, run_preflight
from prefect_horovod.preflight.findings import from_cause
from prefect_horovod.remote.pool import ConnectionPool, ask_all


@click.command(context_settings=COMMAND_FOLLOWS)
@where_options
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
@click.argument("command", nargs=-1, type=click.UNPROCESSED)
@click.pass_context
def check(context: click.Context, where: JobOptions, as_json: bool, command: Sequence[str]) -> None:
    """Find what would hang or fail COMMAND on these hosts, without running it.

    Without a COMMAND, it checks the python3 on the ranks' PATH.
    """
    job, checks = where.job(command or ["python3"]), where.checks
    with _live_progress() as on_progress:
        report = asyncio.run(_check(where, job, checks, on_progress))
    if as_json:
        click.echo(json.dumps({"ok": report.ok, **report.model_dump(mode="json", exclude={"cache_key"})}))
    else:
        from prefect_horovod.cli.check_view import print_report

        print_report(report)
    context.exit(0 if report.ok else FAILED)


async def _check(where: JobOptions, job: Job, checks: Checks, on_progress: OnProgress | None) -> Report:
    try:
        allocation = await where.allocation()
    except Failure as failure:
        return Report(findings=[from_cause("hosts", failure.cause)])
    async with ConnectionPool(allocation.ssh) as pool:
        problems = await _upload(pool, allocation, job) if job.upload else []
        report = await run_preflight(pool, allocation, job, checks, on_progress=on_progress)
    report.findings[:0] = problems
    return report


async def _upload(pool: ConnectionPool, allocation: Allocation, job: Job) -> list[Finding]:
    """Not while another job runs, whose code it might change. Preflight reports that, and failed log-ins."""
    from prefect_horovod.remote.upload import upload

    connections = list((await pool.connect(allocation.hosts)).values.values())
    jobs = (await ask_all(connections, lambda connection: connection.call("custody.jobs"))).values
    if not job.share_hosts and any(other["live"] for own in jobs.values() for other in own):
        return []
    try:
        await upload(connections, job)
    except Failure as failure:
        return [from_cause("upload", failure.cause)]
    return []


@contextmanager
def _live_progress() -> Iterator[OnProgress | None]:
    if not sys.stderr.isatty():
        yield None
        return
    from rich.console import Console

    with Console(stderr=True).status("Reading the hosts") as status:
        yield lambda doing, done, total: status.update(f"{doing}: {done} of {total}" if total else doing)
