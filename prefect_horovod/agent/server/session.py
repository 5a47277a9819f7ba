"""Answers one launcher's requests on standard input and output, for as long as the connection lasts."""

import errno
import importlib
import os
import select
import signal
import sys
import threading
from typing import TYPE_CHECKING, Callable, Dict, List, Optional

from ..errors import AgentError
from ..framing import Decoder, Message, encode

if TYPE_CHECKING:
    from ..facts.environment import Environment
    from ..runtime.state import JobFolder
    from .poll import Watcher

# A launcher pings far more often, so this much silence means that it is gone without a word.
SILENCE_LIMIT = 120


class Session:
    """What one connection's requests share."""

    def __init__(self) -> None:
        self.state_dir = "/tmp"
        self.environments: Dict[str, Environment] = {}
        self.jobs: Dict[str, JobFolder] = {}
        self.watchers: Dict[str, Watcher] = {}
        self.at_exit: List[Callable[[], None]] = []
        self._sending = threading.Lock()

    def job(self, key: str) -> "JobFolder":
        """A job that this session has claimed. Each use renews its lease."""
        job: Optional[JobFolder] = self.jobs.get(key)
        if job is None:
            raise AgentError("unclaimed", "this connection has not claimed the job")
        job.renew()
        return job

    def answer(self, request: Message, blob: bytes) -> None:
        reply: Message = {"id": request["id"]}
        arguments = dict(request["arguments"], blob=blob) if blob else request["arguments"]
        try:
            module, function = request["call"].split(".")
            value = getattr(importlib.import_module(_module_of(module), __package__), function)(
                self, **arguments
            )
            bulk = value if isinstance(value, Bulk) else Bulk(value, b"")
            frame = encode(dict(reply, value=bulk.value), bulk.blob)
        except AgentError as refusal:
            frame = encode(dict(reply, error=refusal.kind, message=str(refusal)))
        except OSError as error:
            frame = encode(_os_error(request, error))
        except Exception as error:
            frame = encode(dict(reply, error="bug", message=f"{request['call']}: {error!r}"))
        self.send(frame)

    def send(self, frame: bytes) -> None:
        with self._sending:
            try:
                sys.stdout.buffer.write(frame)
                sys.stdout.buffer.flush()
            except OSError:
                pass  # The connection is gone, which the reading loop sees too.


def _os_error(request: Message, error: OSError) -> Message:
    return {"id": request["id"], "error": "os", "errno": error.errno, "message": str(error)}


class Bulk:
    """An answer with raw bytes beside its JSON."""

    def __init__(self, value: object, blob: bytes) -> None:
        self.value = value
        self.blob = blob


def ping(session: Session) -> None:
    for job in list(session.jobs.values()):
        try:
            job.renew()
        except (AgentError, OSError):
            continue  # The job's own next request reports it.


def serve() -> None:
    session, decoder = Session(), Decoder()
    signal.signal(signal.SIGHUP, lambda *_: sys.exit())
    sys.stdout.buffer.write(encode({"id": 0, "value": None}))
    sys.stdout.buffer.flush()
    try:
        while select.select([0], [], [], SILENCE_LIMIT)[0]:
            data = os.read(0, 1 << 20)
            if not data:
                break
            for request, blob in decoder.feed(data):
                try:
                    threading.Thread(target=session.answer, args=(request, blob), daemon=True).start()
                except RuntimeError as error:
                    session.send(encode(_os_error(request, OSError(errno.EAGAIN, str(error)))))
    finally:
        try:
            signal.signal(signal.SIGHUP, signal.SIG_IGN)
            for job in list(session.jobs.values()):  # Its launcher is gone, however long we still take.
                job.let_go()
            for clean_up in list(session.at_exit):
                clean_up()
        finally:
            os._exit(0)  # A thread may be stuck on a dead mount.


def _module_of(name: str) -> str:
    if name in ("environment", "machine", "peers", "storage", "survey", "toolchain"):
        return "..facts." + name
    return {"custody": ".claims", "facts": ".preflight", "watch": ".poll", "stop": "..runtime.stop"}.get(
        name, "." + name
    )
