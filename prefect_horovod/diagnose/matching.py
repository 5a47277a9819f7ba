"""Finds the table's phrases in text. Each is filed under one of its words, so few are ever tried."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property

from prefect_horovod.diagnose.signals import DESCRIPTIONS
from prefect_horovod.diagnose.signs import TABLE
from prefect_horovod.diagnose.signs.harmless import HARMLESS
from prefect_horovod.diagnose.signs.signature import Signature

_LETTERS = bytes(ord(chr(b).lower()) if b < 128 and chr(b).isalpha() else 32 for b in range(256))
_CHOICE = re.compile(r"\{((?:[^{}|]|\{[a-z]+\})*(?:\|(?:[^{}|]|\{[a-z]+\})*)+)\}")
_WILD = re.compile(r"\{[a-z]+\}|\*")
_LEADING_WILD = re.compile(r"^(?:[\^:\s*]|\{[a-z]+\})+")
_TOKEN = re.compile(r"(\{[a-z]+\}| ?\* ?|^\^|\$$| )")
# What stands before a fault that is denied, or only warned of.
_UNREAL = re.compile(
    r"\b(?:no|without|avoid|prevent|in case of|(?:check|watch|monitor)(?:ing)? for"
    r"|(?:may|might|can|could) (?:cause|lead to|result in|see|get)) (?:an? |any )?['\"]?$"
    r"|\bif you (?:see|get|hit|encounter|experience|run into)\b[^.]*$",
    re.IGNORECASE,
)
_NOT_IN_A_WORD = r"(?<![a-z](?=[a-z]))"
_TOKENS = {
    "{n}": r"\d+",
    "{rank}": r"(?P<rank>\d{1,7})(?!\d)",
    "{host}": r"(?P<host>\w(?:[\w.-]{0,252}\w)?)",
    "{signal}": rf"(?P<signal>\d{{1,3}}(?!\d)|sig[a-z]+\d?|{'|'.join(DESCRIPTIONS)})",
    "{status}": r"(?P<status>-?[1-9]\d{0,4})(?!\d)",
    "*": _NOT_IN_A_WORD + ".{0,300}?" + _NOT_IN_A_WORD,
    "^": "^",
    "$": r"[ \t]*$",
    " ": r"\s+",
}


def words_in(data: bytes) -> list[bytes]:
    return data.translate(_LETTERS).split()


@dataclass(eq=False)
class Phrase:
    sign: Signature
    text: str
    order: int

    @cached_property
    def runs(self) -> list[bytes]:
        """Words that stand side by side wherever the phrase matches."""
        return [b" ".join(words_in(part.encode())) for part in _WILD.split(self.text)]

    @cached_property
    def words(self) -> set[bytes]:
        return set(b" ".join(self.runs).split())

    @cached_property
    def in_line(self) -> re.Pattern[str]:
        before = "(?<![a-z])" if self.text[0].isalpha() else ""
        return re.compile(before + _expression(self.text), re.IGNORECASE)

    @cached_property
    def in_block(self) -> re.Pattern[bytes]:
        """For lower-case lines that still have their tags. It starts with plain text, which is quick."""
        text = _LEADING_WILD.sub("", self.text.lower())
        return re.compile(_expression(text).encode(), re.MULTILINE)


def _expression(phrase: str) -> str:
    parts = [_TOKENS.get(part.strip() or part, re.escape(part)) for part in _TOKEN.split(phrase)]
    return "".join(parts) + ("(?![a-z])" if phrase[-1].isalpha() else "")


def spellings(phrase: str) -> Iterator[str]:
    """`a {b|c}` as `a b` and `a c`."""
    if choice := _CHOICE.search(phrase):
        for option in choice[1].split("|"):
            yield from spellings(phrase[: choice.start()] + option + phrase[choice.end() :])
    elif phrase:
        yield phrase


class Index:
    def __init__(self, signs: Iterable[Signature]) -> None:
        self._filed: dict[bytes, list[Phrase]] = {}
        rows = [(sign, text) for sign in signs for row in sign.rows() for text in spellings(row)]
        for order, (sign, text) in enumerate(rows):
            phrase = Phrase(sign, text, order)
            self._filed.setdefault(max(phrase.words, key=lambda w: (len(w), w)), []).append(phrase)
        self._keys = set(self._filed)

    def possible(self, data: bytes) -> list[Phrase]:
        """The phrases whose words all occur in the data, in the right order."""
        words = words_in(data)
        distinct = set(words)
        found = [p for key in distinct & self._keys for p in self._filed[key] if p.words <= distinct]
        text = b" ".join(words) if found else b""
        return [phrase for phrase in found if all(run in text for run in phrase.runs)]

    def search(self, line: str, raised: bool = False) -> tuple[Signature, dict[str, str]] | None:
        """The heaviest sign in a line, and what its phrase captured."""
        phrases = self.possible(line.encode(errors="replace"))
        for phrase in sorted(phrases, key=lambda p: (-p.sign.weight_when(raised), p.order)):
            match = phrase.in_line.search(line)
            if match and (raised or not _UNREAL.search(line, 0, match.start())):
                return phrase.sign, match.groupdict()
        return None


@cache
def known_signs() -> Index:
    return Index(TABLE)


@cache
def harmless_lines() -> Index:
    return Index([HARMLESS])
