"""Logs in to this machine and to n1, with the SSH configuration given. It should print only their names."""

import asyncio
import sys

import prefect_horovod.testing  # noqa: F401
from prefect_horovod.model.host import Host, SSHSettings
from prefect_horovod.remote.pool import ConnectionPool


async def main():
    async with ConnectionPool(SSHSettings(config_file=sys.argv[1])) as pool:
        print(list((await pool.connect([Host(name="localhost"), Host(name="n1")])).values))


asyncio.run(main(), debug=False)
