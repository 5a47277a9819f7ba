"""Splits what is too large for one artifact."""

import json
from collections.abc import Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")

PAGE_BYTES = 900_000
"""With a page's heading and the request around it, under 1 MB."""


def stored_size(item: object) -> int:
    """Its bytes as JSON at worst, which is with every character outside ASCII escaped."""
    return len(json.dumps(item)) + 4


def pages(items: Iterable[T]) -> Iterator[list[T]]:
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
