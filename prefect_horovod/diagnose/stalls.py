"""Who is missing, by Horovod's stall report in each of its three formats, or by PyTorch's barrier."""

import re
from dataclasses import dataclass, field

from prefect_horovod.diagnose.matches import MOST_RANKS

_HEADING = "submitted to be reduced, gathered or broadcasted"
_BY_TENSOR = re.compile(r"\[(missing|ready) ranks: ([\d, ]+)", re.IGNORECASE)
_BY_RANK = re.compile(r"(?:^|ranks:|: |\] )\s*(\d{1,7})!?: \[([^\]]*)")
_BARRIER = re.compile(r"Ranks? ([\d, ]+) failed to pass monitoredBarrier")
_MOST_TENSORS = 100


def late_for_barrier(line: str) -> set[int]:
    return {int(rank) for ranks in _BARRIER.findall(line) for rank in re.findall(r"\d{1,7}", ranks)}


@dataclass
class Stall:
    lines: list[str] = field(default_factory=list)
    _missing: dict[str, set[int]] = field(default_factory=dict)
    """For each tensor, the ranks that haven't submitted it."""
    _ready: set[int] = field(default_factory=set)

    @staticmethod
    def begins(line: str) -> bool:
        return _HEADING in line

    def take(self, line: str) -> bool:
        """Whether the line lists ranks."""
        if listed := _BY_TENSOR.findall(line):
            for kind, numbers in listed:
                ranks = {int(number) for number in re.findall(r"\d{1,7}", numbers)}
                if kind.lower() == "missing":
                    self._add(numbers, ranks)
                elif len(self._ready) < MOST_RANKS:
                    self._ready |= ranks
        elif by_rank := _BY_RANK.search(line):
            for tensor in by_rank[2].replace(" ...", "").split(", "):
                self._add(tensor, {int(by_rank[1])})
        else:
            return False
        if len(self.lines) < 4:
            self.lines.append(line)
        return True

    def _add(self, tensor: str, ranks: set[int]) -> None:
        if tensor in self._missing or len(self._missing) < _MOST_TENSORS:
            known = self._missing.setdefault(tensor, set())
            if len(known) < MOST_RANKS:
                known |= ranks

    def absent(self, size: int) -> set[int]:
        """The ranks that wait in no collective. If there are none, the ranks wait for each other."""
        if self._missing:
            return set.intersection(*self._missing.values())
        if not self._ready:
            return set()
        return set(range(max(size, min(max(self._ready), MOST_RANKS)))) - self._ready
