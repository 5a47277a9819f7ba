"""A lost host ends the attempt. A lost connection costs the job nothing."""

import time

import pytest
from support.rig import blame

from prefect_horovod.agent.server.main import SILENCE_LIMIT_SECONDS


def cut_from_launcher(rig, *names):
    for name in names:
        rig.box[name].firewall(22, against="launcher", established=True)


@pytest.mark.parametrize(("fault", "host", "rank"), [("pull_cable", "n2", 1), ("power_off", "n1", 0)])
async def test_a_host_that_nobody_reaches_is_lost(rig, fault, host, rank):
    two = rig()
    await two.start(two.job(host_timeout=3, lease=8, grace=1))
    getattr(two.box[host], fault)()
    if fault == "pull_cable":
        await two.until(lambda: two.said("host_lost"), "the loss")
        two.box[host].plug_cable()
    result = await two.fails()
    assert blame(result.cause) == ("host_lost", [rank], [host])
    (attempt,) = result.attempts
    assert attempt.unconfirmed_hosts == [host]
    assert (attempt.ranks[rank].exit_code, attempt.ranks[rank].signal) == (None, None)
    assert attempt.timing.undetected >= 2.5


async def test_a_host_that_restarts_is_lost_at_once(rig):
    two = rig()
    await two.start(two.job(host_timeout=3600))
    two.box["n2"].power_off()
    two.box["n2"].power_on()
    result = await two.fails()
    assert blame(result.cause) == ("host_lost", [1], ["n2"])
    assert "restarted" in result.cause.summary


async def test_dropped_connections_lose_and_double_no_line(rig):
    two = rig()
    await two.start(two.job())
    for host in two.box.hosts * 2:
        host.drop_ssh_connections()
        await two.steps_go_on(10)
    assert len((await two.finish()).attempts) == 1
    two.assert_whole_log(0)
    two.assert_whole_log(1)


@pytest.mark.parametrize("hosts", [["n1"], ["n1", "n2"]], ids=["the-one-that-logs", "all"])
async def test_hosts_that_only_we_cannot_reach_are_not_blamed(rig, hosts):
    two = rig()
    await two.start(two.job("--log first", host_timeout=2, hang_timeout=4))
    cut_from_launcher(two, *hosts)
    await two.until(lambda: two.said("warning"), "a warning")
    await two.steps_go_on(120)  # Longer than both limits.
    for host in two.box.hosts:
        host.open_firewall()
    assert len((await two.finish()).attempts) == 1
    two.assert_whole_log(0)


async def test_out_of_reach_for_longer_than_the_lease_the_hosts_end_the_job(rig):
    two = rig()
    await two.start(two.job(lease=3, grace=1, host_timeout=1))
    for host in two.box.hosts:
        host.stop_sshd()
        host.drop_ssh_connections()
    result = await two.fails()
    assert blame(result.cause) == ("timeout", [], [])
    assert result.attempts[0].unconfirmed_hosts == ["n1", "n2"]


@pytest.mark.extended
async def test_a_jump_host_that_is_down_for_minutes_costs_the_job_nothing(rig):
    three = rig(3)
    cut_from_launcher(three, "n1", "n2")
    three.ssh = three.ssh.model_copy(update={"jump_host": "n3"})
    await three.start(three.job(hang_timeout=10))
    three.box["n3"].power_off()
    down_since = time.monotonic()
    while time.monotonic() - down_since < SILENCE_LIMIT_SECONDS + 20:  # The agents give up on us meanwhile.
        await three.steps_go_on(20)
    three.box["n3"].power_on()
    assert len((await three.finish()).attempts) == 1
    three.assert_whole_log(0)
    three.assert_whole_log(1)
