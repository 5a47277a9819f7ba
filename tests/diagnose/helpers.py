"""Evidence and logs, put together in few words."""

import io

from prefect_horovod.diagnose import explain
from prefect_horovod.model.evidence import Evidence, HostEvidence, Raised, RankEvidence
from prefect_horovod.model.stacks import Frame, Process, Thread

SITE = "/env/lib/python3.10/site-packages"
RULE = "-" * 74

ALLREDUCE = Frame(file="train.py", line=40, function="step", source="comm.Allreduce(mine, total)")
LOADING = Frame(file="train.py", line=12, function="next_batch", source="return batches.get()")

STALL_HEADING = (
    "One or more tensors were submitted to be reduced, gathered or broadcasted by subset of ranks and are "
    "waiting for remainder of ranks for more than 60 seconds."
)
# In each, rank 2 of four is missing.
STALL_REPORTS = {
    "ready by tensor": f"WARNING: {STALL_HEADING} Stalled ops: grad_0 [ready ranks: 0, 1, 3]\n",
    "missing by tensor": f"WARNING: {STALL_HEADING}\nStalled ops:\ngrad_0 [missing ranks: 2]\n",
    "missing by rank": (
        f"[2024-03-01 10:00:00.123: W horovod/common/stall_inspector.cc:107] {STALL_HEADING}\n"
        "Missing ranks:\n2: [allreduce.grad_0, allreduce.grad_1]\n"
    ),
}
SHUT_DOWN = "horovod.common.exceptions.HorovodInternalError: Horovod has been shut down."


def rank(number, at=None, state="S", **fields):
    """Two ranks to a host. `at` is the innermost frame of its main thread."""
    if at:
        threads = [Thread(main=True, frames=[at])]
        fields["processes"] = [Process(pid=100 + number, main=True, state=state, threads=threads)]
    return RankEvidence(rank=number, host=f"n{number // 2 + 1}", pids=[100 + number], **fields)


def waiting(*numbers):
    return [rank(number, ALLREDUCE) for number in numbers]


def attempt(trigger, *ranks, hosts=None, **fields):
    """`hosts` gives more fields for some of the hosts, by name."""
    names = sorted({r.host for r in ranks})
    return Evidence(
        trigger=trigger,
        ranks=sorted(ranks, key=lambda r: r.rank),
        hosts=[HostEvidence(name=name, **(hosts or {}).get(name, {})) for name in names],
        **{"made_progress": True, "silence": 60} | fields,
    )


def traceback(exception, source="loss = step(batch)"):
    return (
        f'Traceback (most recent call last):\n  File "train.py", line 7, in main\n    {source}\n{exception}\n'
    )


def raised(exception, source="loss = step(batch)", **fields):
    kind, _, message = exception.partition(": ")
    return Raised(type=kind, message=message, traceback=traceback(exception, source), **fields)


def steps(count, first=0):
    return "".join(f"step {n} loss {9 / (n + 1):.4f}\n" for n in range(first, first + count))


def tagged(number, text, tag="[1,{}]<stderr>:"):
    return "".join(tag.format(number) + line for line in text.splitlines(keepends=True))


def banner(*lines):
    return "\n".join([RULE, *lines, RULE, ""])


def exited(number, status=1):
    """What Open MPI 4 says of a rank's bad status."""
    return banner(
        "Primary job  terminated normally, but 1 process returned",
        "a non-zero exit code. Per user-direction, the job has been aborted.",
    ) + banner(
        "mpirun detected that one or more processes exited with non-zero status, thus causing",
        "the job to be terminated. The first process to do so was:",
        "",
        f"  Process name: [[4711,1],{number}]",
        f"  Exit code:    {status}",
    )


def explained(log, signs=()):
    return explain(io.BytesIO(log.encode() if isinstance(log, str) else log), signs)


def verdict(cause):
    return cause and (cause.category, cause.ranks, cause.hosts)
