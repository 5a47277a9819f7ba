"""Python's tracebacks: put together from one rank's lines, and read for the user's own frame."""

import re
from collections import deque
from collections.abc import Iterable, Sequence

from prefect_horovod.model.stacks import Frame

START = "Traceback (most recent call last)"

_FRAME = re.compile(r'File "([^"]{1,1000})", line (\d{1,9})(?:,? in (\S+))?')
_ANY_EXCEPTION = re.compile(
    r"((?:[A-Za-z_][\w<>]*\.)*_?[A-Z]\w*[a-z]\w*|\w+\.(?:\w*error|timeout))(?:: .*|:)?$"
)
_NAMED_EXCEPTION = re.compile(
    r"(?:[A-Za-z_]\w*\.)*(?:_?[A-Z]\w*Error|\w*Exception)(?: \(see above for traceback\))?: "
    r"(?!\d+\.\d)"  # `MeanSquaredError: 0.12` is a metric.
)
_LIBRARY = re.compile(
    r"[/\\](?:site|dist)-packages[/\\]|[/\\]lib(?:64)?[/\\]python\d|^<(?!string|stdin)|\.egg/|/bin/[\w-]+$"
    r"|\.(?:cc|cu|cpp|h|pyx)$"
)
_OURS = re.compile(r"prefect.horovod[^/]*/(?:.*/)?agent/|/sitecustomize\.py$")
# Python indents a traceback, and Rich draws a box around it.
_INSIDE = ("  ", "│", "╰")
_MOST_STRAYS = 100


class Traceback:
    """Takes lines until one of them is the exception."""

    def __init__(self, first_line: str, line_before: str) -> None:
        self.line_before = line_before
        self.lines: deque[str] = deque([START + ":"], maxlen=120)
        self._strays = 0
        # Whatever stood before the first line, such as a pod's name, stands before the others too.
        self._margin = max(0, first_line.find("╭" if "╭" in first_line else START))
        self._lead = first_line[: self._margin][:1]

    @property
    def abandoned(self) -> bool:
        return self._strays > _MOST_STRAYS

    def take(self, line: str) -> bool:
        """Whether the line is a frame or its source."""
        text = self._unindented(line)
        if is_frame(line) or text.startswith(_INSIDE) or is_frame(self.lines[-1]):
            self.lines.append(text[:300])
            return True
        self._strays += 1
        return False

    def exception_in(self, line: str) -> str | None:
        for text in (self._unindented(line), line):
            if text.startswith("    ") and not is_exception(text.strip()):
                return None
            match = _ANY_EXCEPTION.match(text.strip())
            if match and len(self.lines) > 1 and (not self._strays or _sounds_raised(match[1])):
                return None if match[1] in ("Warning", "Epoch", "Loss", "Step") else text.strip()
        return None

    def _unindented(self, line: str) -> str:
        return line[self._margin :] if line.startswith(self._lead) else line


def _sounds_raised(name: str) -> bool:
    return "." in name or name.endswith(("Error", "Exception", "Interrupt", "Iteration", "Exit"))


def is_frame(line: str) -> bool:
    return 'File "' in line and bool(_FRAME.search(line))


def is_exception(line: str) -> bool:
    """For an exception whose traceback is cut off or mixed with another's."""
    return bool(_NAMED_EXCEPTION.match(line))


def frames_in(lines: Iterable[str]) -> list[Frame]:
    """Innermost first."""
    found = [match for line in lines if (match := _FRAME.search(line))]
    return [Frame(file=m[1], line=int(m[2]), function=m[3] or "<module>") for m in reversed(found)]


def in_library(frame: Frame) -> bool:
    return bool(_LIBRARY.search(frame.file))


def users_frame(frames: Sequence[Frame]) -> Frame | None:
    """The innermost frame outside installed libraries, or else the innermost of all."""
    theirs = [frame for frame in frames if not _OURS.search(frame.file)]
    return next((frame for frame in theirs if not in_library(frame)), theirs[0] if theirs else None)
