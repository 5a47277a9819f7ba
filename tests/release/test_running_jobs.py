"""A job that the release launched and left running is seen through, with no second launch."""

import json

import pytest
from support.command_line import call, where
from support.rig import KEY, blame
from test_stored import assert_whole

pytestmark = pytest.mark.mpi_only

with_and_without_its_folder = pytest.mark.parametrize(
    "has_folder", [True, False], ids=["folder", "key-alone"]
)


def abandon(release, rig, job, has_folder=True):
    """Returns each rank's pids."""
    release.abandon_job(rig, job)
    if not has_folder:
        rig.folder.path.rename(rig.folder.path.with_name("on-another-worker"))
    return [rig.pids(0), rig.pids(1)]


async def attach(rig, job):
    await rig.start(job, key=KEY)
    await rig.until(lambda: rig.said("attached"), "the attach")


def assert_one_launch_and_whole_logs(rig, result, pids):
    assert result.status == "succeeded"
    assert [[rank.exit_code for rank in attempt.ranks] for attempt in result.attempts] == [[0, 0]]
    assert [rig.pids(0), rig.pids(1)] == pids
    rig.assert_whole_log(0)
    rig.assert_whole_log(1)
    assert [host.run("ls /tmp").stdout for host in rig.box.hosts] == ["", ""]


@with_and_without_its_folder
async def test_it_is_attached_to_and_finishes(release, rig, has_folder):
    two = rig()
    job = two.resumable()
    pids = abandon(release, two, job, has_folder)
    two.wait_for_steps(5)
    await attach(two, job)
    await two.steps_go_on(3)
    assert_one_launch_and_whole_logs(two, await two.finish(), pids)


@with_and_without_its_folder
async def test_one_that_finished_unseen_is_collected(release, rig, has_folder):
    two = rig()
    pids = abandon(release, two, two.job(), has_folder)
    (two.shared / "finish").touch()
    two.assert_clean()
    assert_one_launch_and_whole_logs(two, await two.run(two.job(), key=KEY), pids)


@with_and_without_its_folder
async def test_one_that_then_fails_is_resumed_from_its_checkpoint(release, rig, has_folder):
    two = rig()
    job = two.resumable("--steps 20 --fault wait:1:12:1 --fault kill:1:13:1")
    pids = abandon(release, two, job, has_folder)
    await attach(two, job)
    assert [two.pids(0), two.pids(1)] == pids
    (two.shared / "go-on").touch()
    first, second = (await two.task).attempts
    assert blame(first.cause) == ("crash", [1], ["n2"])
    assert (second.resumed_from, second.last_step, len(two.pids(1))) == (10, 20, 2)
    steps = [int(line.split()[1]) for attempt in (0, 1) for line in two.log(1, attempt).splitlines()]
    assert steps == [*range(1, 13), *range(11, 21)]
    two.assert_clean()


async def test_its_folder_opens_and_stop_ends_it(release, rig):
    two = rig()
    pids = abandon(release, two, two.job("--fault wait:0:9"))
    stored = json.loads((two.folder.path / "result.json").read_text())
    assert "launcher is gone" in call("status", two.folder.path)[0]
    assert_whole(stored, json.loads(call("status", two.folder.path, "--json")[0]))
    assert "cancelled" in call("stop", two.folder.path)[0]
    two.assert_clean()
    assert [two.pids(0), two.pids(1)] == pids
    assert two.step == 8
    two.assert_whole_log(1)
    assert call("logs", two.folder.path, "--rank", 0)[0].encode() == two.log(1)


async def test_without_its_folder_it_is_listed_and_stopped_by_its_key(release, rig):
    two = rig()
    abandon(release, two, two.job(), has_folder=False)
    (listed,) = json.loads(call("status", *where(two.box), "--json")[0])
    assert (listed["key"], listed["live"], sorted(listed["hosts"])) == (KEY, True, ["n1", "n2"])
    assert "was stopped" in call("stop", *where(two.box), KEY)[0]
    two.assert_clean()
