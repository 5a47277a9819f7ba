"""The grammar of one line of a host list. It raises ValueError, to which the caller adds the place."""

import ipaddress
import re
from collections.abc import Iterator
from dataclasses import dataclass

MAX_SLOTS = 100_000
# Enough for a range that lists 100,000 numbers one by one.
MAX_WORD_LENGTH = 2**20
MAX_WORDS_A_HOST = 16

# Possessive, or the search would keep a way back from every character.
_WORD = re.compile(r"([\s,;]*+)((?:[^\s,;\[]++|\[[^\[\]]*+\]|\[++)++)")
_NUMBER = re.compile(r"[-+]?[0-9]+(?:\.[0-9]+)?")
_BRACKETED_ADDRESS = re.compile(r"\[([^\[\]]*:[^\[\]]*)\](?::(.*))?")
_SPACED_COLON = re.compile(r"(?<=[^\s:]) ?: (?=[0-9]+(?:[ ,;]|$))|(?<=[^\s:]) :(?=[0-9]+(?:[ ,;]|$))")
# Host, slots, queue and processors. LSF's `a 2 b 2` has four words too, but ends in a count.
_GRID_ENGINE = re.compile(
    r"([^\s,;]+) ([0-9]+) (?:[\w.-]+\.q(?:@\S+)?(?: \S+)?|[\w.@-]+ (?![0-9]+[,;]?$)[^\s=]+)"
)
# MPICH's, whose value can have commas in it.
_BINDING = re.compile(r" binding=\S+")
_OPTIONS = {
    **dict.fromkeys(["slots", "slot", "count", "cpu"], "slots"),
    **dict.fromkeys(["max_slots", "max_count", "max_cpu", "slots_max", "count_max", "cpu_max"], "max_slots"),
    **dict.fromkeys(["user", "username", "user_name"], "user"),
    "port": "port",
}
# MPI's own hints on interfaces and hardware, which say nothing of where ranks go.
_PASSED_OVER = {"ifhn", "boards", "sockets", "cores", "sockets_per_board", "cores_per_socket"}


@dataclass(slots=True)
class Entry:
    """One mention of a host, or of a range of hosts."""

    pattern: str
    slots: int | None = None
    max_slots: int | None = None
    user: str | None = None
    port: int | None = None
    # Grid Engine has a row for each queue on a host, so its counts add up.
    adds: bool = False
    follows_space: bool = False

    def set(self, option: str, text: str) -> None:
        value = text if option == "user" else _port(text) if option == "port" else slot_count(text)
        if getattr(self, option) not in (None, value):
            both = f"{getattr(self, option)!r} and {value!r}"
            raise ValueError(f"{self.pattern[:80]!r} has two values for {option}: {both}")
        setattr(self, option, value)


def read_entries(line: str) -> Iterator[Entry]:
    """`line` has no comment, and single spaces between its words."""
    if row := _GRID_ENGINE.fullmatch(line):
        yield Entry(row[1], slots=slot_count(row[2]), adds=True)
        return
    line = _BINDING.sub("", line)
    line = _SPACED_COLON.sub(":", line.replace(" =", "=").replace("= ", "="))
    entry, words = None, 0
    for match in _WORD.finditer(line.rstrip(" ,;")):
        gap, word = match[1], match[2].strip("\"'")
        if len(word) > MAX_WORD_LENGTH:
            raise ValueError(f"{word[:80]!r}... is longer than the limit of {MAX_WORD_LENGTH:,} characters")
        if (words := words + 1) > MAX_WORDS_A_HOST:
            raise ValueError(f"a host has more words than the limit of {MAX_WORDS_A_HOST}")
        if not word:
            continue
        if word.startswith("-") and not (entry and _NUMBER.fullmatch(word)):
            raise ValueError(f"{word[:80]!r} is not a host name: it starts with '-'")
        if "=" in word or _NUMBER.fullmatch(word):
            if entry is None:
                raise ValueError(f"{word[:80]!r} has no host before it")
            if "=" not in word and gap != " ":
                raise ValueError(f"{word[:80]!r} may be a host or a count: write a count as in name:4")
            _describe(entry, word)
        else:
            if entry:
                yield _finished(entry)
            entry, words = _host(word), 0
            entry.follows_space = gap == " "
    if entry:
        yield _finished(entry)


def slot_count(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,18}", text) or not 1 <= int(text) <= MAX_SLOTS:
        raise ValueError(f"slots must be a whole number from 1 to {MAX_SLOTS:,}, not {text[:80]!r}")
    return int(text)


def _port(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,5}", text) or not 1 <= int(text) <= 65535:
        raise ValueError(f"a port must be a whole number from 1 to 65535, not {text[:80]!r}")
    return int(text)


def _host(word: str) -> Entry:
    """`[user@]name[:slots]`, where an IPv6 address needs brackets to take a count."""
    user, at, rest = word.rpartition("@")
    slots: str | None
    if address := _BRACKETED_ADDRESS.fullmatch(rest):
        name, slots = address[1], address[2]
    elif rest.count(":") == 1:
        name, slots = rest.split(":")
    else:
        name, slots = rest, None
    if ":" in name:
        try:
            ipaddress.IPv6Address(name)
        except ValueError:
            raise ValueError(f"{rest[:80]!r} is not name:slots, an IPv6 address or [address]:slots") from None
    if name.lower() in ("slots", "max_slots", "max-slots"):
        raise ValueError(f"{name!r} is not a host: write a count as in slots=4, and # before a heading")
    return Entry(name, slots=None if slots is None else slot_count(slots), user=user if at else None)


def _describe(entry: Entry, word: str) -> None:
    """Apply `option=value`, or a count on its own, to the host before it."""
    key, equals, value = word.partition("=")
    spelling = key.lower().replace("-", "_")
    if not equals:
        entry.set("slots", word)
    elif spelling in _OPTIONS:
        entry.set(_OPTIONS[spelling], value.strip("\"'"))
    elif spelling not in _PASSED_OVER:
        raise ValueError(f"{key[:80]!r} is not an option of a host: use slots, max_slots, port or user")


def _finished(entry: Entry) -> Entry:
    if entry.max_slots is not None:
        entry.slots = entry.slots or entry.max_slots
        if entry.slots > entry.max_slots:
            raise ValueError(f"slots={entry.slots} is more than max_slots={entry.max_slots}")
    return entry
