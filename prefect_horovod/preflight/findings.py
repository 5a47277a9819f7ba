"""Makes findings, so that hosts with the same fault share one."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import NamedTuple, TypeVar

from prefect_horovod.model.cause import Category, Cause, Finding, Severity
from prefect_horovod.model.folding import fold_hosts
from prefect_horovod.model.text import MOST_LINES, clip

T = TypeVar("T")
Value = TypeVar("Value", bound=Hashable)


class Fault(NamedTuple):
    """What is wrong on one host. `what` follows "On HOSTS, "; a host's own numbers go in `detail`."""

    severity: Severity
    category: Category
    what: str
    fix: str
    detail: str = ""


def finding(
    check: str,
    severity: Severity,
    category: Category,
    summary: str,
    fix: str,
    hosts: Iterable[str] = (),
    evidence: Iterable[str] = (),
) -> Finding:
    return Finding(
        check=check,
        severity=severity,
        category=category,
        summary=clip(summary, 700),
        fix=clip(fix, 900),
        hosts=list(hosts),
        evidence=[clip(line) for line in list(evidence)[:MOST_LINES]],
    )


def from_cause(check: str, cause: Cause) -> Finding:
    return finding(check, "error", cause.category, cause.summary, cause.fix, cause.hosts, cause.evidence)


def named(hosts: Iterable[str]) -> str:
    return clip(fold_hosts(hosts), 200)


def on_each(check: str, hosts: Mapping[str, T], judge: Callable[[T], Iterable[Fault]]) -> list[Finding]:
    alike: dict[Fault, dict[str, list[str]]] = {}
    for name, facts in hosts.items():
        for fault in judge(facts):
            alike.setdefault(fault._replace(detail=""), {}).setdefault(name, []).append(fault.detail)
    findings = []
    for fault, details in alike.items():
        by_detail = groups({name: "; ".join(filter(None, lines)) for name, lines in details.items()})
        evidence = [f"{named(names)}: {detail}" for detail, names in by_detail.items() if detail]
        summary = f"On {named(details)}, {fault.what}"
        findings.append(finding(check, fault.severity, fault.category, summary, fault.fix, details, evidence))
    return findings


def unchecked(check: str, category: Category, reasons: Mapping[str, str]) -> list[Finding]:
    """The check couldn't run on these hosts."""
    fix = "Look at what held it up there, and check again."
    return on_each(
        check,
        reasons,
        lambda why: [Fault("unchecked", category, f"the check {check} couldn't run: {why}.", fix)],
    )


def groups(values: Mapping[str, Value]) -> dict[Value, list[str]]:
    """The hosts that have each value: the largest group first and, of equals, the earlier host's."""
    found: dict[Value, list[str]] = {}
    for name, value in values.items():
        found.setdefault(value, []).append(name)
    return dict(sorted(found.items(), key=lambda group: -len(group[1])))


def differences(
    check: str, severity: Severity, category: Category, subject: str, values: Mapping[str, str], fix: str
) -> list[Finding]:
    """Names the minority."""
    grouped = groups(values)
    if len(grouped) < 2:
        return []
    usual = next(iter(grouped))
    odd = [name for name, value in values.items() if value != usual]
    listing = [f"{named(names)}: {value}" for value, names in grouped.items()]
    summary = f"{subject} differs on {named(odd)} ({'; '.join(listing[:4])})."
    return [finding(check, severity, category, summary, fix, odd, listing[4:])]


def in_bytes(count: float) -> str:
    unit = min(4, max(0, (int(count).bit_length() - 1) // 10))
    return f"{count / 1024**unit:.{4 if unit else 10}g} {('bytes', 'KiB', 'MiB', 'GiB', 'TiB')[unit]}"
