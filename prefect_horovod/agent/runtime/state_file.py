"""A small JSON file of fixed size. It is rewritten in place, which still works on a full disk."""

import json
import os
import time
from binascii import crc32
from typing import Any, Dict

from .processes import read_bytes


class StateFile:
    def __init__(self, path: str, size: int = 4096) -> None:
        self.path = path
        self._size = size
        self._raw = b""
        self._value: Dict[str, Any] = {}

    def reserve(self) -> None:
        descriptor = os.open(self.path, os.O_WRONLY | os.O_CREAT, 0o600)
        try:
            os.posix_fallocate(descriptor, 0, self._size)
        finally:
            os.close(descriptor)

    def write(self, value: Dict[str, Any]) -> None:
        descriptor = os.open(self.path, os.O_WRONLY | os.O_CREAT, 0o600)
        try:
            os.pwrite(descriptor, _line(value), 0)
        finally:
            os.close(descriptor)

    def content(self, value: Dict[str, Any]) -> bytes:
        """The whole file, with that value in it."""
        return _line(value).ljust(self._size, b"\0")

    def read(self) -> Dict[str, Any]:
        """The last value written, or {} if there is none."""
        for _ in range(20):
            raw = read_bytes(self.path)
            raw = raw[: max(0, raw.find(b"\n"))]
            if not raw:
                return {}
            if raw == self._raw:
                break
            if raw[:8] == b"%08x" % crc32(raw[8:]):
                self._value, self._raw = json.loads(raw[8:].decode()), raw
                break
            time.sleep(0.001)  # We read it in the middle of a write.
        return dict(self._value)


def _line(value: Dict[str, Any]) -> bytes:
    text = json.dumps(value).encode()
    return b"%08x%s\n" % (crc32(text), text)
