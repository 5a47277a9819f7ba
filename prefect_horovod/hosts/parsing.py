"""The text of a host list, in any form, to hosts."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from prefect_horovod.hosts.entries import Entry, read_entries
from prefect_horovod.hosts.ranges import NamePattern
from prefect_horovod.model.base import first_problem
from prefect_horovod.model.errors import BadInput
from prefect_horovod.model.host import Host

MAX_HOSTS = 100_000
# PBS and LSF name a host once for each slot.
MAX_ENTRIES = 1_000_000

_INVISIBLE = re.compile("[\ufeff\u200b\u200e\u200f\u2060\x1a]")
_COMMENT = re.compile(r"#|(?<!:)//")
_COMMENT_LINE = re.compile(r"^[ \t]*(?:#|//).*", re.MULTILINE)
_JSON = re.compile(r"^[ \t]*+(?:\{|\[\s*+[\"{\]])", re.MULTILINE)


class EmptyList(BadInput):
    """Wrong where a person wrote the list, but only early where hosts are still on their way."""


def parse_hosts(text: str, origin: str, *, counts_add: bool = False) -> list[Host]:
    """`origin` names the text in messages. With `counts_add`, a host's several counts are summed."""
    text = _INVISIBLE.sub("", text).replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    tally = _Tally(origin, counts_add)
    tally.add_all(_json_entries(text, origin) if _JSON.search(text) else _line_entries(text, origin))
    if not (hosts := tally.hosts()):
        raise EmptyList(f"{origin} names no hosts")
    return hosts


@contextmanager
def blamed_on(place: str) -> Iterator[None]:
    """Turn a ValueError into a BadInput that says where."""
    try:
        yield
    except ValueError as error:
        raise _bad_input(place, error) from None


def _bad_input(place: str, error: ValueError) -> BadInput:
    if isinstance(error, BadInput):
        return error
    if isinstance(error, ValidationError):
        return BadInput(f"{place}: {first_problem(error).partition(': ')[2]}")
    return BadInput(f"{place}: {error}")


def _line_entries(text: str, origin: str) -> Iterator[tuple[str, Entry]]:
    raw_lines = text.split("\n")
    if len(raw_lines) > MAX_ENTRIES + 1:
        raise BadInput(f"{origin} has more lines than the limit of {MAX_ENTRIES:,}")
    cleaned = (" ".join(_COMMENT.split(line, maxsplit=1)[0].split()) for line in raw_lines)
    lines = ((number, line) for number, line in enumerate(cleaned, 1) if line.strip(" ,;"))
    first_two = list(itertools.islice(lines, 2))
    for number, line in itertools.chain(first_two, lines):
        place = f"line {number}"
        try:
            for entry in read_entries(line):
                # Among other lines, loose words are as likely a title, or a row of /etc/hosts.
                if len(first_two) > 1 and entry.follows_space and entry.slots is None:
                    raise ValueError(
                        f"{line[:80]!r} may be several hosts or one with a remark: "
                        "put a comma between hosts, and # before a remark"
                    )
                yield place, entry
        except ValueError as error:
            raise _bad_input(f"{origin}, {place}", error) from None


def _json_entries(text: str, origin: str) -> Iterator[tuple[str, Entry]]:
    """SageMaker's resourceconfig.json and SM_HOSTS, and what `prefect-horovod hosts --json` prints."""
    if sum(map(text.count, "[{,")) > MAX_ENTRIES:
        raise BadInput(f"{origin}: the JSON has more values than the limit of {MAX_ENTRIES:,}")
    try:
        document = json.loads(_COMMENT_LINE.sub("", text))
    except json.JSONDecodeError as error:
        raise BadInput(
            f"{origin}, line {error.lineno}: this looks like JSON, but isn't valid: {error.msg}"
        ) from None
    except (RecursionError, ValueError):
        raise BadInput(f"{origin}: the JSON is nested too deeply, or has too long a number") from None
    items = document.get("hosts") if isinstance(document, dict) else document
    if not isinstance(items, list):
        raise BadInput(f'{origin}: the JSON must be a list, or have one under "hosts"')
    for number, item in enumerate(items, 1):
        with blamed_on(f"{origin}, item {number}"):
            entry = _json_entry(item)
        yield f"item {number}", entry


def _json_entry(item: Any) -> Entry:
    fields = {"name": item} if isinstance(item, str) else item
    if not isinstance(fields, dict) or not isinstance(fields.get("name"), str):
        raise ValueError('a host must be a string, or an object with a "name"')
    entries = list(read_entries(" ".join(fields["name"].split())))
    if len(entries) != 1:
        raise ValueError(f"{fields['name'][:80]!r} is not one host")
    for key, value in fields.items():
        if key not in ("name", "slots", "user", "port"):
            raise ValueError(f"{key[:80]!r} is not a field of a host: use name, slots, user or port")
        if key != "name" and value is not None:
            entries[0].set(key, str(value))
    return entries[0]


@dataclass(slots=True)
class _Mentions:
    """All that a list has said of one host."""

    place: str
    first: Entry
    total: int


class _Tally:
    """Merges the mentions of each host, keeping the order of the first ones."""

    def __init__(self, origin: str, counts_add: bool) -> None:
        self._origin = origin
        self._counts_add = counts_add
        self._mentions: dict[str, _Mentions] = {}
        self._from_ranges = 0

    def add_all(self, entries: Iterable[tuple[str, Entry]]) -> None:
        for number, (place, entry) in enumerate(entries, 1):
            try:
                if number > MAX_ENTRIES:
                    raise ValueError(f"the list has more entries than the limit of {MAX_ENTRIES:,}")
                for name in self._names(entry.pattern):
                    self._add(name, place, entry)
            except ValueError as error:
                raise _bad_input(f"{self._origin}, {place}", error) from None

    def hosts(self) -> list[Host]:
        # Bare names of which some repeat are a name a slot, so there a single mention means one slot.
        mentions = self._mentions.values()
        name_a_slot = all(m.first.slots is None for m in mentions) and any(m.total > 1 for m in mentions)
        hosts = []
        for name, seen in self._mentions.items():
            counted = name_a_slot or seen.first.slots is not None or seen.total > 1
            slots = seen.total if counted else None
            try:
                hosts.append(Host(name=name, slots=slots, user=seen.first.user, port=seen.first.port))
            except ValueError as error:
                raise _bad_input(f"{self._origin}, {seen.place}", error) from None
        return hosts

    def _names(self, text: str) -> Iterable[str]:
        if "[" not in text and "]" not in text:
            return (text,)
        pattern = NamePattern(text)
        self._from_ranges += pattern.size
        if self._from_ranges > MAX_HOSTS:
            raise ValueError(f"{text[:80]!r} takes the list past the limit of {MAX_HOSTS:,} hosts")
        return pattern

    def _add(self, name: str, place: str, entry: Entry) -> None:
        seen = self._mentions.get(name)
        if seen is None:
            if len(self._mentions) == MAX_HOSTS:
                raise ValueError(f"the list goes past the limit of {MAX_HOSTS:,} hosts")
            if len(name) > 253:
                raise ValueError(f"{name[:80]!r}... is too long for a host name")
            self._mentions[name] = _Mentions(place, entry, entry.slots or 1)
            return
        first = seen.first
        bare = entry.slots is None and first.slots is None
        adds = bare or self._counts_add or (entry.adds and first.adds)
        for option in ("user", "port") if adds else ("user", "port", "slots"):
            now, before = getattr(entry, option), getattr(first, option)
            if now != before:
                raise ValueError(
                    f"{name[:80]!r} has {_said(option, now)} here, but {_said(option, before)} "
                    f"{'earlier' if seen.place == place else 'at ' + seen.place}: keep one of them"
                )
        if adds:
            seen.total += entry.slots or 1


def _said(option: str, value: object) -> str:
    return f"no {option}" if value is None else f"{option}={value!r}"
