"""The cause of a failure, from nothing but a launcher's log."""

import os
import re
from collections.abc import Sequence
from typing import IO

from prefect_horovod.diagnose import wording
from prefect_horovod.diagnose.lines import read_blocks
from prefect_horovod.diagnose.matches import Match
from prefect_horovod.diagnose.matching import LogPrefilter
from prefect_horovod.diagnose.scan import Scan
from prefect_horovod.diagnose.signs import endings
from prefect_horovod.diagnose.signs.network import LOST_HOST
from prefect_horovod.diagnose.signs.resources import HOST_MEMORY
from prefect_horovod.diagnose.signs.signature import Weight
from prefect_horovod.diagnose.signs.training import STALLED
from prefect_horovod.diagnose.timeline import late_for_barrier
from prefect_horovod.diagnose.tracebacks import in_communication, is_plain_mistake
from prefect_horovod.model.cause import Cause, Sign
from prefect_horovod.model.errors import BadInput
from prefect_horovod.model.text import who

# So many steps can follow a fault: those under way, from prefetched data, or from a buffer flushed on exit.
_UNDER_WAY, _PREFETCHED, _BUFFERED = 2, 30, 200
# So many lines after a clue show that the job went on, though none of them counts steps.
_MANY_LINES = 300
_REPORTED_AT = re.compile(r"^Root Cause .* time +: (\S+)")

_BELOW_ALL = Weight.ECHO - 0.5
_NEVER = 2**62
# A hint counts only if no more lines than this lie between it and the failure.
_CLOSE = 25
# How launchers end the ranks that are left.
_POLITE = ("SIGTERM", "SIGINT", "SIGPIPE", "SIGHUP")
_NAN = re.compile(r"\b(?:nan|inf|infinity|finite)\b", re.IGNORECASE)


def explain(log: str | os.PathLike[str] | IO[bytes], signs: Sequence[Sign] = ()) -> Cause | None:
    """Why the job that wrote this log failed, or None if the log shows no failure.

    `log` is a path or a binary stream. Raises BadInput if it can't be read.
    """
    try:
        if not isinstance(log, (str, os.PathLike)):
            return _judge(Scan(LogPrefilter(signs).passages(read_blocks(log)), signs))
        with open(log, "rb") as stream:
            return explain(stream, signs)
    except TimeoutError:
        raise BadInput(
            "a sign's pattern takes too long: take repetitions within repetitions out of it"
        ) from None
    except OSError as error:
        name = repr(os.fspath(log)) if isinstance(log, (str, os.PathLike)) else "the log"
        raise BadInput(f"can't read {name}: {error.strerror or error}") from None


def _judge(scan: Scan) -> Cause | None:
    standing = scan.standing()
    if not any(_proves_failure(scan, clue) for clue in standing):
        return None
    best = first_cause(standing)
    if best.weight <= Weight.STALL and best.sign is not endings.CANCELLED:
        blamed = {clue.culprit for clue in standing if clue.sign.final} | scan.stall.absent(scan.roster.size)
        earlier = [clue for clue in scan.clues if _was_fatal(scan, clue, best, blamed - {None})]
        if earlier:
            latest = [clue for clue in earlier if clue.steps == max(other.steps for other in earlier)]
            best, standing = first_cause(latest), latest + standing
    return _stall(scan, best, standing) if best.sign is STALLED else _cause(scan, best, standing)


def _proves_failure(scan: Scan, clue: Match) -> bool:
    if clue.sign.final:
        return True
    if clue.weight == Weight.ECHO and scan.course.complete:
        return False  # MXNet says that Horovod has been shut down as a finished job exits.
    return clue.weight != Weight.HINT and (clue.raised or scan.course.line - clue.line < _MANY_LINES)


def _was_fatal(scan: Scan, clue: Match, ending: Match, blamed: set[int | None]) -> bool:
    """Whether a fault that steps followed is, after all, the reason for an ending that names none."""
    course = scan.course
    if (
        clue.weight < Weight.LIKELY
        or clue.sign.final
        or not course.outlived(clue)
        or course.got_through(clue)
    ):
        return False
    steps = course.steps_after(clue)
    if clue.weight == Weight.LIKELY:
        return steps <= _UNDER_WAY
    if not steps and ending.sign.final and not clue.raised and not course.writer_went_on(clue):
        return True  # Only a word such as "done" came between.
    if course.writer_fell_silent(clue) or (clue.rank in blamed and not course.writer_went_on(clue)):
        return clue.rank in blamed or (not blamed and steps <= _PREFETCHED)
    if not clue.raised or (blamed and clue.rank not in {*blamed, None}):
        return False
    if ending.sign is STALLED:
        return clue.side_thread and steps <= _PREFETCHED
    if ending.sign is endings.PEER_GONE and clue.rank is not None and not course.writer_went_on(clue):
        return steps <= _PREFETCHED
    uncaught = ending.status == 1 or ending.sign in (endings.JOB_FAILED, endings.ABORTED)
    return steps <= (_BUFFERED if uncaught and not clue.side_thread else _UNDER_WAY)


def _cause(scan: Scan, best: Match, standing: list[Match]) -> Cause:
    alike = [clue for clue in standing if clue.is_like(best) and clue.weight >= best.weight]
    if best.sign.final and best.sign.local:
        alike = [_first_report(alike) or best]
    # srun counts each torchrun as one task.
    torchrun = any(clue.names_root_cause for clue in standing)
    tasks = {clue for clue in standing if torchrun and "srun: error" in clue.text}
    ranked = [clue for clue in standing if clue not in tasks]
    ranks = [clue.culprit for clue in alike if clue.culprit is not None and clue not in tasks]
    hosts = [clue.captured["host"] for clue in alike if "host" in clue.captured]
    if best.sign.local:
        reports = [clue for clue in ranked if clue.sign.final and clue.sign.local and "rank" in clue.captured]
        # The rank that a launcher reports may be one that only saw its peer go, unless the kernel killed it.
        killed = best.sign is HOST_MEMORY and any(clue.signal == "SIGKILL" for clue in reports[:1])
        if not ranks and (killed or not any(clue.sign is endings.PEER_GONE for clue in standing)):
            ranks = [int(clue.captured["rank"]) for clue in reports[:1] if clue.signal != "SIGTERM"]
        placed = scan.roster.hosts | {c.culprit: c.captured["host"] for c in reports if "host" in c.captured}
        hosts += [placed[rank] for rank in ranks if rank in placed]
        if best.sign.final and best.signal and not ranks and not hosts:
            hosts = [c.captured["host"] for c in standing if c.signal and "host" in c.captured][:1]
        hosts = hosts or [clue.host for clue in alike if clue.host and _is_on_its_host(clue)]
    fullest = best if best.lines else next((clue for clue in alike if clue.lines), best)
    return wording.cause_from(fullest, ranks, list(dict.fromkeys(hosts)))


def _first_report(reports: list[Match]) -> Match | None:
    """Each host's torchrun names its own first failure, with the time, in whatever order they exit."""
    ranked = [clue for clue in reports if "rank" in clue.captured]
    timed = [(time[1], clue) for clue in ranked if (time := _REPORTED_AT.search(clue.text))]
    return min(timed, key=lambda pair: pair[0])[1] if timed else next(iter(ranked), None)


def _is_on_its_host(clue: Match) -> bool:
    """mpirun speaks for all hosts, but DeepSpeed and torchrun have a launcher on each."""
    return not clue.sign.final or "exits with return code" in clue.text or "failed (exitcode" in clue.text


def _stall(scan: Scan, best: Match, standing: list[Match]) -> Cause:
    named = {rank for clue in standing if clue.sign is STALLED for rank in late_for_barrier(clue.text)}
    ranks = sorted(scan.stall.absent(scan.roster.size) or named)
    lines = list(dict.fromkeys([best.text, *scan.stall.lines]))
    if not ranks:
        return wording.cause("hang", STALLED.summary, STALLED.fix, evidence=lines)
    placed = scan.roster.hosts
    hosts = list(dict.fromkeys(placed[rank] for rank in ranks if rank in placed))
    summary = f"{who(ranks, hosts)} never joined a collective that the others waited in"
    return wording.cause("hang", summary, STALLED.fix, ranks, hosts, lines)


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
