"""From a log's bytes, however they were saved, to whole lines without tags, each with its writer."""

import codecs
import json
import re
import zlib
from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import IO, NamedTuple

from prefect_horovod.model.errors import BadInput

BLOCK_BYTES = 128 * 1024
_OVERLAP_BYTES = 400
"""A long line is cut into pieces that share this much, so that no phrase is split."""

_GZIP = b"\x1f\x8b\x08"
_ARCHIVES = (b"PK\x03\x04", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ\0", b"BZh91AY")
# Syslog and CloudWatch write a control character as # and its octal number.
_ESCAPE = re.compile(rb"\x1b\[[0-9;?]{0,30}[A-Za-z]|\x1b\][^\x07\x1b\n]{0,500}(?:\x07|\x1b\\)")
_OCTAL = {b"#033": b"\x1b", b"#011": b"\t", b"#015": b"\r"}

_LONGEST_LINE_CHARS = 4096

# `[1,3]<stderr>:`, `[3]<stderr>:`, and SageMaker's `[1,mpirank:3,algo-1]<stderr>:`.
_MPI_TAG = re.compile(
    r"\[(?:[\w.@-]{1,300},)?(?:mpirank:)?(\d{1,7})(?:,([\w.-]{1,253}))?\]"
    r"(?:\[([\w.-]{1,253}):\d+\])?<std(?:out|err|diag)>:"
)
_TORCH_TAG = re.compile(r"\[rank(\d{1,7})\]: ?")
_MVAPICH_TAG = re.compile(r"\[([\w.-]{1,253}):mpi_rank_(\d{1,7})\]")
_OWN_TAG = re.compile(r" ?(?:\[rank[ =:]{0,2}(\d{1,7})(?:/\d+)?\]:?|rank[ =]?(\d{1,7}):) ", re.IGNORECASE)
# pdsh, and so DeepSpeed, puts the host first. Only what follows tells that from any other word and colon.
_PDSH = re.compile(
    r"^(?!rank|\d+:)([\w.-]{0,200}\d[\w.-]{0,50}|localhost|master|worker): "
    r"(?:Traceback|\[rank\d|\[\d{4}-\d\d|\S+:\d+:\d+ \[)",
    re.MULTILINE | re.IGNORECASE,
)
_TORCHRUN = re.compile(r"torch[./]distributed[./]elastic")
# `srun --label` and MPICH's -prepend-rank. A line of Horovod's stall report is `3: [tensor]`.
_LABEL = re.compile(
    r"^ {0,4}(?:(\d{1,5}):(?! \[[^\]\n]*\] *$)|\[(\d{1,5})\])(?: |$)(Traceback)?", re.MULTILINE
)
_COLLECTORS = re.compile(
    r"""(?:
      \[?(?:\d{2,4}[-/]\d\d[-/]\d{2,4},?[T\ _]|(?:[A-Z][a-z]{2}\ ){1,2}\ ?\d\d?\ )?\d\d:\d\d:\d\d
        (?:[.,]\d+)?(?:\ ?(?:Z|UTC|[+-]\d\d:?\d\d)|\ \d{4})?\]?:?(?:[\ \t](?:[|-]\ )?|(?=\[)|$)  # a time
    | 1\d{12}[,\t] | \[\ *\d+\.\d{3,}\]\                # milliseconds since 1970; seconds since boot
    | 1\d{9}\.\d+\  | [\w.-]{1,80}\ [\w.-]{1,80}\[\d+\]:\   # seconds since 1970; syslog
    | \{\w+\.py:\d+\}\ [A-Z]+\ -\  | [A-Z]+\ +\|\ (?:Task|Flow)\ run\ '[^']*'\ -\   # Airflow, Prefect
    | std(?:out|err)\ [FP]\  | \[pod/\S+\]\             # Kubernetes
    | [\w.-]{1,80}[-_][\w.-]{1,80}\ +\|\|?\             # Docker Compose, Determined
    | \(\w+\ pid=\d+[^)]{0,40}\)\  | \[default\d+\]:    # Ray, torchrun's --tee
    ){1,4}""",
    re.VERBOSE,
)
# Open MPI's `[host:pid]`, NCCL's `host:pid:thread [gpu]`, and syslog's `host kernel:`.
_HOST = re.compile(
    r" ?(?:\[(\w[\w.-]*):\d{2,} *(?::\d+(?::\d+)?)?\] ?|(\w[\w.-]*):\d+:\d+ \[\d+\] |(\w[\w.-]*) kernel: )"
)

# The first line of a message that goes on, and its last.
_WRAPPED = {
    r"^Process name:": r"^Exit code:",
    r"due to process rank \d+ with PID \d+ on$": r"exiting|calling",
    r"noticed that process rank(?!.*signal \d)": r"(?:^|signal )\d",
    r"^=\s+(?:RANK|PID) \d+ .*RUNNING AT": r"EXIT (?:CODE|STATUS)|KILLED BY",
    r"^Root Cause \(first": r"^exitcode",
    r"daemon located on node:$": r"^hostname:",
    r"was unable to (?:launch|start) the specified application as it": r"^Node:",
    r"was unable to find the specified executable": r"^Node:",
    r"does not know how to route a message": r"^target node:",
    r"^A system call failed during shared memory": r"^Error:",
    r"^Open MPI (?:detected|accepted) an? (?:inbound|TCP)": r"[Hh]ost(?:name)?:",
}
_FIRST_LINE = re.compile("|".join(f"({first})" for first in _WRAPPED))
_LAST_LINES = list(_WRAPPED.values())
_LONGEST_BANNER_LINES = 12
_RULE = re.compile(r"-{50,}$")
_PROSE = re.compile(r"[A-Za-z][\w:,]*(?: [\w,'-]+){3}")


def read_blocks(stream: IO[bytes]) -> Iterator[bytes]:
    """The log in blocks of bounded size that end where a line does, if they can."""
    held = b""
    for chunk in _as_utf8(_unpacked(iter(partial(stream.read, BLOCK_BYTES), b""))):
        data = held + chunk
        end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        if len(data) < BLOCK_BYTES:
            held = data
        elif len(data) - end > BLOCK_BYTES // 2:
            yield plain(data) + b"\n"
            held = data[-_OVERLAP_BYTES:]
        else:
            yield plain(data[:end])
            held = data[end:]
    yield plain(held)


def plain(block: bytes) -> bytes:
    """The block without colour codes and NULs, and with one kind of line end."""
    if b"\0" in block:
        block = block.replace(b"\0", b"")
    if b"#" in block:
        for octal, character in _OCTAL.items():
            block = block.replace(octal, character)
    if b"\x1b" in block:
        block = _ESCAPE.sub(b"", block)
    return block.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in block else block


def _unpacked(chunks: Iterator[bytes]) -> Iterator[bytes]:
    first = next(chunks, b"")
    if first.startswith(_ARCHIVES):
        raise BadInput("the log is in an archive: unpack it first")
    chunks = chain([first], chunks)
    return _gunzipped(chunks) if first.startswith(_GZIP) else chunks


def _gunzipped(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """Unlike the gzip module, this reads a file that is still being written as far as it goes."""
    member = zlib.decompressobj(zlib.MAX_WBITS + 16)
    try:
        for packed in chunks:
            while packed:
                if member.eof:
                    member = zlib.decompressobj(zlib.MAX_WBITS + 16)
                yield member.decompress(packed, BLOCK_BYTES)
                packed = member.unused_data if member.eof else member.unconsumed_tail
        yield member.flush()
    except zlib.error as error:
        raise BadInput(f"the log is a damaged gzip file: {error}") from None


def _as_utf8(chunks: Iterator[bytes]) -> Iterator[bytes]:
    # Without a mark, wide text reads well enough once its NULs are dropped.
    first = next(chunks, b"")
    if first.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encoding = "utf-32"
    elif first.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    else:
        return chain([first.removeprefix(codecs.BOM_UTF8)], chunks)
    return (text.encode() for text in codecs.iterdecode(chain([first], chunks), encoding, "replace"))


class Line(NamedTuple):
    """A line of a log, with the rank and the host that wrote it, if its tags say."""

    text: str
    rank: int | None = None
    host: str | None = None


class _Style(NamedTuple):
    """The tags that can't be told from a single line."""

    labelled: bool
    labels_are_ranks: bool
    hosts: frozenset[str]


def split_lines(text: str) -> Iterator[Line]:
    """The text's lines, without the tags and timestamps that launchers and collectors add."""
    style = _style_of(text)
    unfinished: dict[int, Line] = {}
    for raw in text.split("\n"):
        if raw.startswith('{"log":'):
            raw = _from_docker(raw)
        for line in _by_writer(raw, unfinished) if "<std" in raw else [Line(raw)]:
            line = _untagged(line, style)
            if len(line.text) <= _LONGEST_LINE_CHARS:
                yield line
                continue
            for start in range(0, len(line.text), _LONGEST_LINE_CHARS - _OVERLAP_BYTES):
                yield line._replace(text=line.text[start : start + _LONGEST_LINE_CHARS])
    for line in unfinished.values():
        yield _untagged(line, style)


def _style_of(text: str) -> _Style:
    starts = "\n".join(_uncollected(line[:200]) for line in text.split("\n"))
    # Under srun, each torchrun is one task with many ranks.
    return _Style(_has_labels(starts), not _TORCHRUN.search(text), frozenset(_PDSH.findall(starts)))


def _has_labels(text: str) -> bool:
    """Numbered lists and step counts look like labels too, but they neither repeat nor start at 0."""
    labels = _LABEL.findall(text)
    if any(traceback for _, _, traceback in labels):
        return True
    like_ranks = len(set(labels)) < len(labels) or ("", "0", "") in labels
    return like_ranks and len(labels) * 4 > text.count("\n")


def _from_docker(raw: str) -> str:
    try:
        return plain(str(json.loads(raw)["log"]).encode(errors="replace")).decode().rstrip("\n")
    except (ValueError, RecursionError):
        return raw


def _by_writer(raw: str, unfinished: dict[int, Line]) -> Iterator[Line]:
    """mpirun tags each write, so one line can hold pieces of several ranks' lines. Only the last is ended."""
    tags = list(_MPI_TAG.finditer(raw))
    if not tags:
        yield Line(raw)
        return
    if before := raw[: tags[0].start()]:
        yield Line(before)
    for tag, following in zip(tags, [*tags[1:], None], strict=True):
        rank, text = int(tag[1]), raw[tag.end() : following.start() if following else None]
        if (earlier := unfinished.pop(rank, None)) and earlier.text.endswith("]"):
            yield earlier  # A progress bar, which never ends its line.
        elif earlier:
            text = earlier.text + text
        line = Line(text, rank, tag[2] or tag[3])
        if following and len(text) < _LONGEST_LINE_CHARS:
            unfinished[rank] = line
        else:
            yield line


def _untagged(line: Line, style: _Style) -> Line:
    text, rank, host = line
    if text[:1] == " " and text[1:2] != " ":  # Open MPI 5 puts a space after its tag.
        text = text[1:]
    text = _uncollected(text)
    if style.hosts and (name := text.partition(":")[0]) in style.hosts:
        text, host = _uncollected(text[len(name) + 2 :]), name
    if style.labelled and (label := _LABEL.match(text)):
        text = _uncollected(text[label.start(3) if label[3] else label.end() :])
        rank = int(label[1] or label[2]) if rank is None and style.labels_are_ranks else rank
    if tag := _TORCH_TAG.search(text, 0, 120) or _OWN_TAG.match(text):
        text = text[tag.end() :]
        rank = int(tag[tag.lastindex or 1]) if line.rank is None else rank
    if tag := _MVAPICH_TAG.match(text):
        return Line(text[tag.end() :], int(tag[2]), tag[1])
    if prefix := _HOST.match(text):
        text, host = text[prefix.end() :], host or prefix[prefix.lastindex or 1]
    return Line(text, rank, host)


def _uncollected(text: str) -> str:
    prefix = _COLLECTORS.match(text)
    return text[prefix.end() :] if prefix else text


class Banners:
    """Joins the messages that launchers wrap over several lines."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._last_line = ""
        self._banner: list[str] | None = None

    def around(self) -> list[str]:
        """The banner between rows of dashes that the latest line is in. It grows as the rest is read."""
        return self._banner or []

    def unwrap(self, text: str) -> str:
        """The whole message if this line ends one, or else the line."""
        if _RULE.match(text):
            self._banner = []
        elif self._banner is not None:
            self._banner.append(text[:300])
            if len(self._banner) >= _LONGEST_BANNER_LINES or not _PROSE.match(self._banner[0]):
                self._banner = None
        if first := _FIRST_LINE.search(text):
            self._lines, self._last_line = [text], _LAST_LINES[(first.lastindex or 1) - 1]
        elif self._lines:
            self._lines.append(text)
            if re.search(self._last_line, text):
                text, self._lines = " ".join(self._lines), []
            elif len(self._lines) > _LONGEST_BANNER_LINES:
                self._lines = []
        return text
