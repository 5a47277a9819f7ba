"""Versions: the same on all hosts, and those that the user expects."""

import operator
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from prefect_horovod.model.cause import Finding
from prefect_horovod.preflight.facts import Toolchain
from prefect_horovod.preflight.findings import Fault, differences, groups, on_each
from prefect_horovod.preflight.report import Versions
from prefect_horovod.preflight.toolchain import FRAMEWORKS, distribution

ByHost = dict[str, dict[str, str]]
"""Each host's version of each part."""

MISSING = "not installed"
VERSION_CLAUSE = re.compile(r"\s*(==|!=|<=|>=|<|>|)\s*(\d+(?:\.\d+)*)(?:\.\*)?\s*")
# Ranks with different versions of these speak different protocols. Other differences only may matter.
_MUST_MATCH = ("python", "mpi", "nccl", "horovod", "mpi4py", *FRAMEWORKS)
_TESTS: dict[str, Callable[[Any, Any], bool]] = {"": operator.eq, "==": operator.eq, "!=": operator.ne}
_TESTS |= {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


def versions_of(toolchain: Toolchain) -> dict[str, str]:
    python = toolchain.python
    found = {"python": python and python.version, "mpi": toolchain.mpi and str(toolchain.mpi)}
    found |= {"cuda": toolchain.cuda, "nccl": toolchain.nccl}
    for name, version in python.packages.items() if python else []:
        # A framework loads the libraries that pip put beside it, before the system's.
        wheel = re.match(r"nvidia-(nccl|cuda)-?(?:runtime)?", name)
        found[wheel[1] if wheel else name] = version
    if python and python.horovod and python.horovod.frameworks:
        mpi = toolchain.mpi_of("horovod") or ("no MPI" if python.libraries.get("horovod") == "" else None)
        parts = [*python.horovod.frameworks, mpi and str(mpi), "NCCL" if python.horovod.nccl else None]
        found["horovod's build"] = ", ".join(filter(None, parts))
    return {part: version for part, version in found.items() if version}


def fold(hosts: ByHost) -> Versions:
    parts = dict.fromkeys(part for own in hosts.values() for part in own)
    return {part: groups({name: own.get(part, MISSING) for name, own in hosts.items()}) for part in parts}


def usual(versions: Versions) -> dict[str, str]:
    """What most hosts have. GPUs are left out, since they are compared afresh each time."""
    commonest = {
        part: next(iter(grouped)) for part, grouped in versions.items() if part not in ("gpu", "driver")
    }
    return {part: version for part, version in commonest.items() if version != MISSING}


def difference_findings(hosts: ByHost, sample: Toolchain) -> list[Finding]:
    """`sample` tells which parts the job uses."""
    findings = []
    for part in dict.fromkeys(part for own in hosts.values() for part in own):
        have = {name: own[part] for name, own in hosts.items() if part in own}
        if part == "python":
            is_used = sample.programs.runs_python and len({numbers(v)[:2] for v in have.values()}) > 1
        else:
            is_used = part == "mpi" or (sample.gpus > 0 if part == "nccl" else sample.may_use(part))
        matters = is_used and part in _MUST_MATCH
        fix = f"Install the same {part} on all hosts, or pick one with --setup."
        subject = part if part == "horovod's build" else f"The version of {part}"
        subject = subject[0].upper() + subject[1:]
        findings += differences(
            "toolchain", "error" if matters else "warning", "toolchain", subject, have, fix
        )
        # A host with no Python, no MPI or no package that the script needs is reported as that.
        if part not in ("python", "mpi", "horovod's build") and not sample.needs(part):
            fault = Fault(
                "error" if matters and part != "nccl" else "warning",
                "toolchain",
                f"{part} is not installed, though other hosts have it.",
                fix,
            )
            lacking = {name: [fault] for name, own in hosts.items() if "python" in own and part not in own}
            findings += on_each("toolchain", lacking, iter)
    return findings


def expectation_findings(hosts: ByHost, expect: Mapping[str, str]) -> list[Finding]:
    def judge(own: dict[str, str]) -> Iterator[Fault]:
        for name, wanted in expect.items():
            version = own.get(distribution(name), MISSING)
            if not satisfies(version, wanted):
                what = f"{name} is {version}, but {wanted} is expected."
                yield Fault("error", "toolchain", what, "Install that version, or pick it with --setup.")

    return on_each("toolchain", hosts, judge)


def numbers(version: str) -> tuple[int, ...]:
    """(4, 1, 4) from "Open MPI 4.1.4rc1"."""
    found = re.search(r"\d{1,9}(?:\.\d{1,9})*", version)
    return tuple(map(int, found[0].split("."))) if found else ()


def satisfies(version: str, wanted: str) -> bool:
    """Only as many places count as are written, so 4.1.4 is 4.1, and is not >4.1."""
    have = numbers(version)
    for clause in filter(None, map(VERSION_CLAUSE.fullmatch, wanted.split(","))):
        bound = numbers(clause[2])
        if not have or not _TESTS[clause[1]]((*have, *[0] * len(bound))[: len(bound)], bound):
            return False
    return True
