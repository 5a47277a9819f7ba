"""What launchers say over several lines: who failed, and where each rank runs."""

import re

from prefect_horovod.diagnose.lines import Line
from prefect_horovod.diagnose.matches import MOST_RANKS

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
_LONGEST = 12
_RULE = re.compile(r"-{50,}$")
_PROSE = re.compile(r"[A-Za-z][\w:,]*(?: [\w,'-]+){3}")

_NODE = re.compile(r"^Data for node: ([\w.-]+)")
_MAPPED = re.compile(r"^Process (?:OMPI )?jobid: .* Process rank: (\d{1,7})")
_COMMUNICATOR = re.compile(r"comm 0x\w+ rank (\d{1,5}) nranks (\d{1,5})", re.IGNORECASE)
_SIZE = re.compile(r"(?:(?:mpirun|mpiexec|horovodrun)\b.{0,2000}? -np?| nranks) (\d{1,5})\b")


class Banners:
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
            if len(self._banner) >= _LONGEST or not _PROSE.match(self._banner[0]):
                self._banner = None
        if first := _FIRST_LINE.search(text):
            self._lines, self._last_line = [text], _LAST_LINES[(first.lastindex or 1) - 1]
        elif self._lines:
            self._lines.append(text)
            if re.search(self._last_line, text):
                text, self._lines = " ".join(self._lines), []
            elif len(self._lines) > _LONGEST:
                self._lines = []
        return text


class RankMap:
    """The job's ranks and their hosts, as far as the log shows them."""

    def __init__(self) -> None:
        self.size = 0
        self._hosts: dict[int, str] = {}
        self._node = ""
        self._largest: dict[int, str] = {}
        self._largest_size = 0

    @property
    def hosts(self) -> dict[int, str]:
        """NCCL's numbers are the job's only in a communicator of all ranks."""
        return (self._largest if self._largest_size >= self.size else {}) | self._hosts

    def take(self, line: Line, text: str) -> None:
        rank, host = line.rank, line.host
        if node := _NODE.match(text):
            self._node = node[1]
        elif mapped := _MAPPED.match(text):
            rank, host = int(mapped[1]), self._node
        elif ("-n" in text or "nranks" in text) and (size := _SIZE.search(text)):
            self.size = max(self.size, min(int(size[1]), MOST_RANKS))
        if rank is not None and rank < MOST_RANKS:
            self.size = max(self.size, rank + 1)
            if host:
                self._hosts.setdefault(rank, host)
        if host and "comm 0x" in text and (member := _COMMUNICATOR.search(text)):
            self._join(int(member[1]), int(member[2]), host)

    def _join(self, rank: int, size: int, host: str) -> None:
        if size > self._largest_size:
            self._largest, self._largest_size = {}, size
        if size == self._largest_size:
            self._largest.setdefault(rank, host)
