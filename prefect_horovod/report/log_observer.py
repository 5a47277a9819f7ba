"""A run's output and events as log messages, for orchestrators that have only a log."""

import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from prefect_horovod.model.events import Event, Observer
from prefect_horovod.report.output_filter import OutputFilter
from prefect_horovod.report.text import one_line

_TICK, _LAST_WORDS = 0.25, 2


class LogObserver(Observer):
    """Inside its `with`, it calls `log` from a thread of its own: a stuck log never delays the supervisor."""

    def __init__(self, log: Callable[[int, str], None]) -> None:
        self._log = log
        self._digest = OutputFilter()
        self._events: deque[Event] = deque()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="narrator", daemon=True)

    def __enter__(self) -> "LogObserver":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.set()
        self._thread.join(_LAST_WORDS)

    def output(self, rank: int, data: bytes) -> None:
        self._digest.feed(rank, data)

    def event(self, event: Event) -> None:
        self._events.append(event)

    def _run(self) -> None:
        final = False
        while not final:
            final = self._closing.wait(_TICK)
            events = [self._events.popleft() for _ in range(len(self._events))]
            told = [(event.log_level, one_line(event.message)) for event in events]
            output = list(self._digest.take(time.monotonic(), final=final or bool(events)))
            # Output comes after the news of a start, and before the news of an end.
            begins = bool(events) and events[-1].kind in ("started", "attached", "restart")
            for level, text in [*told, *output] if begins else [*output, *told]:
                with suppress(OSError):
                    self._log(level, text)
