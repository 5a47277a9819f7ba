"""How far the job has got, as its log shows. A fault that training outlives was none."""

import re
from collections import deque

from prefect_horovod.diagnose.lines import Line
from prefect_horovod.diagnose.matches import MOST_RANKS, Match
from prefect_horovod.diagnose.signs.signature import Weight

# These patterns read lower-case text.
_COUNTER = re.compile(
    r"(?<![a-z])(?:step|epoch|iter|iteration|it|batch|update|round)[ :=#\[(\"']{0,9}(\d+)(?: ?/ *(\d+))?"
    r"|(\d+)/(\d+) (?:\[[\d=.>]|- \d|━)"
)
_METRIC = re.compile(
    r"(?<![a-z])(?:loss|ppl|acc|accuracy|train)[ :=\"']{1,4}(\d+\.\d+|nan)"
    r"|(\d[\d.]*) ?(?:it|img|images|samples|tokens|seq)/s"
    r"|(?:img|images|samples|examples|tokens|step)/s(?:ec)?[:= ]+(\d[\d.]*)"
)
_BAR = re.compile(r"\d%\|")
# A tracker's summary and a batch script's last words are printed however the job ended.
_EPILOGUE = re.compile(r"^wandb:|\bjob (?:finished|done|completed?)(?::| at | on )")
_TROUBLE = re.compile(r"fail|abort|kill|terminat|cancel|wait|exception|stuck|retry|timed out")
_FINISHED = re.compile(
    r"(?:training|train|job|run|process|benchmark) (?:is |has |was )?(?:complete|finished|done|succe)"
    r"|(?:finish|finished|done|end of) training|exit(?:ed|ing)? (?:with )?(?:code|status):? 0\b"
    r"|^\W*(?:rank \d+\W+)?(?:all )?(?:done|finished|completed?|success)"
    r"(?:\W*$| in | after | successfully| \d+ (?:step|epoch|iter))"
    r"|total (?:img|images)/sec|train cost=|(?:test|final) (?:accuracy|loss)|ending timing run"
    r"|avg bus bandwidth|\[held-out\]|train_runtime|max_(?:epochs|steps)=\d+` reached"
)
_CONNECTED = re.compile(
    r"\bcan connect to|successfully connected|(?<!not )\b(?:re)?connected to\b|connection established"
    r"|init complete|connected all rings|available for communication|ssh was successful"
)
_RECENT = 64
# By so many steps, other ranks' output can lag behind a rank's fault.
_LAG = 2


class LogTimeline:
    def __init__(self) -> None:
        self.line = 0
        self.steps = 0
        self._stepped_at = self._finished_at = self._connected_at = 0
        self._complete = self._drew_bar = False
        self._recent: deque[int] = deque(maxlen=_RECENT)
        self._latest: dict[int | None, tuple[int | None, int]] = {}
        self._connected: dict[tuple[int | None, str | None], int] = {}
        self._skipped = 0

    @property
    def went_on_at(self) -> int:
        return max(self._stepped_at, self._finished_at, self._connected_at)

    @property
    def complete(self) -> bool:
        """Whether the last word on training is that it reached its end."""
        return self._complete

    def skip(self, lines: int) -> None:
        self.line += lines
        self._skipped = lines

    def take(self, line: Line, text: str) -> None:
        text = text[:400].lower()
        if _EPILOGUE.search(text):
            return
        if _FINISHED.search(text) and not _TROUBLE.search(text):
            self._finished_at, self._complete = self.line, self.steps > 0 or "train" in text
        elif position := _COUNTER.findall(text) or _METRIC.findall(text):
            if not _TROUBLE.search(text):
                self._step(line.rank, position)
                self._drew_bar = bool(_BAR.search(text))
        elif _CONNECTED.search(text):
            self._connected_at = self.line
            if len(self._connected) <= MOST_RANKS:
                self._connected[line.rank, line.host] = self.line

    def _step(self, rank: int | None, position: list[tuple[str, ...]]) -> None:
        """Several ranks print each step, and a progress bar is drawn again after an error."""
        key = hash(tuple(position))
        if key not in self._recent:
            self._recent.append(key)
            self.steps += 1 + self._skipped  # Most of what was passed over were steps too.
            self._stepped_at, self._skipped = self.line, 0
            self._complete = all(len(p) == 4 and p[0] and p[0] == p[1] != "1" for p in position)
        elif rank is None:
            return
        if self._latest.get(rank, (None,))[0] != key and len(self._latest) <= MOST_RANKS:
            self._latest[rank] = (key, self.line)

    def steps_after(self, clue: Match) -> int:
        return self.steps - clue.steps

    def writer_went_on(self, clue: Match) -> bool:
        return self._latest.get(clue.rank, (None, 0))[1] > clue.line

    def writer_fell_silent(self, clue: Match) -> bool:
        """Whether a rank that used to log its steps logged none after this."""
        return clue.rank is not None and clue.rank in self._latest and not self.writer_went_on(clue)

    def got_through(self, clue: Match) -> bool:
        """Whether its writer, or the launcher, made a connection after this one failed."""
        writers = ((clue.rank, clue.host), (clue.rank, None), (None, None))
        connected_at = max(self._connected.get(writer, 0) for writer in writers)
        return clue.sign.category in ("network", "ssh") and connected_at > clue.line

    def outlived(self, clue: Match) -> bool:
        steps, finished = self.steps_after(clue), self._finished_at > clue.line
        if clue.sign.final:
            # The ranks' last output can follow the launcher's; much more is another attempt.
            return steps > 20 or (steps > 1 and finished)
        if self.got_through(clue):
            return True
        if clue.raised and steps <= 1 and self._drew_bar and not finished:
            return False  # A progress bar is drawn once more as the interpreter exits.
        lag = _LAG if clue.weight >= Weight.OWN and clue.rank is not None else 0
        return finished or steps > lag or self.writer_went_on(clue)
