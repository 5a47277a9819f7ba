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
_UNDER_WAY_STEPS, _PREFETCHED_STEPS, _BUFFERED_STEPS = 2, 30, 200
# So many lines after a match show that the job went on, though none of them counts steps.
_MANY_LINES = 300
_REPORTED_AT = re.compile(r"^Root Cause .* time +: (\S+)")

_BELOW_ALL = Weight.ECHO - 0.5
_NEVER = 2**62
# A hint counts only if no more lines than this lie between it and the failure.
_CLOSE_LINES = 25
# How launchers end the ranks that are left.
_POLITE = ("SIGTERM", "SIGINT", "SIGPIPE", "SIGHUP")
_NAN = re.compile(r"\b(?:nan|inf|infinity|finite)\b", re.IGNORECASE)


def explain(log: str | os.PathLike[str] | IO[bytes], signs: Sequence[Sign] = ()) -> Cause | None:
    """Why the job that wrote this log failed, or None if the log shows no failure.

    Args:
        log: The path of a log of mpirun, horovodrun or torchrun, or a binary stream of one.
        signs: Lines of your own that name a cause.

    Raises:
        BadInput: The log can't be read.

    Example:
        import io

        from prefect_horovod import explain

        cause = explain(io.BytesIO(b"RuntimeError: CUDA out of memory. Tried to allocate 2.00 GiB"))
        if cause:
            print(cause.category, cause.fix)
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
    if not any(_proves_failure(scan, match) for match in standing):
        return None
    best = first_cause(standing)
    if best.weight <= Weight.STALL and best.sign is not endings.CANCELLED:
        blamed = {match.culprit for match in standing if match.sign.final} | scan.stall.absent(
            scan.rank_map.size
        )
        earlier = [match for match in scan.matches if _was_fatal(scan, match, best, blamed - {None})]
        if earlier:
            latest = [match for match in earlier if match.steps == max(other.steps for other in earlier)]
            best, standing = first_cause(latest), latest + standing
    return _stall(scan, best, standing) if best.sign is STALLED else _cause(scan, best, standing)


def _proves_failure(scan: Scan, match: Match) -> bool:
    if match.sign.final:
        return True
    if match.weight == Weight.ECHO and scan.timeline.complete:
        return False  # MXNet says that Horovod has been shut down as a finished job exits.
    return match.weight != Weight.HINT and (match.raised or scan.timeline.line - match.line < _MANY_LINES)


def _was_fatal(scan: Scan, match: Match, ending: Match, blamed: set[int | None]) -> bool:
    """Whether a fault that steps followed is, after all, the reason for an ending that names none."""
    timeline = scan.timeline
    if (
        match.weight < Weight.LIKELY
        or match.sign.final
        or not timeline.outlived(match)
        or timeline.got_through(match)
    ):
        return False
    steps = timeline.steps_after(match)
    if match.weight == Weight.LIKELY:
        return steps <= _UNDER_WAY_STEPS
    if not steps and ending.sign.final and not match.raised and not timeline.writer_went_on(match):
        return True  # Only a word such as "done" came between.
    if timeline.writer_fell_silent(match) or (match.rank in blamed and not timeline.writer_went_on(match)):
        return match.rank in blamed or (not blamed and steps <= _PREFETCHED_STEPS)
    if not match.raised or (blamed and match.rank not in {*blamed, None}):
        return False
    if ending.sign is STALLED:
        return match.side_thread and steps <= _PREFETCHED_STEPS
    if ending.sign is endings.PEER_GONE and match.rank is not None and not timeline.writer_went_on(match):
        return steps <= _PREFETCHED_STEPS
    uncaught = ending.status == 1 or ending.sign in (endings.JOB_FAILED, endings.ABORTED)
    return steps <= (_BUFFERED_STEPS if uncaught and not match.side_thread else _UNDER_WAY_STEPS)


def _cause(scan: Scan, best: Match, standing: list[Match]) -> Cause:
    alike = [match for match in standing if match.is_like(best) and match.weight >= best.weight]
    if best.sign.final and best.sign.local:
        alike = [_first_report(alike) or best]
    # srun counts each torchrun as one task.
    torchrun = any(match.names_root_cause for match in standing)
    tasks = {match for match in standing if torchrun and "srun: error" in match.text}
    ranked = [match for match in standing if match not in tasks]
    ranks = [match.culprit for match in alike if match.culprit is not None and match not in tasks]
    hosts = [match.captured["host"] for match in alike if "host" in match.captured]
    if best.sign.local:
        reports = [
            match for match in ranked if match.sign.final and match.sign.local and "rank" in match.captured
        ]
        # The rank that a launcher reports may be one that only saw its peer go, unless the kernel killed it.
        killed = best.sign is HOST_MEMORY and any(match.signal == "SIGKILL" for match in reports[:1])
        if not ranks and (killed or not any(match.sign is endings.PEER_GONE for match in standing)):
            ranks = [int(match.captured["rank"]) for match in reports[:1] if match.signal != "SIGTERM"]
        placed = scan.rank_map.hosts | {
            c.culprit: c.captured["host"] for c in reports if "host" in c.captured
        }
        hosts += [placed[rank] for rank in ranks if rank in placed]
        if best.sign.final and best.signal and not ranks and not hosts:
            hosts = [c.captured["host"] for c in standing if c.signal and "host" in c.captured][:1]
        hosts = hosts or [match.host for match in alike if match.host and _is_on_its_host(match)]
    fullest = best if best.lines else next((match for match in alike if match.lines), best)
    return wording.cause_from(fullest, ranks, list(dict.fromkeys(hosts)))


def _first_report(reports: list[Match]) -> Match | None:
    """Each host's torchrun names its own first failure, with the time, in whatever order they exit."""
    ranked = [match for match in reports if "rank" in match.captured]
    timed = [(time[1], match) for match in ranked if (time := _REPORTED_AT.search(match.text))]
    return min(timed, key=lambda pair: pair[0])[1] if timed else next(iter(ranked), None)


def _is_on_its_host(match: Match) -> bool:
    """mpirun speaks for all hosts, but DeepSpeed and torchrun have a launcher on each."""
    return not match.sign.final or "exits with return code" in match.text or "failed (exitcode" in match.text


def _stall(scan: Scan, best: Match, standing: list[Match]) -> Cause:
    named = {rank for match in standing if match.sign is STALLED for rank in late_for_barrier(match.text)}
    ranks = sorted(scan.stall.absent(scan.rank_map.size) or named)
    lines = list(dict.fromkeys([best.text, *scan.stall.lines]))
    if not ranks:
        return wording.cause("hang", STALLED.summary, STALLED.fix, evidence=lines)
    placed = scan.rank_map.hosts
    hosts = list(dict.fromkeys(placed[rank] for rank in ranks if rank in placed))
    summary = f"{who(ranks, hosts)} never joined a collective that the others waited in"
    return wording.cause("hang", summary, STALLED.fix, ranks, hosts, lines)


def first_cause(matches: Sequence[Match]) -> Match:
    """The match that best explains the failure: the heaviest, and among equals the earliest."""
    weigh = _Ranker(matches).weigh
    return max(matches, key=lambda match: (weigh(match), -match.first_line))


def _earliest(matches: Sequence[Match]) -> int:
    return min((match.first_line for match in matches), default=_NEVER)


class _Ranker:
    """Adjusts the table's weight of each match by what surrounds it."""

    def __init__(self, matches: Sequence[Match]) -> None:
        own = [
            match
            for match in matches
            if match.raised and match.weight >= Weight.OWN and not match.side_thread
        ]
        self._last_raised = {match.rank: match.first_line for match in own}
        self._first_raised = _earliest(own)
        self._has_root_cause = any(match.names_root_cause for match in matches)
        self._last_mistake = max((match.first_line for match in own if is_plain_mistake(match)), default=0)
        echoes = [match for match in matches if match.sign is endings.PEER_GONE]
        self._bystanders = {match.rank for match in echoes}
        self._native_echo_at = _earliest(
            [match for match in echoes if match.rank is None and not match.raised]
        )
        self._waited = any(
            c.weight in (Weight.STALL, Weight.LIKELY) and c.sign is not LOST_HOST for c in matches
        )
        self._raised_on_nan = any(match.sign is endings.RAISED and _NAN.search(match.text) for match in own)
        self._troubles = [
            c for c in matches if c.weight >= Weight.STALL and not c.sign.final and not c.signal
        ]
        self._failed_at = _earliest([match for match in matches if match.weight != Weight.HINT])
        self._ended_at = _earliest([c for c in matches if c.sign.final and c.weight > Weight.ECHO])
        stops = (endings.CANCELLED, endings.TIMED_OUT, LOST_HOST)
        self._stopped_at = _earliest([match for match in matches if match.sign in stops])

    def weigh(self, match: Match) -> float:
        may_follow = match.weight <= Weight.OWN or (match.sign.category == "ssh" and match.steps > 0)
        if match.first_line > self._stopped_at and may_follow and match.sign is not LOST_HOST:
            return Weight.ECHO
        if match.sign is LOST_HOST:
            # In training, a host's death is why connections time out. At the start it is the reverse.
            return match.weight + 0.5 * (match.steps > 0)
        if match.sign is endings.TIMED_OUT:
            # A job that has stalled or failed can sit there until its time is up.
            stuck = any(0 < match.first_line - trouble.line < _CLOSE_LINES for trouble in self._troubles)
            return Weight.STALL - 0.25 if stuck else match.weight
        if match.signal:
            return self._signal(match)
        if match.status:
            return self._status(match)
        if match.sign is endings.LEFT_EARLY and match.culprit in self._bystanders:
            return _BELOW_ALL
        if match.sign is endings.GAVE_UP and self._aborted_for_a_peer(match):
            return _BELOW_ALL
        if match.weight == Weight.HINT and match.sign.category == "diverged" and self._raised_on_nan:
            return Weight.CAUSE + 0.25
        if match.weight == Weight.HINT and not match.sign.final:
            close = match.first_line <= self._failed_at < match.line + _CLOSE_LINES
            return match.weight if close or match.sign.category == "diverged" else _BELOW_ALL
        return self._exception(match) if match.raised else self._printed(match)

    def _aborted_for_a_peer(self, match: Match) -> bool:
        """Libraries abort on errors that they have just printed. C++ prints the error on the next line."""
        if match.culprit is not None and match.culprit in self._bystanders:
            return True
        return self._native_echo_at <= match.first_line + ("terminate called" in match.text)

    def _signal(self, match: Match) -> float:
        if match.signal in _POLITE:
            return Weight.STATUS - 0.5
        if self._has_root_cause and match.sign.final and "received by PID" in match.text:
            return _BELOW_ALL  # One of torchrun's other failures.
        if match.signal == "SIGABRT":
            if self._aborted_for_a_peer(match):
                return _BELOW_ALL
            return Weight.STATUS if self._waited else Weight.OWN - 0.75
        if match.culprit in self._bystanders - {None} and self._first_raised < match.first_line:
            return Weight.STATUS  # It crashed on its way out, after it had seen a peer go.
        # Open MPI names the first rank to die. Unless that one raised, the others' exceptions came later.
        if "noticed that" in match.text:
            return Weight.OWN + (-0.25 if self._last_raised.keys() & {match.culprit, None} else 0.5)
        if match.signal == "SIGKILL" and match.sign.final:
            # Other launchers also list the ranks that they killed themselves.
            return (
                Weight.STATUS - 0.5
                if self._waited or self._ended_at < match.first_line
                else Weight.OWN - 0.25
            )
        return Weight.OWN

    def _status(self, match: Match) -> float:
        if self._bystanders & {None, match.culprit} or (self._bystanders and match.culprit is None):
            return _BELOW_ALL
        return Weight.STATUS + (0.5 if match.status in (126, 127) else -0.25)

    def _exception(self, match: Match) -> float:
        if match.sign is not endings.RAISED:
            return match.weight
        if match.side_thread:
            return Weight.OWN - 0.5
        if self._waited and not is_plain_mistake(match) and in_communication(match.lines):
            return Weight.STALL - 0.5  # The library only passes on what it has printed.
        if match.rank is not None and self._last_raised.get(match.rank, 0) > match.first_line:
            return Weight.OWN - 0.5  # The rank lived to raise another.
        # Without tags, nothing shows that it wasn't caught and printed.
        return Weight.CAUSE if is_plain_mistake(match) and match.rank is not None else match.weight

    def _printed(self, match: Match) -> float:
        if match.weight == Weight.CAUSE and not match.sign.final and match.sign.category != "diverged":
            # A script that gets as far as a mistake of its own has survived what it printed before.
            survived = match.line < self._last_mistake and match.sign.category in ("toolchain", "gpu", "ssh")
            return Weight.HINT if survived else match.weight
        return match.weight
