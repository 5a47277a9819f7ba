"""Work on the launcher's disk, in a thread of its own: a mount that hangs mustn't stop the supervisor."""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Callable

from prefect_horovod.model.concurrency import start_thread
from prefect_horovod.model.errors import Superseded
from prefect_horovod.model.log import log

PATIENCE_SECONDS = 15


class DiskQueue:
    """Does what it is given in order. An error or a takeover is kept, for the caller to look at."""

    def __init__(self) -> None:
        self.waiting_bytes = 0
        self.error: OSError | None = None
        self._superseded: Superseded | None = None
        self._work: deque[tuple[Callable[[], object], int]] = deque()
        self._lock = threading.Lock()
        self._has_thread = False
        self._last_done = 0.0

    @property
    def is_idle(self) -> bool:
        return not self._work

    @property
    def is_stuck(self) -> bool:
        return bool(self._work) and time.monotonic() - self._last_done > PATIENCE_SECONDS

    def put(self, work: Callable[[], object], size: int = 0) -> None:
        with self._lock:
            if not self._work:
                self._last_done = time.monotonic()
            self._work.append((work, size))
            self.waiting_bytes += size
            needs_thread, self._has_thread = not self._has_thread, True
        if needs_thread:
            try:
                start_thread(self._run, "disk")
            except RuntimeError as error:  # No thread is to be had just now. The next work tries again.
                self._has_thread, self.error = False, OSError(0, str(error))

    def raise_if_superseded(self) -> None:
        if self._superseded:
            raise self._superseded

    async def flushed(self) -> bool:
        """Wait for as long as the disk makes headway. Says whether all was done."""
        while self._work and not self.is_stuck:
            await asyncio.sleep(0.002)
        return self.is_idle

    def flush(self) -> None:
        """The same, for a caller that has no job to watch."""
        while self._work and not self.is_stuck:
            time.sleep(0.002)

    def _run(self) -> None:
        while True:
            with self._lock:
                if not self._work:
                    self._has_thread = False
                    return
                work, size = self._work[0]
            try:
                work()
            except Superseded as error:
                self._superseded = error
            except Exception as error:
                self.error = error if isinstance(error, OSError) else OSError(0, str(error))
                log.debug("Couldn't use the run folder: %r", error)
            with self._lock:
                self._work.popleft()
                self.waiting_bytes -= size
                self._last_done = time.monotonic()
