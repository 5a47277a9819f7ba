"""What mpirun and its daemons said, and how they ended."""

from prefect_horovod.diagnose import wording
from prefect_horovod.diagnose.hangs import left_early
from prefect_horovod.diagnose.ranks import blame, has_left, last_lines, name
from prefect_horovod.diagnose.scan import scan_text
from prefect_horovod.diagnose.signals import signal_fix
from prefect_horovod.diagnose.signs.endings import FAULTED
from prefect_horovod.diagnose.signs.signature import Weight
from prefect_horovod.diagnose.tails import Tails, heaviest_first
from prefect_horovod.model.cause import Category, Cause
from prefect_horovod.model.evidence import Evidence
from prefect_horovod.model.folding import fold_hosts


def printed_cause(evidence: Evidence, tails: Tails, least: Weight = Weight.LIKELY) -> Cause | None:
    """Their word on who died or was lost is passed over: we saw that for ourselves."""
    logs = [(host.name, host.daemon_log) for host in evidence.hosts if host.daemon_log]
    printed = [(None, heaviest_first(scan_text(evidence.mpirun_log, tails.signs)))]
    found = [
        (clue, host)
        for host, clues in [*((host, tails.clues_in(log)) for host, log in logs), *printed]
        for clue in clues
        if clue.weight >= least and not clue.sign.final and clue.sign is not FAULTED
    ]
    if not found:
        return None
    best = max(found, key=lambda pair: pair[0].weight)[0]
    names = {alias: host.name for host in evidence.hosts for alias in [*host.aliases, host.name]}
    if named := names.get(best.captured.get("host", "")):
        return wording.cause_from(best, [], [named])
    return wording.cause_from(
        best, [], [h for clue, h in found if h and best.sign.local and clue.is_like(best)]
    )


def mpi_died(evidence: Evidence) -> bool:
    daemon_failed = any(host.daemon_failed for host in evidence.hosts)
    return evidence.trigger == "mpi_failed" and bool(evidence.mpirun_signal or daemon_failed)


def mpi_failure(evidence: Evidence, tails: Tails) -> Cause:
    """Why mpirun or a daemon ended before the ranks did."""
    if found := printed_cause(evidence, tails):
        return found
    lines = last_lines(evidence.mpirun_log, 12)
    if signal := evidence.mpirun_signal:
        return wording.cause("crash", f"mpirun was killed by {signal}", signal_fix(signal), evidence=lines)
    left = [rank for rank in evidence.ranks if has_left(rank) and not rank.ended_by_mpi]
    if 0 < len(left) < len(evidence.ranks) and "exiting improperly" in evidence.mpirun_log:
        return left_early(left, "were ended by mpirun")
    if failed := [host for host in evidence.hosts if host.daemon_failed]:
        # When mpirun gives up, all of its daemons go.
        names = [host.name for host in failed] if len(failed) == 1 else []
        summary = f"MPI's daemon on {fold_hosts(host.name for host in failed)} ended before the ranks did"
        fix = "Read the daemon's log, and look in that host's kernel log for what killed it."
        return wording.cause("crash", summary, fix, [], names, last_lines(failed[0].daemon_log) + lines)
    if 0 < len(left) < len(evidence.ranks):
        return left_early(left, "were ended by mpirun")
    if printed := tails.heaviest(evidence.ranks, Weight.LIKELY):
        return printed.cause()
    status = evidence.mpirun_exit_code
    summary = "mpirun ended" + ("" if status is None else f" with status {status}") + " before the ranks did"
    category: Category = "toolchain" if status in (126, 127) else "unknown"
    return wording.cause(
        category, summary, "Read mpirun's log, and check its path and options.", evidence=lines
    )


def never_started(evidence: Evidence) -> Cause | None:
    unstarted = [rank for rank in evidence.ranks if not rank.started]
    if not unstarted:
        return None
    culprits = unstarted if len(unstarted) < len(evidence.ranks) else []
    whom = name(culprits) if culprits else "any rank"
    summary = f"mpirun didn't start {whom} in {wording.duration(evidence.silence)}"
    fix = "Check that all TCP ports are open between the hosts, and that MPI uses the right interface."
    return blame(culprits, "hang", summary, fix, last_lines(evidence.mpirun_log, 12))
