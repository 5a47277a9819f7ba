"""Ranges such as `gpu[09-10,15]`, in the order written and with their zeros.

ClusterShell sorts what it expands and python-hostlist is under the GPL, so neither serves.
"""

import itertools
import math
import re
from collections.abc import Iterator

_BRACKETS = re.compile(r"\[([^\[\]]*)\]")
_SPAN = re.compile(r"\s*([0-9]{1,18})\s*(?:-\s*([0-9]{1,18})\s*)?")
_MAX_BRACKETS = 16


class NamePattern:
    """A name with any number of ranges in it. Its size is known before it is expanded."""

    def __init__(self, text: str) -> None:
        parts = _BRACKETS.split(text)
        if any("[" in part or "]" in part for part in parts[::2]):
            raise ValueError(f"the brackets in {text[:80]!r} don't pair up")
        if len(parts) // 2 > _MAX_BRACKETS:
            raise ValueError(f"{text[:80]!r} has more than {_MAX_BRACKETS} ranges")
        self._literals = parts[::2]
        self._ranges = [[_span(span) for span in part.split(",")] for part in parts[1::2]]
        self.size = math.prod(sum(len(numbers) for numbers, _ in spans) for spans in self._ranges)

    def __iter__(self) -> Iterator[str]:
        choices = (
            [f"{number:0{width}}" for numbers, width in spans for number in numbers] for spans in self._ranges
        )
        for chosen in itertools.product(*choices):
            yield "".join(a + b for a, b in zip(self._literals, (*chosen, ""), strict=True))


def _span(text: str) -> tuple[range, int]:
    """The numbers in `09-12`, and their width, which as in Slurm is that of the first."""
    match = _SPAN.fullmatch(text)
    if not match:
        raise ValueError(f"{text[:80]!r} is not a range: write it as in gpu[01-16,20]")
    first, last = match[1], match[2] or match[1]
    if int(last) < int(first):
        raise ValueError(f"the range {first}-{last} runs backwards")
    return range(int(first), int(last) + 1), len(first)
