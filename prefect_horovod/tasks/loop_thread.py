"""The loop's thread for Prefect's tasks, which also notices what has interrupted the flow."""

import asyncio
import threading

from prefect.exceptions import TerminationSignal

from prefect_horovod import loop_thread, prefect_compat


class LoopThread(loop_thread.LoopThread):
    """Raises the flow's Ctrl-C or SIGTERM while it waits, even in a submitted task or an async flow."""

    signals = (KeyboardInterrupt, TerminationSignal)

    def check_for_interruption(self) -> None:
        if threading.current_thread() is threading.main_thread():
            if _is_loop_cancelling():
                raise KeyboardInterrupt
            return
        # Signals reach only the main thread, which then waits for us while it handles the exception.
        error = prefect_compat.main_thread_exception()
        if isinstance(error, TerminationSignal):
            raise TerminationSignal(error.signal)
        if isinstance(error, KeyboardInterrupt):
            raise KeyboardInterrupt


def _is_loop_cancelling() -> bool:
    """In an async flow, Ctrl-C only cancels the flow's task, which is busy waiting for us."""
    try:
        task = asyncio.current_task()
    except RuntimeError:
        return False
    return bool(task and task.cancelling())
