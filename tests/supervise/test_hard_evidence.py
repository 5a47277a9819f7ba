"""Endings that don't wait for a timeout."""

import pytest
from support.rig import STEP_AND_LOSS, blame

from prefect_horovod import Job, Progress


@pytest.mark.parametrize(
    ("fault", "category", "words"),
    [
        ("kill", "crash", "SIGKILL"),
        ("stop", "hang", "stopped"),
        ("raise", "user_code", "ValueError: a bad batch"),
        ("exit", "user_code", "status 3"),
    ],
)
async def test_a_failed_rank_ends_the_attempt_and_is_named(rig, fault, category, words):
    two = rig()
    result = await two.fails(two.job(f"--fault {fault}:1:3"))
    assert blame(result.cause) == (category, [1], ["n2"])
    assert words in result.cause.summary
    (attempt,) = result.attempts
    # As under Gloo, a rank without MPI fails when its peer has gone, unless we have stopped it by then.
    bystander = {"stopped", "failed_after"} if two.launcher == "direct" else {"stopped"}
    assert (attempt.ranks[0].role in bystander, attempt.ranks[1].role) == (True, "culprit")
    assert attempt.unconfirmed_hosts == []
    assert [host.run("find /tmp /dev/shm -mindepth 1").stdout for host in two.box.hosts] == ["", ""]


@pytest.mark.mpi_only
@pytest.mark.parametrize(("program", "host"), [("mpirun", "n1"), ("orted", "n2")])
async def test_the_death_of_mpirun_or_a_daemon_blames_no_rank(rig, program, host):
    two = rig()
    await two.start(two.job())
    (victim,) = [each for each in two.box[host].processes() if each.argv[0].endswith(program)]
    two.box[host].run(f"kill -9 {victim.pid}")
    result = await two.fails()
    assert (result.cause.category, result.cause.ranks) == ("crash", [])
    assert ("mpirun" if program == "mpirun" else "daemon on n2") in result.cause.summary


async def test_a_missing_program_is_the_toolchains_fault(rig):
    result = await rig().fails(Job(["no-such-program"]))
    assert result.cause.category == "toolchain"
    assert [rank.exit_code for rank in result.attempts[0].ranks] == [127, 127]


async def test_a_traceback_or_an_early_finish_ends_nothing(rig):
    script = """
import os, time, traceback
try:
    raise MemoryError("CUDA out of memory")
except MemoryError:
    traceback.print_exc()
for _ in range(40 if os.environ["RANK"] == "0" else 0):
    print("saving")
    time.sleep(0.1)
"""
    result = await rig().run(Job(["python3", "-c", script]))
    assert [(rank.exit_code, rank.role) for rank in result.attempts[0].ranks] == [(0, "finished")] * 2


async def test_a_job_that_a_scheduler_suspends_as_a_whole_goes_on_afterwards(rig):
    two = rig()
    await two.start(two.job("--fault stop:all:4"))

    def paused():
        attempt = two.folder.read_result().attempts[0]
        return all(rank.duration and rank.duration > attempt.timing.training + 6 for rank in attempt.ranks)

    await two.until(paused, "the ranks to have been stopped for a while")
    for rank, host in enumerate(two.box.hosts):
        host.run(f"kill -CONT {two.pids(rank)[0]}")
    await two.steps_go_on(3)
    assert (await two.finish()).status == "succeeded"


async def test_a_nan_loss_ends_the_job_if_the_user_asks(rig):
    two = rig()
    progress = Progress(pattern=STEP_AND_LOSS, stop_on_nan=True)
    result = await two.fails(two.job("--fault nan:0:4", progress=progress), retries=3)
    assert (result.cause.category, len(result.attempts)) == ("diverged", 1)
    assert result.attempts[0].losses[0] == (1, 2.0)


async def test_the_deadline_ends_a_healthy_job(rig):
    two = rig()
    result = await two.fails(two.job(deadline=2), retries=3)
    assert (blame(result.cause), len(result.attempts)) == (("timeout", [], []), 1)
