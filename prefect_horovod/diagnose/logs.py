"""The cause of a failure, from nothing but a launcher's log."""

import os
import re
from collections.abc import Sequence
from typing import IO

from prefect_horovod.diagnose import wording
from prefect_horovod.diagnose.blocks import read_blocks
from prefect_horovod.diagnose.matches import Match
from prefect_horovod.diagnose.prefilter import LogPrefilter
from prefect_horovod.diagnose.ranking import first_cause
from prefect_horovod.diagnose.scan import Scan
from prefect_horovod.diagnose.signs import endings
from prefect_horovod.diagnose.signs.resources import HOST_MEMORY
from prefect_horovod.diagnose.signs.signature import Weight
from prefect_horovod.diagnose.signs.training import STALLED
from prefect_horovod.diagnose.stalls import late_for_barrier
from prefect_horovod.model.cause import Cause, Sign
from prefect_horovod.model.errors import BadInput

# So many steps can follow a fault: those under way, from prefetched data, or from a buffer flushed on exit.
_UNDER_WAY, _PREFETCHED, _BUFFERED = 2, 30, 200
# So many lines after a clue show that the job went on, though none of them counts steps.
_MANY_LINES = 300
_REPORTED_AT = re.compile(r"^Root Cause .* time +: (\S+)")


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
    summary = f"{wording.who(ranks, hosts)} never joined a collective that the others waited in"
    return wording.cause("hang", summary, STALLED.fix, ranks, hosts, lines)
