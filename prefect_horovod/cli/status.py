"""`prefect-horovod status`: how a run stands, or which jobs are on some hosts."""

import asyncio
import json
from typing import Any

import click
from rich.console import Console

from prefect_horovod.cli.options import SshOptions, ssh_options
from prefect_horovod.model.errors import BadInput
from prefect_horovod.model.folding import fold_hosts
from prefect_horovod.model.run_folder import RunFolder
from prefect_horovod.report.terminal import print_result
from prefect_horovod.report.text import one_line
from prefect_horovod.run.api import jobs_on


@click.command()
@ssh_options
@click.option("--json", "as_json", is_flag=True, help="Print it as JSON.")
@click.argument("run_dir", required=False)
def status(login: SshOptions, run_dir: str | None, as_json: bool) -> None:
    """Show how the run in RUN_DIR stands, or with --hosts, which of your jobs are on them."""
    if login.names_hosts == (run_dir is not None):
        raise BadInput("give either a run folder or --hosts")
    if run_dir is None:
        jobs = asyncio.run(_jobs_on_hosts(login))
        click.echo(json.dumps(jobs, indent=2) if as_json else "\n".join(map(_line, jobs)) or "No jobs.")
        return
    folder = RunFolder(run_dir)
    result = folder.read_result()
    if as_json:
        click.echo(result.model_dump_json(indent=2))
    else:
        print_result(result, folder, Console())
    if result.status == "running" and not folder.has_launcher():
        advice = "Run the same command again to attach, or `prefect-horovod stop` to end it."
        click.echo(f"Its launcher is gone, so this is what it last saw. {advice}", err=as_json)


async def _jobs_on_hosts(login: SshOptions) -> list[dict[str, Any]]:
    allocation = await login.allocation()
    listed, failures = await jobs_on(allocation.hosts, allocation.ssh)
    for cause in failures:
        click.echo(cause.summary, err=True)
    jobs: dict[str, dict[str, Any]] = {}
    for host, held in listed.items():
        for job in held:
            entry = jobs.setdefault(job.key, {"key": job.key, "label": job.label, "live": False, "hosts": []})
            entry["hosts"].append(host)
            entry["live"] |= job.live
    return list(jobs.values())


def _line(job: dict[str, Any]) -> str:
    state = "running" if job["live"] else "ended, not collected"
    return one_line(f"{job['key']} {state} on {fold_hosts(job['hosts'])}: {job['label']}", 2000)
