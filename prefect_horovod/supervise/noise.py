"""Tells new output from what a hung job goes on printing. In doubt it is new: a wrong kill is worse."""

import re

_LONGEST_LINE_CHARS = 2048
_REMEMBERED = 512

_STALL = re.compile(
    r"One or more tensors were submitted|stall_inspector|^\W*(?:Missing|Stalled) (?:ranks|ops)"
    r"|\[(?:missing|ready) ranks:"
)
_STALLED_RANK = re.compile(r"\s*\d+!?: \[.*\]\s*$")
_TROUBLE = re.compile(
    r"error|exception|traceback|fail|fatal|timed? ?out|retry|refused|unreachable|unavailable|reset by peer"
    r"|cannot|can't|could ?n.t|unable|no route|broken pipe",
    re.IGNORECASE,
)
# Trouble that is counted, measured or denied, as in "0 failed", "timeouts 0" or "no errors", is a report.
_COUNTED = re.compile(
    r"(?:^|[,;(|] ?|with )\d+ (?:failed|failures?|errors?|exceptions?|timeouts?|timed out|retries)\b"
    r"|\b(?:no|zero|without|0) (?:\w+ )?(?:failures?|errors?|exceptions?|timeouts?|retries)\b"
    r"|(?:errors|failures|exceptions|timeouts|retries)\W{1,3}\d|(?:failed|error|timeout|retry)\W{1,3}0(?![\dx])"
    r"|error\w*(?: rate)?\W{1,3}\d*\.\d+(?![.\d])",
    re.IGNORECASE,
)
_WARNING = re.compile(r"warn|^\W*[WE]\d{4} |: [WE] ", re.IGNORECASE)
_TIME = re.compile(r"\d{2,4}[-/]\d\d[-/]\d{2,4}|\d+:\d\d:\d\d(?:[.,]\d+)?|\b1\d{9}(?:\.\d+)?|^[A-Z]\d{4} ")
# The numbers that change while a hung job repeats itself. Any other may count work that it has done.
_INCIDENTAL = re.compile(
    r"0x[0-9a-f]+|[<\[(]\d+[>\])]|(?:\d+\.){3}\d+(?::\d+)?|:\d+:\d+"
    r"|\b(?:try|tries|retry|retrying|attempt|errno|code|status|port|pid|fd|thread|rank|peer)\W{1,3}"
    r"\d+(?: ?(?:/|of) ?\d+)?|\d+(?:\.\d+)? ?(?:ms|s|secs?|seconds?|min|minutes?|times)\b(?!/)",
    re.IGNORECASE,
)


class NoiseFilter:
    """Remembers one stream's complaints, so that their repetitions aren't progress."""

    def __init__(self) -> None:
        self._seen: dict[str, None] = {}
        self._in_complaint = self._in_stall_report = False

    def has_news(self, lines: list[str], unfinished: str) -> bool:
        """`unfinished` comes again as a line once it is whole, so it isn't remembered yet."""
        news = False
        for line in lines:
            shape = self._complaint(line)
            news |= self._is_new(line, shape)
            if line.strip():
                self._in_complaint = shape is not None
                self._in_stall_report = self._is_of_stall(line)
            if shape is not None:
                self._seen.pop(shape, None)
                self._seen[shape] = None
                if len(self._seen) > _REMEMBERED:
                    del self._seen[next(iter(self._seen))]
        return news or self._is_new(unfinished, self._complaint(unfinished))

    def _is_new(self, line: str, shape: str | None) -> bool:
        return bool(line.strip()) and shape not in self._seen and not self._is_of_stall(line)

    def _is_of_stall(self, line: str) -> bool:
        line = line[:_LONGEST_LINE_CHARS]
        return bool(_STALL.search(line) or (self._in_stall_report and _STALLED_RANK.match(line)))

    def _complaint(self, line: str) -> str | None:
        """What a complaint's repetitions have in common. None for any other line."""
        line = line[:_LONGEST_LINE_CHARS]
        if _TROUBLE.search(line) and _TROUBLE.search(_COUNTED.sub("", line)):
            return _INCIDENTAL.sub("", _TIME.sub("", line))
        if _WARNING.search(line) or (self._in_complaint and line[:1].isspace()):
            return _TIME.sub("", line)
        return None
