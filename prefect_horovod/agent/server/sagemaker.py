"""Carries the leader's word to the entry point of another SageMaker container, through files."""

import os
import time
from contextlib import suppress

from .. import protocol
from ..runtime.files import replace_file
from .session import Session

BEAT, VERDICT, STOPPING = "beat", "verdict", "stopping"
HUNG_UP = b"hung up"

_connected = False


@protocol.TellEntryPoint.handler
def tell(session: Session, request: protocol.TellEntryPoint) -> bool:
    global _connected
    folder = request.folder
    if not _connected:
        _connected = True
        session.at_exit.append(lambda: _beat(folder, HUNG_UP))
    _beat(folder, repr(time.monotonic()).encode())
    if request.verdict is not None:
        replace_file(os.path.join(folder, VERDICT), request.verdict.encode())
    return os.path.exists(os.path.join(folder, STOPPING))


def _beat(folder: str, word: bytes) -> None:
    """In place, which still works on a full disk."""
    with suppress(OSError), open(os.path.join(folder, BEAT), "r+b", buffering=0) as file:
        file.write(word.ljust(32))
