"""What the ends of the ranks' logs say. Thousands of them differ only in their numbers."""

from collections.abc import Sequence
from dataclasses import dataclass

from prefect_horovod.diagnose import wording
from prefect_horovod.diagnose.matches import Match
from prefect_horovod.diagnose.prefilter import LogPrefilter, shape
from prefect_horovod.diagnose.ranks import Ranks, hosts_of, last_lines, name, numbers_of
from prefect_horovod.diagnose.scan import Scan, scan_text
from prefect_horovod.diagnose.signs.endings import EXITED, SIGNALLED
from prefect_horovod.diagnose.signs.signature import Weight
from prefect_horovod.model.cause import Cause, Sign
from prefect_horovod.model.evidence import RankEvidence

# Past this many different tails with signs in them, only the very end of each is read.
_MOST_READ_WHOLE = 64
_END = 2048


@dataclass(frozen=True)
class Fault:
    """A clue, and the ranks that it is true of."""

    clue: Match
    ranks: Ranks

    @property
    def unexplained(self) -> bool:
        """Whether a signal or an exit status is all that is known."""
        return self.clue.sign in (SIGNALLED, EXITED)

    def cause(self) -> Cause:
        if not self.clue.sign.local:
            return wording.cause_from(self.clue, [], [], [f"Seen by {name(self.ranks)}."])
        more = last_lines(self.ranks[0].log_tail) if self.unexplained else []
        return wording.cause_from(self.clue, numbers_of(self.ranks), hosts_of(self.ranks), more)


def heaviest_first(scan: Scan) -> list[Match]:
    """The clues that no training followed."""
    return sorted(scan.standing(), key=lambda clue: (-clue.weight, -clue.raised, clue.first_line))


class Tails:
    def __init__(self, signs: Sequence[Sign]) -> None:
        self.signs = signs
        self._sieve = LogPrefilter(signs)
        self._by_shape: dict[int, list[Match]] = {}
        self._read = 0

    def scan(self, rank: RankEvidence) -> Scan:
        return scan_text(rank.log_tail, self.signs)

    def clues(self, rank: RankEvidence, exact: bool = False) -> list[Match]:
        """Unless `exact`, they may quote another rank's numbers."""
        return heaviest_first(self.scan(rank)) if exact else self.clues_in(rank.log_tail)

    def clues_in(self, log: str) -> list[Match]:
        tail = log.encode(errors="replace")
        lines = shape(tail).split(b"\n")
        # The first line of a long tail is cut short, at a place that depends on the numbers' lengths.
        key = hash((frozenset(lines[len(tail) > _END and len(lines) > 2 :]), *lines[-3:]))
        if key not in self._by_shape:
            self._by_shape[key] = self._read_anew(log) if self._sieve.finds_any(tail) else []
        return self._by_shape[key]

    def _read_anew(self, tail: str) -> list[Match]:
        self._read += 1
        return heaviest_first(scan_text(tail if self._read <= _MOST_READ_WHOLE else tail[-_END:], self.signs))

    def heaviest(self, ranks: Ranks, least: Weight) -> Fault | None:
        """The heaviest clue in any of these logs, and the ranks whose logs have one like it."""
        found = [
            (clues[0], rank) for rank in ranks if (clues := self.clues(rank)) and clues[0].weight >= least
        ]
        if not found:
            return None
        best, first = max(found, key=lambda pair: pair[0].weight)
        alike = [rank for clue, rank in found if clue.is_like(best)]
        return Fault(next(iter(self.clues(first, exact=True)), best), alike)
