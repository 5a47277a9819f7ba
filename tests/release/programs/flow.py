"""flow.py FOLDER SSH_CONFIG COMMAND...: a flow that trains and then fails. A second call is its Retry."""

import sys
from pathlib import Path

from prefect import flow, task
from prefect.client.orchestration import get_client
from prefect.filesystems import LocalFileSystem
from prefect.flow_engine import run_flow
from prefect.runtime import flow_run
from prefect.states import AwaitingRetry

from prefect_horovod import Cluster, Job, Policy, Result, SSHSettings
from prefect_horovod.tasks import provision_hosts, train

folder, config, *command = sys.argv[1:]
first_run = Path(folder, "flow-run-id")
is_retry = first_run.exists()
if not is_retry:
    ssh = SSHSettings(config_file=config, passphrase="open sesame")
    Cluster(source="n[1-3]", spares="n4:2", count=2, wait=5, ssh=ssh).save("released")
    LocalFileSystem(basepath=f"{folder}/results").save("released")


@flow(result_storage="local-file-system/released")
def nightly():
    hosts = provision_hosts(Cluster.load("released"))
    result = train(hosts, Job(command), retries=1, run_dir=f"{folder}/run")
    assert isinstance(result, Result), result
    if not is_retry:
        first_run.write_text(flow_run.id)
        keep(result)
        raise RuntimeError("a later step failed")
    return result


@task(persist_result=True, result_storage_key="pickled")
def keep(result):
    """Prefect's default is to pickle it."""
    return result, Policy(retries=7)


if is_retry:
    with get_client(sync_client=True) as client:
        client.set_flow_run_state(first_run.read_text(), AwaitingRetry(), force=True)
        again = client.read_flow_run(first_run.read_text())
    print(run_flow(nightly, flow_run=again).model_dump_json())
else:
    state = nightly(return_state=True)
    assert "a later step failed" in state.message, state
