"""Takes secret values out of a stream of bytes, wherever the writes happen to split them."""

import json
import os
import re
from typing import Iterable, Set

MASK = b"********"

_SHORTEST_LINE = 8
# Within $'...', which bash's `set`, `set -x` and `export` use for values with line ends or other bytes.
_BASH_ESCAPES = str.maketrans({"\\": r"\\", "'": r"\'", "\n": r"\n", "\r": r"\r", "\t": r"\t"})


def _spellings(secret: str) -> Set[bytes]:
    """The value as scripts print it: plain, in a repr, in JSON, quoted for a shell, or line by line."""
    forms = {
        secret,
        repr(secret)[1:-1],
        ascii(secret)[1:-1],
        repr(os.fsencode(secret))[2:-1],
        json.dumps(secret)[1:-1],
        json.dumps(secret, ensure_ascii=False)[1:-1],
        secret.replace("'", "'\"'\"'"),
        secret.replace("'", "'\\''"),
        re.sub(r'(["$`\\])', r"\\\1", secret),
    }
    in_dollar_quotes = secret.translate(_BASH_ESCAPES)
    raw = in_dollar_quotes.encode("utf-8", "surrogateescape")
    forms.update([in_dollar_quotes, "".join(chr(byte) if byte < 128 else f"\\{byte:o}" for byte in raw)])
    forms.update(line.strip() for line in secret.splitlines() if len(line.strip()) >= _SHORTEST_LINE)
    return {form.encode("utf-8", "surrogateescape") for form in forms}


class Masker:
    """Holds back only bytes that may be the start of a secret, so other output is never delayed."""

    def __init__(self, secrets: Iterable[str]) -> None:
        self._forms = sorted({form for secret in secrets if secret for form in _spellings(secret)})
        self._held = b""
        self._masked = 0  # How many of the held bytes a mask has already stood for.

    @property
    def held(self) -> int:
        """How many of the bytes fed have not come out yet, in the clear or as a mask."""
        return len(self._held) - self._masked

    def feed(self, data: bytes) -> bytes:
        if not self._forms:
            return data
        data = self._held + data
        return self._emit(data, self._start_of_possible_secret(data))

    def flush(self) -> bytes:
        return self._emit(self._held, len(self._held))

    def _emit(self, data: bytes, end: int) -> bytes:
        spans = []
        for form in self._forms:
            start = data.find(form)
            while 0 <= start < end:
                spans.append((start, start + len(form)))
                start = data.find(form, start + 1)
        pieces, position = [], self._masked
        for start, stop in sorted(spans):
            if start >= position:  # Secrets that overlap share one mask.
                pieces += [data[position:start], MASK]
            position = max(position, stop)
        pieces.append(data[position:end])
        self._held, self._masked = data[end:], max(0, position - end)
        return b"".join(pieces)

    def _start_of_possible_secret(self, data: bytes) -> int:
        earliest = len(data)
        for form in self._forms:
            start = data.find(form[:1], max(0, len(data) - len(form) + 1))
            while 0 <= start < earliest and not form.startswith(data[start:]):
                start = data.find(form[:1], start + 1)
            if 0 <= start < earliest:
                earliest = start
        return earliest


def mask(text: str, secrets: Iterable[str]) -> str:
    masker = Masker(secrets)
    masked = masker.feed(text.encode("utf-8", "surrogateescape")) + masker.flush()
    return masked.decode("utf-8", "replace")
