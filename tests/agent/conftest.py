import contextlib

import pytest

from prefect_horovod.model.host import Host, SSHSettings
from prefect_horovod.remote.pool import ConnectionPool


@pytest.fixture
async def agent(tmp_path):
    """`await agent()` starts another real agent on this machine. Their state lies in the test's folder."""
    async with contextlib.AsyncExitStack() as pools:

        async def start():
            pool = await pools.enter_async_context(ConnectionPool(SSHSettings(state_dir=str(tmp_path))))
            return (await pool.connect([Host(name="localhost")])).values["localhost"]

        yield start
