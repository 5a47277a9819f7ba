"""A host obeys one launcher for each job, and two jobs never share it by accident."""

import asyncio
import os
import time

import pytest

from prefect_horovod.agent import protocol
from prefect_horovod.agent.runtime.files import StateFile, remove_tree
from prefect_horovod.agent.server.claims import KEEP_UNCOLLECTED_SECONDS
from prefect_horovod.agent.stored import FORMAT, Claim
from prefect_horovod.remote.errors import RequestRefused, cause_of


@pytest.fixture
def state(tmp_path):
    return tmp_path / f"prefect-horovod-{os.getuid()}"


async def claim(connection, key="job", epoch=1, launcher="first", share=False):
    """The kind of the refusal, if there is one."""
    arguments = {"key": key, "epoch": epoch, "launcher": launcher, "label": f"run of {key}", "share": share}
    try:
        await connection.call(protocol.ClaimJob(lease=60, **arguments))
    except RequestRefused as refused:
        return refused.kind.value


async def hang_up(connection, witness):
    """Until its agent has let go of a job."""

    async def live():
        return sum(job.live for job in await witness.call(protocol.ListJobs()))

    before = await live()
    connection.drop()
    async with asyncio.timeout(30):
        while await live() >= before:
            await asyncio.sleep(0.01)


async def test_a_launcher_with_a_higher_number_takes_over_and_gets_the_snapshot(agent):
    first, second = await agent(), await agent()
    assert await claim(first) is None
    await first.call(protocol.WriteSnapshot(key="job", snapshot=b"attempt 2"))
    assert await claim(second, launcher="second") == "superseded"
    assert await claim(second, launcher="second", epoch=2) is None
    for request in (protocol.WriteSnapshot(key="job", snapshot=b""), protocol.ReleaseJob(key="job")):
        with pytest.raises(RequestRefused, match="second has taken the job over"):
            await first.call(request)
    assert await claim(first) == "superseded"
    assert await second.call(protocol.ReadSnapshot(key="job")) == b"attempt 2"


async def test_a_launcher_that_reconnects_must_claim_again_and_may(agent):
    old, new = await agent(), await agent()
    await claim(old)
    with pytest.raises(RequestRefused, match="not claimed"):
        await new.call(protocol.WriteSnapshot(key="job", snapshot=b"1"))
    assert await claim(new) is None
    await new.call(protocol.WriteSnapshot(key="job", snapshot=b"1"))


async def test_of_jobs_that_come_at_once_one_gets_the_host(agent):
    connections = await asyncio.gather(*(agent() for _ in range(4)))
    for _ in range(10):
        outcomes = await asyncio.gather(
            *(claim(connection, key=f"job{n}") for n, connection in enumerate(connections))
        )
        assert sorted(outcomes, key=str) == [None, "busy", "busy", "busy"]
        winner = outcomes.index(None)
        await connections[winner].call(protocol.ReleaseJob(key=f"job{winner}"))


async def test_a_host_is_shared_on_request_and_is_free_when_its_idle_job_has_no_launcher(agent):
    first, second = await agent(), await agent()
    await claim(first)
    assert await claim(second, key="other", share=True) is None
    await hang_up(first, second)
    assert {job.key: job.live for job in await second.call(protocol.ListJobs())} == {
        "job": False,
        "other": True,
    }
    assert await claim(second, key="other") is None


async def test_the_state_is_private_and_goes_with_the_last_job(agent, state):
    connection = await agent()
    await claim(connection)
    assert [path for path in (state, *state.rglob("*")) if path.stat().st_mode & 0o077] == []
    await connection.call(protocol.ReleaseJob(key="job"))
    assert not state.exists()


async def test_a_folder_that_others_can_open_or_that_is_a_link_is_refused(agent, state, tmp_path):
    connection = await agent()
    state.mkdir(0o755)
    assert await claim(connection) == "state_dir"
    state.rmdir()
    (tmp_path / "elsewhere").mkdir(0o700)
    state.symlink_to(tmp_path / "elsewhere")
    assert await claim(connection) == "state_dir"
    assert list(state.iterdir()) == []


async def test_a_record_that_nobody_collects_goes_in_the_end(agent, state):
    first, second = await agent(), await agent()
    for key in ("old", "recent"):
        await claim(first, key=key, share=True)
    await hang_up(first, second)
    os.utime(state / "old/lease", (0, time.time() - KEEP_UNCOLLECTED_SECONDS - 1))
    await claim(second)
    assert sorted(path.name for path in state.iterdir()) == ["job", "recent"]


async def test_a_job_of_a_newer_format_is_listed_but_neither_claimed_nor_stopped(agent, state):
    first, second = await agent(), await agent()
    await claim(first)
    file = StateFile(str(state / "job/claim"), Claim)
    written = file.read().copy()
    assert written.format == FORMAT
    written.format, written.a_later_field = FORMAT + 1, 1
    file.write(written)
    assert [job.label for job in await second.call(protocol.ListJobs())] == ["run of job"]
    assert await claim(second, launcher="second", epoch=2) == "newer_format"
    with pytest.raises(RequestRefused, match="newer prefect-horovod") as refused:
        await second.call(protocol.CancelByKey(key="job"))
    assert "Upgrade" in cause_of(refused.value, ["n1"]).fix


def test_removing_a_tree_follows_no_link(tmp_path):
    (tmp_path / "checkpoints").mkdir()
    (tmp_path / "checkpoints/best").touch()
    (tmp_path / "scratch/deep").mkdir(parents=True)
    (tmp_path / "scratch/deep/link").symlink_to(tmp_path / "checkpoints")
    (tmp_path / "top").symlink_to(tmp_path / "checkpoints")
    for name in ("scratch", "top"):
        remove_tree(str(tmp_path / name))
    assert (tmp_path / "checkpoints/best").exists()
    assert not (tmp_path / "scratch").exists()
