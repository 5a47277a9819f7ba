"""Which of a log's clues is the first cause. The table's weights are adjusted by what surrounds each."""

import re
from collections.abc import Sequence

from prefect_horovod.diagnose.exceptions import in_communication, is_plain_mistake
from prefect_horovod.diagnose.matches import Match
from prefect_horovod.diagnose.signs import endings
from prefect_horovod.diagnose.signs.network import LOST_HOST
from prefect_horovod.diagnose.signs.signature import Weight

_BELOW_ALL = Weight.ECHO - 0.5
_NEVER = 2**62
# A hint counts only if no more lines than this lie between it and the failure.
_CLOSE = 25
# How launchers end the ranks that are left.
_POLITE = ("SIGTERM", "SIGINT", "SIGPIPE", "SIGHUP")
_NAN = re.compile(r"\b(?:nan|inf|infinity|finite)\b", re.IGNORECASE)


def first_cause(clues: Sequence[Match]) -> Match:
    """The heaviest, and among equals the earliest."""
    weigh = _Ranker(clues).weigh
    return max(clues, key=lambda clue: (weigh(clue), -clue.first_line))


def _earliest(clues: Sequence[Match]) -> int:
    return min((clue.first_line for clue in clues), default=_NEVER)


class _Ranker:
    def __init__(self, clues: Sequence[Match]) -> None:
        own = [clue for clue in clues if clue.raised and clue.weight >= Weight.OWN and not clue.side_thread]
        self._last_raised = {clue.rank: clue.first_line for clue in own}
        self._first_raised = _earliest(own)
        self._has_root_cause = any(clue.names_root_cause for clue in clues)
        self._last_mistake = max((clue.first_line for clue in own if is_plain_mistake(clue)), default=0)
        echoes = [clue for clue in clues if clue.sign is endings.PEER_GONE]
        self._bystanders = {clue.rank for clue in echoes}
        self._native_echo_at = _earliest([clue for clue in echoes if clue.rank is None and not clue.raised])
        self._waited = any(
            c.weight in (Weight.STALL, Weight.LIKELY) and c.sign is not LOST_HOST for c in clues
        )
        self._raised_on_nan = any(clue.sign is endings.RAISED and _NAN.search(clue.text) for clue in own)
        self._troubles = [c for c in clues if c.weight >= Weight.STALL and not c.sign.final and not c.signal]
        self._failed_at = _earliest([clue for clue in clues if clue.weight != Weight.HINT])
        self._ended_at = _earliest([c for c in clues if c.sign.final and c.weight > Weight.ECHO])
        stops = (endings.CANCELLED, endings.TIMED_OUT, LOST_HOST)
        self._stopped_at = _earliest([clue for clue in clues if clue.sign in stops])

    def weigh(self, clue: Match) -> float:
        may_follow = clue.weight <= Weight.OWN or (clue.sign.category == "ssh" and clue.steps > 0)
        if clue.first_line > self._stopped_at and may_follow and clue.sign is not LOST_HOST:
            return Weight.ECHO
        if clue.sign is LOST_HOST:
            # In training, a host's death is why connections time out. At the start it is the reverse.
            return clue.weight + 0.5 * (clue.steps > 0)
        if clue.sign is endings.TIMED_OUT:
            # A job that has stalled or failed can sit there until its time is up.
            stuck = any(0 < clue.first_line - trouble.line < _CLOSE for trouble in self._troubles)
            return Weight.STALL - 0.25 if stuck else clue.weight
        if clue.signal:
            return self._signal(clue)
        if clue.status:
            return self._status(clue)
        if clue.sign is endings.LEFT_EARLY and clue.culprit in self._bystanders:
            return _BELOW_ALL
        if clue.sign is endings.GAVE_UP and self._aborted_for_a_peer(clue):
            return _BELOW_ALL
        if clue.weight == Weight.HINT and clue.sign.category == "diverged" and self._raised_on_nan:
            return Weight.CAUSE + 0.25
        if clue.weight == Weight.HINT and not clue.sign.final:
            close = clue.first_line <= self._failed_at < clue.line + _CLOSE
            return clue.weight if close or clue.sign.category == "diverged" else _BELOW_ALL
        return self._exception(clue) if clue.raised else self._printed(clue)

    def _aborted_for_a_peer(self, clue: Match) -> bool:
        """Libraries abort on errors that they have just printed. C++ prints the error on the next line."""
        if clue.culprit is not None and clue.culprit in self._bystanders:
            return True
        return self._native_echo_at <= clue.first_line + ("terminate called" in clue.text)

    def _signal(self, clue: Match) -> float:
        if clue.signal in _POLITE:
            return Weight.STATUS - 0.5
        if self._has_root_cause and clue.sign.final and "received by PID" in clue.text:
            return _BELOW_ALL  # One of torchrun's other failures.
        if clue.signal == "SIGABRT":
            if self._aborted_for_a_peer(clue):
                return _BELOW_ALL
            return Weight.STATUS if self._waited else Weight.OWN - 0.75
        if clue.culprit in self._bystanders - {None} and self._first_raised < clue.first_line:
            return Weight.STATUS  # It crashed on its way out, after it had seen a peer go.
        # Open MPI names the first rank to die. Unless that one raised, the others' exceptions came later.
        if "noticed that" in clue.text:
            return Weight.OWN + (-0.25 if self._last_raised.keys() & {clue.culprit, None} else 0.5)
        if clue.signal == "SIGKILL" and clue.sign.final:
            # Other launchers also list the ranks that they killed themselves.
            return (
                Weight.STATUS - 0.5 if self._waited or self._ended_at < clue.first_line else Weight.OWN - 0.25
            )
        return Weight.OWN

    def _status(self, clue: Match) -> float:
        if self._bystanders & {None, clue.culprit} or (self._bystanders and clue.culprit is None):
            return _BELOW_ALL
        return Weight.STATUS + (0.5 if clue.status in (126, 127) else -0.25)

    def _exception(self, clue: Match) -> float:
        if clue.sign is not endings.RAISED:
            return clue.weight
        if clue.side_thread:
            return Weight.OWN - 0.5
        if self._waited and not is_plain_mistake(clue) and in_communication(clue.lines):
            return Weight.STALL - 0.5  # The library only passes on what it has printed.
        if clue.rank is not None and self._last_raised.get(clue.rank, 0) > clue.first_line:
            return Weight.OWN - 0.5  # The rank lived to raise another.
        # Without tags, nothing shows that it wasn't caught and printed.
        return Weight.CAUSE if is_plain_mistake(clue) and clue.rank is not None else clue.weight

    def _printed(self, clue: Match) -> float:
        if clue.weight == Weight.CAUSE and not clue.sign.final and clue.sign.category != "diverged":
            # A script that gets as far as a mistake of its own has survived what it printed before.
            survived = clue.line < self._last_mistake and clue.sign.category in ("toolchain", "gpu", "ssh")
            return Weight.HINT if survived else clue.weight
        return clue.weight
