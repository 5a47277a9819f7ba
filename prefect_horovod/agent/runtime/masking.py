"""Secrets: which variables hold one, and taking their values out of a stream, wherever writes split them."""

import json
import os
import re
from typing import Iterable, List, Mapping, Set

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


# Of a name in capitals. TOKENIZERS_PARALLELISM and MAX_TOKENS have none of these words.
_CERTAIN = (
    r"SECRET|PASSWORD|PASSWD|PASSPHRASE|(?:^|_)(?:AUTH_STRING|AUTHORIZATION|CREDENTIALS?)$"
    r"|(?:API|ACCESS|AUTH|PRIVATE|LICEN[CS]E|HF|HUB|WANDB)_?(?:KEYS?|TOKEN)(?![A-Z])"
)
_LIKELY = r"(?:TOKEN|_KEYS?)(?![A-Z])|_(?:PASS|PWD|PAT|AUTH)$"
# A tokenizer's tokens and a dictionary's keys.
_OF_TRAINING = (
    r"(?:^|_)(?:(?:BOS|EOS|EOD|EOT|PAD|UNK|MASK|CLS|SEP|START|END|STOP|SPECIAL|IMAGE)_TOKEN"
    r"|(?:METRIC|MONITOR|LOSS|SORT|LABEL|TEXT|INPUT|OUTPUT|TARGET|JSON|CACHE|GROUP|PARTITION|PRIMARY)_KEY)"
)
# These say where a secret is, or how it is used.
_ABOUT_ONE = r"_(?:DIR|FOLDER|PATH|FILE|NAME|TYPE|COUNT|LIMIT|SIZE|LENGTH|BUDGET|TTL)$"
_PATH = r"(?:~|\.{1,2})?(?:/[a-z0-9_.-]+)+/?"
_WORDS = r"[A-Za-z][a-z]*(?:[_/.-][a-z]+)*"
_SHORTEST_VALUE, _SHORTEST_WORD, _SHORTEST_KEY = 4, 8, 20


def looks_secret(name: str, value: str) -> bool:
    """Whether a variable is taken for a secret. Masking a switch or a common word would ruin a log."""
    name = name.upper()
    if (
        len(value) < _SHORTEST_VALUE
        or value.lower() in ("true", "false", "none")
        or re.search(_ABOUT_ONE, name)
    ):
        return False
    if re.search(_CERTAIN, name):
        return not (name.endswith(("CREDENTIALS", "KEY")) and re.fullmatch(_PATH, value))
    if not re.search(_LIKELY, name) or re.fullmatch(_PATH, value):
        return False
    is_words = bool(re.fullmatch(_WORDS, value))
    if re.search(_OF_TRAINING, name):  # A database's PRIMARY_KEY may be a column, or the key to it all.
        return len(value) >= _SHORTEST_KEY and not is_words
    return len(value) >= _SHORTEST_WORD or not is_words


def may_be_plain(name: str, value: str) -> bool:
    """Whether the guess is weak enough to give way when the user writes the value in the open."""
    return not re.search(_CERTAIN, name.upper()) and bool(re.fullmatch(_WORDS, value))


def secret_values(env: Mapping[str, str], declared: Iterable[str], plain: Iterable[str] = ()) -> List[str]:
    """The values to mask. `declared` names variables that are secret, and `plain` those that are not."""
    secret, guessed = set(declared), set(env).difference(plain)
    return [
        value
        for name, value in env.items()
        if value and (name in secret or (name in guessed and looks_secret(name, value)))
    ]
