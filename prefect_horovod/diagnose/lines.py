"""Lines without the tags and timestamps that launchers and collectors add, each with its writer."""

import json
import re
from collections.abc import Iterator
from typing import NamedTuple

from prefect_horovod.diagnose.blocks import OVERLAP, plain

_LONGEST_LINE = 4096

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


class Line(NamedTuple):
    text: str
    rank: int | None = None
    host: str | None = None


class _Style(NamedTuple):
    """The tags that can't be told from a single line."""

    labelled: bool
    labels_are_ranks: bool
    hosts: frozenset[str]


def split_lines(text: str) -> Iterator[Line]:
    style = _style_of(text)
    unfinished: dict[int, Line] = {}
    for raw in text.split("\n"):
        if raw.startswith('{"log":'):
            raw = _from_docker(raw)
        for line in _by_writer(raw, unfinished) if "<std" in raw else [Line(raw)]:
            line = _untagged(line, style)
            if len(line.text) <= _LONGEST_LINE:
                yield line
                continue
            for start in range(0, len(line.text), _LONGEST_LINE - OVERLAP):
                yield line._replace(text=line.text[start : start + _LONGEST_LINE])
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
        if following and len(text) < _LONGEST_LINE:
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
