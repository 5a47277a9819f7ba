"""Runs one attempt, by the release's own import paths: launcher.py RUN_DIR KEY SSH_CONFIG JOB_AS_JSON"""

import asyncio
import sys

import prefect_horovod.records.errors
from prefect_horovod.records.events import Event, Observer
from prefect_horovod.records.result import Result
from prefect_horovod.records.run_folder import RunFolder

from prefect_horovod import Job, SSHSettings, provision
from prefect_horovod.recover import Policy, run_job


class Printer(Observer):
    def event(self, event: Event):
        print(event.kind)


async def main(run_dir, key, config, settings):
    hosts = await provision("n1,n2", ssh=SSHSettings(config_file=config))
    job = Job.model_validate_json(settings)
    try:
        result = await run_job(
            hosts, job, run_dir, key=key, policy=Policy(retries=0), checks=None, observer=Printer()
        )
    except prefect_horovod.records.errors.TrainingFailed as failure:
        result = failure.result
    assert isinstance(result, Result)
    assert RunFolder(run_dir).read_result().status == result.status
    print(result.status)


asyncio.run(main(*sys.argv[1:]))
