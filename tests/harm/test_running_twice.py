"""A job that finished is never launched again, and two attempts never write at once."""

import asyncio
import signal

import pytest
from support.command_line import call
from support.rig import KEY, blame

from prefect_horovod import Superseded, TrainingFailed


def finish_unseen(rig, job):
    rig.abandon(job)
    (rig.shared / "finish").touch()
    rig.assert_clean()


def assert_ran_once(rig, result):
    assert (result.status, len(result.attempts), len(rig.pids(0))) == ("succeeded", 1, 1)
    assert [rank.role for rank in result.attempts[0].ranks] == ["finished"] * 2


async def test_a_job_that_finishes_while_an_sshd_is_down_has_succeeded(rig):
    two = rig()
    await two.start(two.job("--log first", hang_timeout=2, host_timeout=4), retries=1, host_wait=1)
    two.cut_ssh("n2")
    assert_ran_once(two, await two.finish())
    assert "we lack the end of the logs from n2" in two.said("warning")[-1]


async def test_with_the_first_hosts_sshd_down_we_wait_to_hear_how_it_ended(rig):
    two = rig()
    await two.start(two.job("--log none", start_timeout=6, host_timeout=1), retries=1)
    two.cut_ssh("n1")
    (two.shared / "finish").touch()
    await two.until(lambda: two.folder.read_result().attempts[0].ranks[1].role == "finished", "rank 1's end")
    await two.for_seconds(7)
    two.box["n1"].start_sshd()
    assert_ran_once(two, await two.task)


async def test_a_run_that_gave_up_on_unseen_hosts_learns_later_that_it_had_finished(rig):
    two = rig()
    job = two.resumable(lease=3, grace=0, host_timeout=1)
    await two.start(job, key=KEY)
    two.cut_ssh("n1", "n2")
    assert (
        "we didn't see how the job ended"
        in (await asyncio.gather(two.finish(), return_exceptions=True))[0].cause.summary
    )
    for host in two.box.hosts:
        host.start_sshd()
    assert_ran_once(two, await two.run(job, key=KEY))


@pytest.mark.parametrize("limit", [{"lease": 3, "grace": 0}, {"deadline": 6}], ids=["lease", "deadline"])
async def test_the_hosts_are_heard_before_any_timer(rig, limit):
    two = rig()
    sleeper = two.spawn(two.job(**limit))
    two.wait_for_steps(2)
    sleeper.send_signal(signal.SIGSTOP)
    (two.shared / "finish").touch()
    await asyncio.sleep(6.5)  # The limits are what this is about.
    sleeper.send_signal(signal.SIGCONT)
    assert sleeper.wait(120) == 0, sleeper.stderr.read()
    assert_ran_once(two, two.folder.read_result())


def test_stopping_a_job_that_has_finished_unseen_records_its_success(rig):
    two = rig()
    finish_unseen(two, two.job())
    assert call("stop", two.folder.path)[0] == "The run has ended: succeeded.\n"
    assert_ran_once(two, two.folder.read_result())


@pytest.mark.parametrize(
    "fate", ["n2 is off", "n1 is off", "both are off", "both restarted, with empty disks"]
)
async def test_what_befalls_the_hosts_afterwards_does_not_undo_it(rig, fate):
    four = rig(4)
    job = four.resumable(host_timeout=1)
    finish_unseen(four, job)
    for host in [host for host in four.box.hosts[:2] if fate.startswith((host.name, "both"))]:
        host.power_off()
        if "restarted" in fate:
            host.power_on()
            host.run("rm -r /tmp/prefect-horovod-*")
    assert_ran_once(four, await four.run(job, spares="n3,n4"))


async def test_a_job_whose_end_left_no_trace_is_not_run_again(rig):
    two = rig()
    finish_unseen(two, two.job())
    for host in two.box.hosts:
        host.run("rm -r /tmp/prefect-horovod-*")
    result = await two.fails(two.job(), retries=3)
    assert (blame(result.cause), len(two.pids(0))) == (("unknown", [], []), 1)
    assert "may have finished" in result.attempts[0].next_step


@pytest.mark.parametrize("connections", ["kept", "dropped"])
async def test_a_launcher_that_wakes_after_another_has_finished_the_job_is_superseded(
    rig, tmp_path, connections
):
    two = rig()
    sleeper = two.spawn(two.job())
    two.wait_for_steps(3)
    sleeper.send_signal(signal.SIGSTOP)
    for host in two.box.hosts if connections == "dropped" else []:
        host.drop_ssh_connections()
    await two.start(two.job(), key=KEY, run_dir=tmp_path / "another-worker")
    await two.until(lambda: two.said("attached"), "the attach")
    (two.shared / "finish").touch()
    await two.task
    sleeper.send_signal(signal.SIGCONT)
    assert b"Superseded" in sleeper.communicate(timeout=120)[1]
    assert len(two.pids(0)) == 1


async def test_so_is_one_that_was_waiting_between_two_attempts(rig, tmp_path):
    two = rig()
    job = two.job("--steps 3 --fault kill:1:2:1,2")
    await two.start(job, step=1, key=KEY, retries=3, backoff=16)
    await two.until(lambda: len(two.said("failed")) == 2, "the wait before the third attempt")
    await two.until(lambda: '"launch":null' in two.box["n1"].run("cat /tmp/*/*/memo").stdout, "its record")
    assert (await two.run(job, key=KEY, run_dir=tmp_path / "another-worker", retries=3)).status == "succeeded"
    with pytest.raises(Superseded):
        await two.task
    assert len(two.pids(0)) == 3


def with_a_writer(rig, job):
    """Each rank first starts a child that goes on writing `ATTEMPT HOST` to one file, out of its reach."""
    write = f"while :; do echo $PREFECT_HOROVOD_ATTEMPT $(hostname) >> {rig.shared}/writes; sleep 0.05; done"
    script = f"setsid sh -c '{write}' >/dev/null 2>&1 & exec \"$@\""
    return job.model_copy(update={"command": ["sh", "-c", script, "sh", *job.command]})


def attempts_in_order(rig):
    return [line.split()[0] for line in (rig.shared / "writes").read_text().splitlines()]


@pytest.mark.parametrize("rerun", ["in its folder", "on another worker", "as a new job"])
async def test_no_rerun_starts_while_old_ranks_may_still_write(rig, tmp_path, rerun):
    three = rig(3)
    job = with_a_writer(three, three.resumable(adopt=True))
    await three.start(job, step=6, key=KEY, retries=0)
    three.cut_ssh("n2")
    three.box["n1"].run(f"kill -9 {three.pids(0)[0]}")
    with pytest.raises(TrainingFailed):
        await three.task

    place = {"run_dir": None if rerun == "in its folder" else tmp_path / "again", "hosts": "n1,n3"}
    key = None if rerun == "as a new job" else KEY
    (three.shared / "finish").touch()
    with pytest.raises(TrainingFailed, match=r"is in use by|can't confirm that the old ranks on n2"):
        await three.run(job, key=key, host_wait=2, **place)
    assert len(three.pids(0)) == 1

    three.box["n2"].start_sshd()
    if key is None:
        await asyncio.to_thread(call, "stop", three.folder.path)
        place["run_dir"] = tmp_path / "at last"
    assert (await three.run(job, key=key, **place)).status == "succeeded"
    three.assert_clean()


async def test_a_host_that_is_cut_off_from_all_but_the_shared_disk_stops_writing_before_the_restart(rig):
    three = rig(3)
    await three.start(with_a_writer(three, three.resumable(host_timeout=1)), step=6, spares="n3")
    three.box["n2"].pull_cable()
    await three.until(lambda: attempts_in_order(three).count("2") > 20, "the second attempt to write")
    assert attempts_in_order(three) == sorted(attempts_in_order(three))


async def test_a_launcher_that_cannot_reach_the_running_job_starts_no_second_one(rig, tmp_path):
    four = rig(4)
    job = four.resumable()
    four.abandon(job)
    with pytest.raises(TrainingFailed, match="an earlier launch of this job"):
        await four.run(job, hosts="n3,n4", key=KEY, run_dir=tmp_path / "elsewhere", retries=0)
    with pytest.raises(TrainingFailed, match="is in use by"):  # Nor has it given the folder away.
        await four.run(four.resumable("--steps 1", adopt=True), hosts="n3,n4", run_dir=tmp_path / "another")
    four.wait_for_steps(3)
    assert len(four.pids(0)) == 1


async def test_a_rerun_that_lacks_run_json_attaches_by_the_hosts_record(rig):
    two = rig()
    two.abandon(two.job())
    (two.folder.path / "run.json").unlink()
    (two.shared / "finish").touch()
    assert_ran_once(two, await two.run(two.job()))
