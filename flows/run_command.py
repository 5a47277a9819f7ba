"""Any training command, once for each rank."""

import shlex
from typing import Annotated

from prefect import flow
from prefect_horovod import BadInput, Checkpoints, Job, Progress
from prefect_horovod.tasks import preflight, provision_hosts, train

from forms import LogStorage, SavedCluster, Secrets, Setup, Variables, field, secret_values


@flow(name="run-command")
def run_command(
    cluster: SavedCluster,
    command: Annotated[
        str,
        field(
            "Command",
            "Such as: python train.py --epochs 3. Quotes group words; no shell reads it.",
            pattern=r"\S",
        ),
    ],
    workdir: Annotated[str, field("Working folder", "Where the ranks start.", min_length=1)] = "~",
    setup: Setup = "",
    env: Variables = {},
    secrets: Secrets = [],
    processes: Annotated[int, field("Ranks", "0: one for each slot.", ge=0)] = 0,
    progress: Annotated[
        Progress | None, field("Progress", "How to read the step from the log. None: any output is progress.")
    ] = None,
    checkpoints: Annotated[Checkpoints | None, field("Checkpoints", "How to resume after a failure.")] = None,
    retries: Annotated[
        int | None, field("Retries", "None: 3 if the job can resume, else 0.", ge=0, le=100)
    ] = None,
    hang_timeout: Annotated[
        float, field("Hang timeout", "Seconds without progress. 0: learnt from the job's own rhythm.", ge=0)
    ] = 0,
    log_storage: LogStorage = "",
) -> None:
    """Run a command under mpirun on a cluster, with preflight and recovery."""
    try:
        words = shlex.split(command)
    except ValueError as error:
        raise BadInput(f"the command can't be split into words: {error}") from None
    job = Job(
        words,
        workdir=workdir,
        setup=setup or None,
        env=env,
        secrets=secret_values(secrets),
        processes=processes or None,
        progress=progress,
        checkpoints=checkpoints,
        hang_timeout=hang_timeout or None,
    )
    hosts = provision_hosts(cluster)
    preflight(hosts, job)
    train(hosts, job, retries=retries, log_storage=log_storage or None)
