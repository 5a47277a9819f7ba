"""Two ways to reach all hosts, run as programs so that their start-up counts, as clush's does.

python -m benchmarks.reach paramiko SSH_CONFIG HOST...
python -m benchmarks.reach CACHE_FOLDER SSH_CONFIG HOST...
"""

import asyncio
import sys
from pathlib import Path
from typing import Any

from prefect_horovod.preflight import Target


def one_by_one(config: str, names: list[str]) -> None:
    import paramiko

    for name in names:
        found = paramiko.SSHConfig.from_path(config).lookup(name)
        with paramiko.SSHClient() as client:
            client.load_host_keys(found["userknownhostsfile"])
            client.connect(found["hostname"], username=found["user"], key_filename=found["identityfile"])
            assert client.exec_command("true")[1].channel.recv_exit_status() == 0


async def cached_preflight(folder: Path, config: str, names: list[str]) -> None:
    """A folder stands in for Prefect's result storage."""
    from prefect_horovod import Checks, Job, SSHSettings, provision
    from prefect_horovod.preflight import Passed, run_preflight
    from prefect_horovod.remote.pool import ConnectionPool

    was_filled = any(folder.iterdir())

    async def cache(key: str, compute: Any) -> Passed:
        if not (folder / key).exists():
            assert not was_filled, "the cache was missed"
            (folder / key).write_text((await compute()).model_dump_json())
        return Passed.model_validate_json((folder / key).read_text())

    hosts = await provision(",".join(names), ssh=SSHSettings(config_file=config))
    async with ConnectionPool(hosts.ssh) as pool:
        report = await run_preflight(
            Target(pool, hosts, Job(["python3"]), Checks(skip=["collective"])), cache
        )
    assert report.ok, report.cause


if __name__ == "__main__":
    way, config, *names = sys.argv[1:]
    if way == "paramiko":
        one_by_one(config, names)
    else:
        asyncio.run(cached_preflight(Path(way), config, names))
