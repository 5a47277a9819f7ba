"""Runs coroutines so that each of Airflow's ways to end a task cancels them, and waits for their clean-up."""

import asyncio
import concurrent.futures
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

T = TypeVar("T")

_POLL, _CLEAN_UP_TIMEOUT = 0.1, 60


class Killed(Exception):
    """`kill` was called before the work had ended."""


class Killable:
    """The loop has a thread of its own: Airflow's time limit raises wherever the main thread is."""

    def __init__(self) -> None:
        self._is_killed = False

    def kill(self) -> None:
        """Takes no lock, so a signal handler can call it."""
        self._is_killed = True

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        outcome: concurrent.futures.Future[T] = concurrent.futures.Future()

        def run_loop() -> None:
            try:
                outcome.set_result(asyncio.run(self._until_killed(work)))
            except BaseException as error:
                outcome.set_exception(Killed() if isinstance(error, asyncio.CancelledError) else error)

        threading.Thread(target=run_loop, daemon=True).start()
        try:
            return outcome.result()
        finally:
            if not outcome.done():
                self.kill()
                concurrent.futures.wait([outcome], _CLEAN_UP_TIMEOUT)

    async def _until_killed(self, work: Coroutine[Any, Any, T]) -> T:
        task = asyncio.create_task(work)
        while not (task.done() or self._is_killed):
            await asyncio.wait([task], timeout=_POLL)
        task.cancel()
        return await task
