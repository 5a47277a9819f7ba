"""Work on the launcher's disk, in a thread of its own: a mount that hangs mustn't stop the supervisor."""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Callable

from prefect_horovod.model.errors import Superseded

PATIENCE_SECONDS = 15
_IDLE_SECONDS = 2


class DiskQueue:
    """Does what it is given in order. An OSError or a takeover is kept, for the caller to look at."""

    def __init__(self) -> None:
        self.waiting_bytes = 0
        self.error: OSError | None = None
        self._superseded: Superseded | None = None
        self._work: deque[tuple[Callable[[], object], int]] = deque()
        self._changed = threading.Condition()
        self._has_thread = False
        self._last_done = 0.0

    @property
    def is_idle(self) -> bool:
        return not self._work

    @property
    def is_stuck(self) -> bool:
        return bool(self._work) and time.monotonic() - self._last_done > PATIENCE_SECONDS

    def put(self, work: Callable[[], object], size: int = 0) -> None:
        with self._changed:
            if not self._work:
                self._last_done = time.monotonic()
            self._work.append((work, size))
            self.waiting_bytes += size
            self._changed.notify_all()
            if not self._has_thread:
                threading.Thread(target=self._run, name="prefect-horovod-disk", daemon=True).start()
                self._has_thread = True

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
            with self._changed:
                if not self._changed.wait_for(lambda: self._work, _IDLE_SECONDS):
                    self._has_thread = False
                    return
                work, size = self._work[0]
            try:
                work()
            except Superseded as error:
                self._superseded = error
            except OSError as error:
                self.error = error
            except ValueError as error:  # BadInput, or text that has no encoding.
                self.error = OSError(0, str(error))
            with self._changed:
                self._work.popleft()
                self.waiting_bytes -= size
                self._last_done = time.monotonic()
