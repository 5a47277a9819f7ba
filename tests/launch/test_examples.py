"""The PyTorch and mpi4py examples, unchanged, and Horovod for TensorFlow."""

import math
import re
from pathlib import Path

import pytest
from support.environments import built

from prefect_horovod.model.checkpoints import Checkpoints
from prefect_horovod.model.job import Job, Progress
from prefect_horovod.preflight import Checks, Target, run_preflight
from prefect_horovod.remote.pool import ConnectionPool
from prefect_horovod.run import run_job

EXAMPLES = Path(__file__).parents[2] / "examples"
STUCK_ONCE = """
import os, time
import train

def stuck_loader(step, device, next_batch=train.next_batch):
    if (os.environ["PREFECT_HOROVOD_ATTEMPT"], os.environ["RANK"], step) == ("1", "1", 35):
        time.sleep(3600)
    return next_batch(step, device)

train.next_batch = stuck_loader
train.main()
"""


def logs(result):
    return [Path(result.run_dir, rank.log).read_text() for rank in result.attempts[-1].ranks]


async def test_ddp_with_gloo_names_a_stuck_rank_and_resumes(sandbox, allocate, launcher, tmp_path):
    box = sandbox(2, shared=True, interfaces={"n2": "ens5"})
    for host in box.hosts:
        host.add_docker_bridge()
        host.write("/etc/hosts", f"127.0.0.1 localhost\n127.0.1.1 {host.name}\n")  # As Debian installs it.
    box.write(box.shared / "stuck_once.py", STUCK_ONCE)
    box.copy(EXAMPLES / "pytorch/train.py", box.shared / "train.py")
    options = ["--steps", "60", "--save-every", "30", "--checkpoints", "saved"]
    job = Job(
        [str(built("pytorch") / "bin/python"), "stuck_once.py", *options],
        workdir=str(box.shared),
        progress=Progress(pattern=r"step (?P<step>\d+) loss (?P<loss>\S+)"),
        checkpoints=Checkpoints(folder="saved", pattern="model-{step}.pt", resume=["--resume", "{path}"]),
        launcher=launcher,
        hang_timeout=4,
        deadline=200,
    )
    result = await run_job(allocate(box, "n1,n2"), job, tmp_path, checks=None)

    first, second = result.attempts
    assert (first.cause.category, first.cause.hosts, first.cause.ranks) == ("hang", ["n2"], [1])
    assert "stuck_loader" in first.cause.summary
    assert (second.resumed_from, second.last_step) == (30, 60)
    assert second.losses[-1][1] < first.losses[0][1] / 5
    endings = [re.search(r"rank (\d) of 2: the weights add up to (\S+)", log) for log in logs(result)]
    assert [ending[1] for ending in endings] == ["0", "1"]
    assert endings[0][2] == endings[1][2]


async def test_the_mpi4py_example(sandbox, allocate, mpi_python, tmp_path):
    job = Job([mpi_python, "pi.py", "--steps", "5"], upload=str(EXAMPLES / "mpi4py"), deadline=90)
    first, second = logs(await run_job(allocate(sandbox(2), "n1,n2"), job, tmp_path, checks=None))
    assert "rank 1 of 2 on n2" in second
    assert float(first.split()[-1]) == pytest.approx(math.pi, abs=0.02)


@pytest.mark.parametrize(
    ("part", "stack", "method"),
    [
        pytest.param("tensorflow", "horovod.tensorflow", "mpi", marks=pytest.mark.extended),
        ("pytorch", "torch", "mpi"),
        ("pytorch", "torch", "direct"),
    ],
)
async def test_preflights_allreduce_uses_the_framework_that_is_there(sandbox, allocate, part, stack, method):
    box = sandbox(2)
    box.write("train.py", f"import {stack}\n")
    job = Job([str(built(part) / "bin/python"), "train.py"], launcher=method)
    async with ConnectionPool(box.ssh) as pool:
        report = await run_preflight(Target(pool, allocate(box, "n1,n2"), job, Checks()))
    assert report.ok, report.cause
    [collective] = [outcome for outcome in report.outcomes if outcome.check == "collective"]
    assert collective.status == "passed" and stack in collective.note


async def test_preflight_passes_a_healthy_cluster_with_each_mpi(mpi, sandbox, allocate):
    box = sandbox(2)
    async with ConnectionPool(box.ssh) as pool:
        report = await run_preflight(Target(pool, allocate(box, "n1,n2"), mpi.job(), Checks()))
    assert [finding for finding in report.findings if finding.category == "toolchain"] == []
    assert {outcome.check: outcome.status for outcome in report.outcomes}["collective"] == "passed"
