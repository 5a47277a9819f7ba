"""An attempt's logs in the run folder. All work on the disk goes through a queue, so nothing here waits."""

from functools import partial

from prefect_horovod.agent.runtime.capped_log import CappedLog
from prefect_horovod.model.disk_queue import DiskQueue
from prefect_horovod.model.run_folder import RunFolder

# With more than this waiting for the disk, output stays on the hosts for now.
_MOST_WAITING_BYTES = 16 << 20
_TAIL_BYTES = 1 << 16


class AttemptLogs:
    """Writes the logs of all of an attempt's hosts, by host and by name."""

    def __init__(self, folder: RunFolder, number: int, cap: int) -> None:
        self.disk = DiskQueue()
        self._folder, self._number, self._cap = folder, number, cap
        self._logs: dict[str, CappedLog] = {}  # The queue's alone.

    @property
    def is_backed_up(self) -> bool:
        return self.disk.waiting_bytes > _MOST_WAITING_BYTES

    def path(self, host: str, name: str) -> str:
        return self._folder.log_name(self._number, host, name.replace("/", "_"))

    def start(self, host: str, name: str) -> None:
        self.disk.put(partial(self._folder.start_log, self.path(host, name)))

    def write(self, host: str, name: str, offset: int, data: bytes) -> None:
        self.disk.put(partial(self._write, self.path(host, name), offset, data), len(data))

    def join(self, host: str, name: str, end: int) -> None:
        self.disk.put(partial(self._join, self.path(host, name), end))

    async def copied(self, hosts: list[str]) -> dict[tuple[str, str], tuple[int, bytes]]:
        """By host and name, how far another launcher has copied each log, and the last of it."""
        found = {}

        def read(host: str) -> None:
            for file in (self._folder.path / self.path(host, "*")).parent.glob("*.log"):
                log = self._folder.log(self.path(host, file.stem))
                found[host, file.stem] = (log.end(), log.tail(_TAIL_BYTES))

        for host in hosts:
            self.disk.put(partial(read, host))
        await self.disk.flushed()
        return dict(found)

    def _write(self, path: str, offset: int, data: bytes) -> None:
        log = self._logs.pop(path, None) or self._folder.log(path, self._cap)
        log.write(offset, data)
        self._logs[path] = log  # After an error, the next write looks at the files anew.

    def _join(self, path: str, end: int) -> None:
        self._folder.check_ours()  # Two launchers can write the same bytes, but only one can join them.
        self._folder.log(path).join(end)
