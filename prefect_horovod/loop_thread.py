"""Runs coroutines for synchronous callers, on an event loop in a thread of its own."""

import asyncio
import threading
import time
from collections.abc import Coroutine
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any, Self, TypeVar

T = TypeVar("T")

_POLL_SECONDS = 0.1
_TIDY_TIMEOUT, _KILL_TIMEOUT, _LEFTOVERS_TIMEOUT = 15, 60, 2


class Killed(Exception):
    """`kill` was called before the work had ended."""


class LoopThread:
    """An event loop that the caller's signals and time limits can't break into.

    Use `run` for one coroutine, or a `with` block for several. However the caller leaves, the work is
    cancelled and has a limited time to clean up. A stuck loop holds neither the caller nor the process;
    anyio's blocking portal would, since it waits for its loop without a deadline.
    """

    signals: tuple[type[BaseException], ...] = (KeyboardInterrupt,)
    """What a signal raises in the caller."""

    def __init__(self) -> None:
        # No loop or thread yet: Airflow copies the operators that hold one of these.
        self._is_killed = False

    def __enter__(self) -> Self:
        self._loop = asyncio.new_event_loop()
        self._started: list[asyncio.Task[Any]] = []
        self._thread = threading.Thread(target=_serve, args=[self._loop], name="prefect-horovod", daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._close(_TIDY_TIMEOUT)

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        """The result of `work`, on a loop that lasts as long as it does. Raises Killed after `kill`."""
        if self._is_killed:
            work.close()
            raise Killed
        self.__enter__()
        try:
            future = self.start(work)
            while not (self._is_killed or wait([future], _POLL_SECONDS).done):
                self.check_for_interruption()
        finally:
            self._close(_KILL_TIMEOUT)
            del self._loop, self._started, self._thread
        if future.cancelled() or not future.done():
            raise Killed
        return future.result()

    def kill(self) -> None:
        """Make `run` cancel its work. It takes no lock, so a signal handler can call it."""
        self._is_killed = True

    def start(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        """Start `work` with the caller's context variables, and return at once."""
        started = self._started

        async def remembered() -> T:
            if task := asyncio.current_task():
                started.append(task)
            return await work

        return asyncio.run_coroutine_threadsafe(remembered(), self._loop)

    def call(self, work: Coroutine[Any, Any, T]) -> T:
        """Start `work`, and wait for its result."""
        future = self.start(work)
        self.wait_for_any(future)
        return future.result()

    def wait_for_any(self, *futures: Future[Any]) -> None:
        """Wait until one is done, or raise what has interrupted the caller."""
        while not wait(futures, _POLL_SECONDS, "FIRST_COMPLETED").done:
            self.check_for_interruption()

    def check_for_interruption(self) -> None:
        """A subclass raises here for an interruption that doesn't reach the waiting thread by itself."""

    def interrupt(self, timeout: float = _TIDY_TIMEOUT) -> None:
        """Cancel what was started, and let it clean up."""
        started = self._started

        async def cancel() -> None:
            if running := [task for task in started if task.cancel()]:
                await asyncio.wait(running)

        self.run_uninterrupted(cancel(), timeout)

    def run_uninterrupted(self, work: Coroutine[Any, Any, None], timeout: float) -> None:
        """Run `work` for up to `timeout` seconds, whatever signals come meanwhile."""
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        deadline = time.monotonic() + timeout
        while not future.done() and time.monotonic() < deadline:
            try:
                wait([future], _POLL_SECONDS)
            except self.signals:
                continue
        if not future.cancel():
            future.result()

    def _close(self, timeout: float) -> None:
        try:
            self.interrupt(timeout)
        finally:
            self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join(2 * _LEFTOVERS_TIMEOUT)


def _serve(loop: asyncio.AbstractEventLoop) -> None:
    while True:
        # These two break out of the loop from a task, whose caller still waits to get them.
        with suppress(KeyboardInterrupt, SystemExit):
            loop.run_forever()
            break
    if leftovers := [task for task in asyncio.all_tasks(loop) if task.cancel()]:
        loop.run_until_complete(asyncio.wait(leftovers, timeout=_LEFTOVERS_TIMEOUT))
    loop.close()
