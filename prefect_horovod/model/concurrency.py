"""Running work side by side: in tasks that end together, or in a thread."""

import asyncio
import concurrent.futures
import contextvars
import threading
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

T = TypeVar("T")

_TIME_TO_TIDY = 5


async def alongside(main: Coroutine[Any, Any, T], *sides: Coroutine[Any, Any, None]) -> T:
    """The result of `main`. The `sides` run meanwhile, and an exception in one of them ends it."""
    leader = asyncio.create_task(main)
    tasks = [leader, *map(asyncio.create_task, sides)]
    try:
        running = set(tasks)
        while not leader.done():
            done, running = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
        return leader.result()
    finally:
        await _cancel(tasks)


async def _cancel(tasks: list[asyncio.Task[Any]]) -> None:
    # More than once, since before Python 3.12 `wait_for` can swallow a cancellation.
    while running := [task for task in tasks if task.cancel()]:
        await asyncio.wait(running, timeout=_TIME_TO_TIDY)
    await asyncio.gather(*tasks, return_exceptions=True)


async def in_thread(call: Callable[[], T]) -> T:
    """Like `asyncio.to_thread`, but a call that never returns can't keep the process from exiting."""
    outcome: concurrent.futures.Future[T] = concurrent.futures.Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(call())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=[run], daemon=True).start()
    return await asyncio.wrap_future(outcome)
