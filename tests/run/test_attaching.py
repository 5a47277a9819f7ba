"""The job outlives its launcher."""

import asyncio
import random
import time

import pytest
from support.rig import KEY, blame

from prefect_horovod import BadInput
from prefect_horovod.testing import wait_until


@pytest.mark.parametrize("folder", ["run", "another-worker"])
async def test_a_rerun_attaches_to_the_same_processes_with_no_line_lost_or_doubled(rig, folder):
    two = rig()
    two.abandon(two.job())
    two.wait_for_steps(5)
    two.folder = type(two.folder)(two.folder.path.with_name(folder))
    await two.start(two.job(), key=KEY)
    await two.until(lambda: two.said("attached"), "the attach")
    await two.steps_go_on(3)
    assert len((await two.finish()).attempts) == len(two.pids(1)) == 1
    two.assert_whole_log(0)
    two.assert_whole_log(1)


async def test_a_job_that_finished_unseen_leaves_no_process_and_is_collected(rig):
    two = rig()
    two.abandon(two.job())
    (two.shared / "finish").touch()
    two.assert_clean()
    with pytest.raises(BadInput, match="another command"):
        await two.run(two.job("--steps 3"))
    result = await two.run(two.job())
    assert [(rank.exit_code, rank.role) for rank in result.attempts[0].ranks] == [(0, "finished")] * 2
    two.assert_whole_log(1)
    assert [host.run("ls /tmp").stdout for host in two.box.hosts] == ["", ""]


async def test_a_rank_that_failed_unseen_is_still_the_culprit(rig):
    two = rig()
    job = two.job("--fault wait:1:6 --fault raise:1:7")
    two.abandon(job)
    (two.shared / "go-on").touch()
    wait_until(lambda: "ValueError" in two.box["n2"].run("grep -rsh ValueError /tmp", check=False).stdout)
    assert blame((await two.fails(job)).cause) == ("user_code", [1], ["n2"])


async def test_with_no_rerun_the_hosts_are_clean_when_the_lease_ends(rig):
    two = rig()
    job = two.job("--fault stubborn:1:1", lease=3, grace=1)
    two.abandon(job)
    two.assert_clean()
    assert "lease" in (await two.fails(job)).cause.summary


async def test_a_launcher_that_is_taken_over_leaves_the_job_alone(rig):
    two = rig()
    first = two.spawn(two.job())
    two.wait_for_steps(5)
    await two.start(two.job())
    _, said = await asyncio.to_thread(first.communicate, timeout=120)
    assert b"Superseded" in said
    await two.steps_go_on(3)
    assert len((await two.finish()).attempts) == 1
    two.assert_whole_log(0)


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.extended) for n in range(1, 20))])
async def test_kills_at_random_moments_leave_a_record_that_parses_and_clean_hosts(rig, seed):
    two, chance = rig(), random.Random(seed)
    job = two.resumable()
    launcher = two.spawn(job)
    for victim in chance.sample(["launcher", "agent", "mpirun"] * 2, 6):
        time.sleep(chance.uniform(0, 1.5))
        assert launcher.poll() is None, launcher.stderr.read()
        if victim == "launcher":
            launcher.kill()
            launcher.wait()
            assert (found := two.folder.find_result()) is None or found.status == "running"
            launcher = two.spawn(job)
            continue
        host = two.box["n1"] if victim == "mpirun" else chance.choice(two.box.hosts)
        for process in host.processes():
            if process.argv[0].endswith("mpirun") if victim == "mpirun" else "-ISc" in process.argv:
                host.run(f"kill -9 {process.pid}", check=False)
    (two.shared / "finish").touch()
    assert launcher.wait(120) == 0, launcher.stderr.read()
    assert two.folder.read_result().status == "succeeded"
    two.assert_clean()
