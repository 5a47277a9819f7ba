"""Runs the async core in a thread of its own, where neither Prefect's API nor a flow can hold it up."""

import asyncio
import sys
import threading
import time
from collections.abc import Coroutine
from concurrent.futures import Future, wait
from typing import Any, TypeVar

from prefect.exceptions import TerminationSignal

T = TypeVar("T")

_LOOK_EVERY = 0.2
_TIDY_TIMEOUT = 15


class LoopThread:
    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="prefect-horovod", daemon=True)
        self._started: list[asyncio.Task[Any]] = []

    def __enter__(self) -> "LoopThread":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.interrupt()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join(_TIDY_TIMEOUT)
        if not self._thread.is_alive():
            self._loop.close()

    def start(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        async def remembered() -> T:
            if task := asyncio.current_task():
                self._started.append(task)
            return await work

        return asyncio.run_coroutine_threadsafe(remembered(), self._loop)

    def call(self, work: Coroutine[Any, Any, T]) -> T:
        future = self.start(work)
        self.wait_for_any(future)
        return future.result()

    def wait_for_any(self, *futures: Future[Any]) -> None:
        """Raises what has interrupted the flow, even in the thread of a task that was submitted."""
        while not wait(futures, _LOOK_EVERY, "FIRST_COMPLETED").done:
            if interruption := _interruption_elsewhere():
                raise interruption

    def interrupt(self) -> None:
        """Cancel what was started, and let it tidy up."""

        async def cancel() -> None:
            if running := [task for task in self._started if task.cancel()]:
                await asyncio.wait(running)

        self.run_uninterrupted(cancel(), _TIDY_TIMEOUT)

    def run_uninterrupted(self, work: Coroutine[Any, Any, None], timeout: float) -> None:
        """See it through, whatever signals come meanwhile."""
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        deadline = time.monotonic() + timeout
        while not future.done() and time.monotonic() < deadline:
            try:
                wait([future], _LOOK_EVERY)
            except (KeyboardInterrupt, TerminationSignal):
                continue
        if not future.cancel():
            future.result()


def _interruption_elsewhere() -> BaseException | None:
    """Signals reach only the main thread, which then waits for us with the exception in its hands."""
    if threading.current_thread() is threading.main_thread():
        return KeyboardInterrupt() if _is_loop_cancelling() else None
    handled: Any = sys._current_exceptions().get(threading.main_thread().ident or 0)
    error = handled[1] if isinstance(handled, tuple) else handled  # A tuple before Python 3.12.
    if isinstance(error, TerminationSignal):
        return TerminationSignal(error.signal)
    return KeyboardInterrupt() if isinstance(error, KeyboardInterrupt) else None


def _is_loop_cancelling() -> bool:
    """In an async flow, Ctrl-C only cancels the flow's task, which is busy waiting for us."""
    try:
        return bool(getattr(asyncio.current_task(), "cancelling", int)())
    except RuntimeError:
        return False
