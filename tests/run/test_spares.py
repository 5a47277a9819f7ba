import pytest
from support.rig import blame

from prefect_horovod import Checks, TrainingFailed
from prefect_horovod.hosts import HostFile
from prefect_horovod.run.quarantine import QuarantineFolder

QUICK = Checks(skip=["collective"])


def hosts_used(result):
    return [",".join(attempt.hosts) for attempt in result.attempts]


def has_a_rank(host):
    return any("trainer.py" in process.argv for process in host.processes())


async def restarted(rig):
    await rig.until(lambda: len(rig.pids(0)) == 2, "the restart")
    await rig.steps_go_on(3)


async def test_a_host_that_is_cut_off_is_replaced_and_swept_when_it_is_back(rig):
    three = rig(3)
    await three.start(three.resumable(host_timeout=2), step=6, spares="n3", checks=QUICK)
    three.box["n2"].pull_cable()
    await restarted(three)
    assert has_a_rank(three.box["n2"])
    three.box["n2"].plug_cable()
    await three.until(lambda: not has_a_rank(three.box["n2"]), "the sweep")
    await three.until(lambda: three.said("notice"), "the news of it")
    await three.until(lambda: len(three.box["n2"].processes()) == 1, "only the new agent to be left")
    assert hosts_used(await three.finish()) == ["n1,n2", "n1,n3"]
    assert QuarantineFolder().records() == []


async def test_with_no_spare_it_waits_for_the_host(rig):
    two = rig()
    await two.start(two.resumable(host_timeout=2), step=6)
    two.box["n2"].power_off()
    await two.until(lambda: any("Waiting up to 600 s" in line for line in two.said("warning")), "the wait")
    two.box["n2"].power_on()
    await restarted(two)
    assert hosts_used(await two.finish()) == ["n1,n2"] * 2


async def test_the_wait_has_a_limit(rig):
    two = rig()
    await two.start(two.resumable(host_timeout=1), host_wait=1)
    two.box["n2"].power_off()
    result = await two.fails()
    assert blame(result.cause) == ("host_lost", [1], ["n2"])
    assert "no spare" in result.attempts[0].next_step


async def test_with_no_spare_the_source_is_asked_again(rig, tmp_path):
    three, listed = rig(3), tmp_path / "hosts"
    listed.write_text("n1\nn2\n")
    await three.start(three.resumable(host_timeout=1), hosts=HostFile(path=str(listed)))
    listed.write_text("n1\nn3\n")
    three.box["n2"].power_off()
    await restarted(three)
    assert hosts_used(await three.finish()) == ["n1,n2", "n1,n3"]


async def test_nothing_is_relaunched_while_old_ranks_may_still_run(rig):
    three = rig(3)
    await three.start(three.resumable(), spares="n3")
    three.box["n2"].stop_sshd()
    three.box["n2"].drop_ssh_connections()
    three.box["n1"].run(f"kill -9 {three.pids(0)[0]}")
    await three.until(lambda: any("Waiting up to" in line for line in three.said("warning")), "the wait")
    assert len(three.folder.read_result().attempts) == 1
    three.box["n2"].start_sshd()
    await restarted(three)
    assert (await three.finish()).attempts[0].unconfirmed_hosts == ["n2"]


async def test_a_culprit_twice_is_swapped_but_not_again_when_the_fault_follows_its_rank(rig):
    four = rig(4)
    result = await four.fails(four.resumable("--fault kill:1:1"), spares="n3,n4", retries=4)
    assert hosts_used(result) == ["n1,n2"] * 2 + ["n1,n3"] * 3
    assert "the data or the script" in result.attempts[2].next_step
    assert QuarantineFolder().records() == []


async def test_a_spare_is_checked_and_takes_over_the_same_ranks(rig):
    four = rig(4)
    four.box["n3"].run("rm trainer.py")
    job = four.resumable("--steps 2 --fault gpu:n1:1")
    result = await four.run(job, hosts="n1:2,n2:1", spares="n3:4,n4:4", checks=QUICK)
    assert [rank.host for rank in result.attempts[1].ranks] == ["n4", "n4", "n2"]
    assert "The spare n3 can't be used" in four.said("warning")[0]


async def test_a_host_that_fails_preflight_gives_way_to_a_spare_and_we_say_why(rig):
    three = rig(3)
    three.box["n2"].stop_sshd()
    assert hosts_used(await three.run(three.job("--steps 1"), spares="n3", checks=QUICK)) == ["n1,n3"]
    assert three.said("replaced")[0].startswith("n3 takes the place of n2 (ssh: ")


async def test_a_quarantine_follows_the_machine_into_later_runs_until_it_is_released(rig, tmp_path):
    three, fine = rig(3), "--steps 1"
    await three.fails(three.job("--fault gpu:n2:1"))
    (record,) = QuarantineFolder().records()
    assert (record.host, "ECC" in record.reason) == ("n2", True)

    by_address = f"n1,{three.box['n2'].address}"
    with pytest.raises(TrainingFailed, match="is in quarantine"):
        await three.run(three.job(fine), hosts=by_address, run_dir=tmp_path / "refused")
    assert hosts_used(await three.run(three.job(fine), spares="n3", run_dir=tmp_path / "spared")) == ["n1,n3"]

    QuarantineFolder().add(record.model_copy(update={"until": record.since}))
    assert hosts_used(await three.run(three.job(fine), spares="n3", run_dir=tmp_path / "over")) == ["n1,n2"]
