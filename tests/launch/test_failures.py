"""Under each MPI a fault gets the same diagnosis, and the job leaves nothing behind."""

import asyncio
import os
import signal
import subprocess

import pytest

from prefect_horovod.model.errors import TrainingFailed
from prefect_horovod.run import run_job
from prefect_horovod.testing import wait_until

HOSTS = "n1:1,n2:1,n3:1"
LITTER = "find /dev/shm /tmp -mindepth 1 -not -path '/tmp/prefect-horovod-0*'; ipcs -m | grep ^0x; true"


@pytest.fixture(scope="module")
def hosts(module_sandbox):
    return module_sandbox(3)


@pytest.fixture
def box(hosts):
    yield hosts
    for host in hosts.hosts:
        host.power_on()
        wait_until(lambda host=host: not host.processes(), what=f"{host.name} to be idle")
        assert host.run(LITTER).stdout == ""


@pytest.fixture
def start(mpi, box, allocate, tmp_path):
    def start(fault, rank=1, hosts=HOSTS, **settings):
        job = mpi.job(fault, str(rank), grace=1, **settings)
        return asyncio.ensure_future(run_job(allocate(box, hosts), job, tmp_path, checks=None))

    return start


async def failure_of(run):
    with pytest.raises(TrainingFailed) as raised:
        await run
    [attempt] = raised.value.result.attempts
    cause = raised.value.cause
    return (cause.category, cause.hosts, cause.ranks), attempt


async def until_training(folder):
    def is_training():
        return any("step 3" in log.read_text() for log in folder.rglob("rank-0.log"))

    await asyncio.to_thread(wait_until, is_training, 90, "the job to train")


async def test_a_killed_rank(start):
    blamed, attempt = await failure_of(start("killed", hosts="n1:1,n2:2"))
    assert blamed == ("crash", ["n2"], [1])
    assert [rank.role == "culprit" for rank in attempt.ranks] == [False, True, False]
    assert attempt.ranks[1].signal == "SIGKILL"
    assert attempt.unconfirmed_hosts == []


async def test_an_exception_after_which_the_rank_waits_in_mpi_finalize(start):
    blamed, attempt = await failure_of(start("exception"))
    assert blamed == ("user_code", ["n2"], [1])
    assert "ValueError: a bad batch" in attempt.cause.summary


async def test_a_stuck_rank(start):
    blamed, attempt = await failure_of(start("stuck", 2, hang_timeout=2))
    assert blamed == ("hang", ["n3"], [2])
    assert "next_batch" in attempt.cause.summary


async def test_a_rank_that_leaves_early_with_status_0(start):
    blamed, attempt = await failure_of(start("early_exit", hang_timeout=2))
    assert blamed == ("crash", ["n2"], [1])
    assert attempt.ranks[1].exit_code == 0


async def test_a_lost_host(start, box, tmp_path):
    run = start("none", host_timeout=1)
    await until_training(tmp_path)
    box["n2"].power_off()
    blamed, attempt = await failure_of(run)
    assert blamed[:2] == ("host_lost", ["n2"])
    assert attempt.unconfirmed_hosts == ["n2"]
    box["n2"].power_on()
    box["n2"].run("rm -rf /tmp/*")


@pytest.mark.parametrize("mpi", ["mpich"], indirect=True)
async def test_other_jobs_shared_memory_is_left_alone(start, box, tmp_path):
    host = box["n1"]
    host.run("touch -d '1 minute ago' /dev/shm/mpich_shm_older")
    run = start("none", hosts="n1")
    await until_training(tmp_path)
    host.write("/dev/shm/mpich_shm_mapped", "x")
    hold = "import mmap, time; m = mmap.mmap(0, 1, prot=mmap.PROT_READ); print(flush=True); time.sleep(99)"
    with host.start(f"exec python3 -c '{hold}' </dev/shm/mpich_shm_mapped", stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        run.cancel()
        await asyncio.wait([run])
        left = host.run("ls /dev/shm; rm /dev/shm/*").stdout.split()
        os.killpg(other.pid, signal.SIGKILL)
    assert left == ["mpich_shm_mapped", "mpich_shm_older"]
