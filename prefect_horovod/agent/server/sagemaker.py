"""Carries the leader's word to the entry point of another SageMaker container, through files."""

import json
import os
import time
from contextlib import suppress
from typing import Any, Dict, Optional

from ..runtime.state import replace_file
from .session import Session

BEAT, VERDICT, STOPPING = "beat", "verdict", "stopping"
HUNG_UP = b"hung up"

_connected = False


def tell(session: Session, folder: str, verdict: Optional[Dict[str, Any]]) -> bool:
    """Say that the leader lives, and how the job ended if it has. Gives whether this container must stop."""
    global _connected
    if not _connected:
        _connected = True
        session.at_exit.append(lambda: _beat(folder, HUNG_UP))
    _beat(folder, repr(time.monotonic()).encode())
    if verdict is not None:
        replace_file(os.path.join(folder, VERDICT), json.dumps(verdict).encode())
    return os.path.exists(os.path.join(folder, STOPPING))


def _beat(folder: str, word: bytes) -> None:
    """In place, which still works on a full disk."""
    with suppress(OSError), open(os.path.join(folder, BEAT), "r+b", buffering=0) as file:
        file.write(word.ljust(32))
