"""A stop reaches the training process first, completes without a launcher, and is recorded only when true."""

import asyncio
import json
import shutil
import signal

import pytest
from support.command_line import call, start, where
from support.environments import built
from support.rig import KEY

from prefect_horovod import Checks, Job
from prefect_horovod.testing import wait_until

SAVES_ON_SIGTERM = """
import os, pathlib, signal, sys, time, torch

folder, stopping = pathlib.Path(sys.argv[1]), []
signal.signal(signal.SIGTERM, lambda *_: stopping.append(True))
batches = iter(torch.utils.data.DataLoader(range(10**9), num_workers=2))
next(batches)
(folder / "step").write_text("3")
while not stopping:
    time.sleep(0.05)
for _ in range(20):
    print("saving", next(batches))
    time.sleep(0.05)
(folder / "last-checkpoint").touch()
"""


async def cancel(rig):
    rig.task.cancel()
    await asyncio.gather(rig.task, return_exceptions=True)
    return rig.folder.read_result()


@pytest.mark.parametrize(
    "script",
    [
        'exec "$@"',
        '"$@" 2>&1 | tee log; touch $HOME/went-on',
        'trap "kill 0" TERM; "$@" & wait',
    ],
    ids=["alone", "piped-in-a-script", "under-a-trap"],
)
async def test_a_pytorch_job_with_loader_workers_saves_its_last_checkpoint(rig, script):
    one = rig(1)
    command = [str(built("pytorch") / "bin/python"), "-c", SAVES_ON_SIGTERM, str(one.shared)]
    await one.start(Job(["bash", "-c", script, "bash", *command], grace=15), hosts="n1")
    assert (await cancel(one)).status == "cancelled"
    assert (one.shared / "last-checkpoint").exists(), one.log(0)
    assert one.log(0).count(b"saving") == 20
    assert "went-on" not in one.box["n1"].run("ls").stdout
    one.assert_clean()


async def test_workers_get_their_own_sigterm_once_the_training_process_has_ended(rig):
    one = rig(1)
    worker = "trap 'echo worker >> order; exit' TERM; echo 3 > new; mv new step; while sleep 0.05; do :; done"
    script = """
import os, signal, subprocess, sys, time
signal.signal(signal.SIGTERM, lambda *_: (os.system("sleep 1; echo trainer >> order"), sys.exit()))
subprocess.Popen(["sh", "-c", sys.argv[1]])
time.sleep(3600)
"""
    await one.start(Job(["python3", "-c", script, worker], workdir=str(one.shared), grace=15), hosts="n1")
    await cancel(one)
    assert (one.shared / "order").read_text().split() == ["trainer", "worker"]


def test_stop_takes_ssh_options_says_when_it_failed_and_can_be_repeated(rig, tmp_path):
    two = rig()
    two.abandon(two.resumable())
    two.cut_ssh("n1", "n2")
    assert "wasn't stopped" in call("stop", two.folder.path, status=1)[0]
    assert two.folder.read_result().status == "running"
    two.wait_for_steps(3)

    for host in two.box.hosts:
        host.start_sshd()
    config = shutil.move(two.box.ssh.config_file, tmp_path / "moved")
    assert call("stop", "--ssh-config", config, two.folder.path)[0] == "The run has ended: cancelled.\n"
    two.assert_clean()


@pytest.mark.parametrize("by", ["folder", "key"])
async def test_a_stop_without_a_launcher_frees_the_checkpoint_folder(rig, tmp_path, by):
    two = rig()
    two.abandon(two.resumable())
    call("stop", *([two.folder.path] if by == "folder" else [*where(two.box), KEY]))
    (two.shared / "finish").touch()
    assert (await two.run(two.resumable(adopt=True), run_dir=tmp_path / "next")).status == "succeeded"


@pytest.mark.parametrize("by", ["key", "lease"])
def test_a_host_whose_rank_ends_at_once_does_not_cut_anothers_grace_short(rig, by):
    two = rig()
    script = """
import os, pathlib, signal, sys, time
if os.environ["RANK"] == "0":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(os.system("sleep 4; touch last-checkpoint")))
    pathlib.Path("new").write_text("5")
    os.rename("new", "step")
time.sleep(3600)
"""
    two.abandon(
        Job(["python3", "-c", script], workdir=str(two.shared), grace=7, lease=600 if by == "key" else 2)
    )
    if by == "key":
        call("stop", *where(two.box), KEY)
    two.assert_clean()
    assert (two.shared / "last-checkpoint").exists()


async def test_a_stop_by_key_between_two_attempts_holds(rig):
    two = rig()
    await two.start(two.job("--fault kill:1:4"), key=KEY, retries=3, backoff=60)
    await two.until(lambda: len(two.said("failed")) == 2, "the wait before the third attempt")
    assert "was stopped" in (await asyncio.to_thread(call, "stop", *where(two.box), KEY))[0]
    result = await two.fails()
    assert (result.status, len(two.pids(0))) == ("cancelled", 2)
    (two.shared / "finish").touch()
    assert (await two.run(two.job("--fault kill:1:4"), key=KEY)).status == "succeeded"


@pytest.mark.parametrize("agents", ["live", "are killed too"])
async def test_a_stop_completes_when_its_launcher_is_killed_in_the_grace(rig, agents):
    two = rig()
    job = two.job("--fault save-on-term:0:1 --fault stubborn:1:1", grace=4)
    launcher = two.spawn(job)
    two.wait_for_steps(3)
    launcher.send_signal(signal.SIGINT)
    wait_until((two.shared / "last-words.0").exists)
    launcher.kill()
    for host in two.box.hosts if agents != "live" else []:
        agent = json.loads(host.run("head -n 1 /tmp/prefect-horovod-*/*/claim").stdout[8:])["agent"]
        host.run(f"kill -9 {agent}", check=False)
    two.assert_clean()
    result = await two.fails(job, retries=3)
    assert (result.status, len(two.pids(0))) == ("cancelled", 1)


async def test_an_agent_that_was_stopped_is_not_left_behind(rig):
    two = rig()
    await two.start(two.job())
    host = two.box["n2"]
    agent = min(each.pid for each in host.processes() if "-ISc" in each.argv)
    host.run(f"kill -STOP {agent}")
    await two.until(lambda: all(each.pid != agent for each in host.processes()), "its end")
    assert len((await two.finish()).attempts) == 1


async def test_a_trial_launch_that_was_left_behind_refuses_no_rerun(rig):
    two = rig()
    for host in two.box.hosts:
        host.write("slow/sitecustomize.py", "import os, time\nif 'RANK' in os.environ: time.sleep(3600)")
    places = [*where(two.box), "--workdir", "~", "-x", "PYTHONPATH=slow"]
    checker = start("check", *places, "--", *two.command())
    wait_until(lambda: any(each.argv[0].endswith("orted") for each in two.box["n2"].processes()), 120)
    checker.kill()
    checker.communicate()
    wait_until(lambda: " running on" in call("status", *where(two.box))[0])
    assert (await two.run(two.job("--steps 1"), checks=Checks(skip=["collective"]))).status == "succeeded"
    two.assert_clean()
