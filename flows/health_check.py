"""Preflight on a schedule, so that a broken host is found before a job needs it."""

from typing import Any

from prefect import flow
from prefect.states import State
from prefect_horovod import Job, PreflightFailed
from prefect_horovod.tasks import preflight, provision_hosts

from forms import Python, SavedCluster, Setup
from overlap import skipped


@flow(name="check-cluster")
def check_cluster(cluster: SavedCluster, python: Python = "python3", setup: Setup = "") -> State[Any] | None:
    """Check a cluster's hosts and its spares. Hosts that are training are left alone."""
    hosts = provision_hosts(cluster)
    with_spares = hosts.model_copy(update={"hosts": [*hosts.hosts, *hosts.spares], "spares": []})
    try:
        preflight(with_spares, Job([python], name="health", setup=setup or None), fresh=True)
    except PreflightFailed as failure:
        findings = failure.result.findings if failure.result else []
        if {finding.check for finding in findings if finding.severity == "error"} != {"busy"}:
            raise
        return skipped(f"Nothing is wrong that shows while a job runs. {failure.cause.summary}")
    return None
