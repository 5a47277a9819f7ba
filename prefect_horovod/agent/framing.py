"""Messages on a byte stream that a log-in shell may write to as well."""

import json
import struct
from binascii import crc32
from typing import Any, Dict, List, Tuple

from .messages import dump

Frame = Tuple[Dict[str, Any], bytes]
"""Its loaded JSON and its raw bytes, for `messages.parse`."""

_MARK = b"\0PHVD\xfe"
_SIZES = struct.Struct("!II")
_CHECKS = struct.Struct("!II")
_HEADER = len(_MARK) + _SIZES.size + _CHECKS.size


def encode(message: Dict[str, Any]) -> bytes:
    """A frame holds JSON and, for bulk such as logs, raw bytes."""
    text, blob = dump(message)
    sizes = _SIZES.pack(len(text), len(blob))
    return b"".join([_MARK, sizes, _CHECKS.pack(crc32(sizes), crc32(blob, crc32(text))), text, blob])


class Decoder:
    """Passes over whatever lies between frames, and drops a frame that noise has broken into."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> List[Frame]:
        buffer = self._buffer
        buffer += data
        frames: List[Frame] = []
        while True:
            start = buffer.find(_MARK)
            del buffer[: start if start >= 0 else -len(_MARK)]
            if start < 0 or len(buffer) < _HEADER:
                return frames
            sizes = buffer[len(_MARK) : len(_MARK) + _SIZES.size]
            text_size, blob_size = _SIZES.unpack(sizes)
            sizes_check, body_check = _CHECKS.unpack_from(buffer, _HEADER - _CHECKS.size)
            end = _HEADER + text_size + blob_size
            if crc32(sizes) == sizes_check:
                if len(buffer) < end:
                    return frames
                body = bytes(buffer[_HEADER:end])
                if crc32(body) == body_check:
                    frames.append((json.loads(body[:text_size].decode()), body[text_size:]))
                    del buffer[:end]
                    continue
            del buffer[:1]
