"""Where the ranks stand, and whether that is inside a collective."""

import re
from collections.abc import Sequence
from enum import Enum

from prefect_horovod.model.evidence import Evidence, RankEvidence
from prefect_horovod.model.stacks import Frame, Process, StackGroup

_COLLECTIVE_FILE = re.compile(r"(?:^|/)(?:horovod|mpi4py|smdistributed)/|torch/distributed/|deepspeed/comm/")
# Frameworks run collectives in the background, so a rank waits wherever it next needs a result.
_FRAMEWORK_WAIT = re.compile(
    r"mxnet/\S* (?:asnumpy|asscalar|waitall|wait_to_read|item|__float__)$"
    r"|torch/\S* (?:backward|_engine_run_backward|synchronize|_sync_\w+|_pre_forward)$"
    r"|torch/nn/parallel/distributed\.py |tensorflow\S* (?:quick_execute|_call_tf_sessionrun|_numpy|_run_fn)$"
)
_COLLECTIVE_CALL = re.compile(
    r"(?:\b|_)(?:i?all_?(?:reduce|gatherv?|to_?allv?)|i?bcast|broadcast(?:_(?:parameters|object|variables))?"
    r"|i?barrier|reduce_?scatter)\w*\(|\b(?:hvd|MPI)\.(?:init|join|shutdown|finalize)\w*\(|import MPI\b"
    r"|(?:comm|world|dist|req|request)\w*\.(?:reduce|gatherv?|scatterv?|s?send|recv|sendrecv|wait\w*|probe|split)\("
    r"|\bwhile\b.*\.(?:test(?:all|any|some)?|iprobe|is_completed|poll)\(",
    re.IGNORECASE,
)
_SYNCING_CALL = re.compile(
    r"\.(?:item|cpu|tolist|asnumpy|asscalar|waitall|wait_to_read|backward|synchronize)\("
)


class Doing(Enum):
    COLLECTIVE = "in a collective"
    SYNCING = "waiting for the framework, which may be waiting for a collective"
    OWN_WORK = "in code of its own"
    UNKNOWN = "not known"


def _main_frames(process: Process) -> list[Frame]:
    return next((thread.frames for thread in process.threads if thread.main), [])


def stack_of(rank: RankEvidence) -> list[Frame]:
    """The main thread of the process that runs the script."""
    return next((frames for p in rank.processes if p.main and (frames := _main_frames(p))), [])


def place(frames: Sequence[Frame]) -> tuple[tuple[str, int, str], ...]:
    # Hosts may keep the same code in different folders.
    return tuple((frame.file.rpartition("/")[2], frame.line, frame.function) for frame in frames)


def doing(frames: Sequence[Frame]) -> Doing:
    if not frames:
        return Doing.UNKNOWN
    inner = frames[0]
    installed = "-packages/" in inner.file or ".egg/" in inner.file
    # A user's own folder may be called horovod, and Horovod's wrappers call the user's code.
    if (
        _COLLECTIVE_FILE.search(inner.file)
        and (installed or not inner.source)
        and "examples/" not in inner.file
    ):
        return Doing.OWN_WORK if inner.function == "__iter__" else Doing.COLLECTIVE
    if _COLLECTIVE_CALL.search(inner.source.partition("#")[0]):
        return Doing.COLLECTIVE
    if _FRAMEWORK_WAIT.search(f"{inner.file} {inner.function}") or _SYNCING_CALL.search(inner.source):
        in_input = any(
            re.search(r"/data/|dataloader", frame.file) and "-packages/" in frame.file for frame in frames
        )
        return Doing.OWN_WORK if in_input else Doing.SYNCING
    if installed and any(
        re.search(r"-packages/horovod/(?!runner|common/elastic)", f.file) for f in frames[:4]
    ):
        return Doing.COLLECTIVE
    return Doing.OWN_WORK if inner.source or installed or "/lib/python" in inner.file else Doing.UNKNOWN


def group_stacks(evidence: Evidence) -> list[StackGroup]:
    """The ranks grouped by where their main threads stand, smallest group first; then their loaders."""
    groups: dict[tuple[bool, object], tuple[list[Frame], set[int]]] = {}
    for rank in evidence.ranks:
        for process in rank.processes:
            if frames := _main_frames(process):
                groups.setdefault((not process.main, place(frames)), (frames, set()))[1].add(rank.rank)
    found = [
        StackGroup(ranks=sorted(ranks), loader=loader, frames=frames)
        for (loader, _), (frames, ranks) in groups.items()
    ]
    return sorted(found, key=lambda group: (group.loader, len(group.ranks), group.ranks))
