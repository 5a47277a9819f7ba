"""The launcher's own log: each change of state, and each error that it gets over.

It goes to the `launcher.log` of the run in whose context it is written. It doesn't reach the root logger,
where Prefect would show all of it; `show_on_stderr`, or a handler of your own on `log`, gets it too.
"""

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from prefect_horovod.agent.runtime.masking import mask

_REPEAT_AFTER_SECONDS = 60
_MOST_REMEMBERED = 4096

log = logging.getLogger("prefect_horovod.launcher")
_format = logging.Formatter(
    "%(asctime)s.%(msecs)03dZ %(process)d %(levelname)s %(message)s", "%Y-%m-%dT%H:%M:%S"
)
_format.converter = time.gmtime
_active: ContextVar["LogSink | None"] = ContextVar("prefect_horovod.log", default=None)


class LogSink:
    """Where one run's lines go, and the secrets that are taken out of them. `write` must not block."""

    def __init__(self, secrets: Iterable[str], write: Callable[[str], None]) -> None:
        self.secrets, self.write = list(secrets), write
        self._said_at: dict[str, float] = {}

    @contextmanager
    def active(self) -> Iterator[None]:
        """For this context, and the tasks and threads that are started from it."""
        token = _active.set(self)
        try:
            yield
        finally:
            _active.reset(token)

    def is_repeat(self, message: str) -> bool:
        """A host that is down fails in the same way several times a second."""
        now = time.monotonic()
        if now < self._said_at.get(message, -_REPEAT_AFTER_SECONDS) + _REPEAT_AFTER_SECONDS:
            return True
        if len(self._said_at) >= _MOST_REMEMBERED:
            self._said_at.clear()
        self._said_at[message] = now
        return False


def active_sink() -> LogSink | None:
    return _active.get()


@contextmanager
def ignoring(kind: type[Exception] | tuple[type[Exception], ...], doing: str) -> Iterator[None]:
    """Like `suppress`, but the log has it. Failed log-ins and requests to hosts are logged as it is."""
    try:
        yield
    except kind as error:
        log.debug("Couldn't %s: %r", doing, error)


def show_on_stderr() -> None:
    if not any(isinstance(handler, logging.StreamHandler) for handler in log.handlers):
        handler = logging.StreamHandler()
        handler.setFormatter(_format)
        log.addHandler(handler)


def _prepare(record: logging.LogRecord) -> bool:
    """One line, with no secret and nothing that a terminal would act on."""
    sink = _active.get()
    text = mask(record.getMessage(), sink.secrets if sink else [])
    record.msg, record.args = "".join(each if each.isprintable() else " " for each in text[:2000]), None
    return not (sink and record.levelno == logging.DEBUG and sink.is_repeat(record.msg))


class _ToSink(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if sink := _active.get():
            sink.write(_format.format(record) + "\n")


log.setLevel(logging.DEBUG)
log.propagate = False
log.addFilter(_prepare)
log.addHandler(_ToSink())
