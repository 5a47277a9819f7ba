"""Text from logs and hosts, made safe to store and to show, and split into pages."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

from prefect_horovod.model.text import clip

_LINE_CHARS = 1000

# An underscore inside a word is no markup, and escaping it would only make the source hard to search.
_MARKUP = re.compile(r"[\\`*\[\]<>|~&#!$]|(?<![^\W_])_|_(?![^\W_])|^[-+=]|(?<=\d)[.)](?= )")
_CODE_SPAN = re.compile(r"`([^`|]+)`")

T = TypeVar("T")

PAGE_BYTES = 900_000
"""With a page's heading and the request around it, under 1 MB."""


def log_line(raw: bytes) -> str:
    """A line as a terminal leaves it: of a progress bar, only the last state."""
    last = raw.rstrip(b"\r").rpartition(b"\r")[2]
    return clip(last[: 8 * _LINE_CHARS].decode(errors="replace").expandtabs(4), _LINE_CHARS)


def one_line(text: str, length: int = _LINE_CHARS) -> str:
    return " ".join(clip(text, length).split())


def escaped(text: str, length: int = _LINE_CHARS) -> str:
    """One line of Markdown that reads as `text`, also in a heading or a table's cell."""
    return _MARKUP.sub(r"\\\g<0>", one_line(text, length))


def advice(text: str) -> str:
    """Like `escaped`, but a `command` in backticks is set as code."""
    parts = _CODE_SPAN.split(one_line(text, 2 * _LINE_CHARS))
    return "".join(
        f"`{part}`" if number % 2 else _MARKUP.sub(r"\\\g<0>", part) for number, part in enumerate(parts)
    )


def code_block(lines: Iterable[str]) -> str:
    """A Markdown code block that no line can break out of."""
    text = "\n".join(clip(line, _LINE_CHARS) for line in lines)
    fence = "`" * (max(map(len, re.findall("`{3,}", text)), default=2) + 1)
    return f"{fence}text\n{text}\n{fence}"


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """A Markdown table. The cells are Markdown already."""
    return "\n".join(f"| {' | '.join(row)} |" for row in [headings, ["---"] * len(headings), *rows])


def paragraphs(*parts: str | None) -> str:
    return "\n\n".join(part for part in parts if part)


def stored_size(item: object) -> int:
    """Its bytes as JSON at worst, which is with every character outside ASCII escaped."""
    return len(json.dumps(item)) + 4


def pages(items: Iterable[T]) -> Iterator[list[T]]:
    """The items in lists that each fit one artifact."""
    page: list[T] = []
    room = PAGE_BYTES
    for item in items:
        size = stored_size(item)
        if size > room and page:
            yield page
            page, room = [], PAGE_BYTES
        page.append(item)
        room -= size
    if page:
        yield page
