"""What preflight found, as Markdown."""

from collections.abc import Sequence

from prefect_horovod.model.cause import Finding
from prefect_horovod.model.folding import fold_hosts
from prefect_horovod.preflight import Report
from prefect_horovod.report.phrases import counted
from prefect_horovod.report.text import advice, code_block, escaped, paragraphs, table

_TITLES = {"error": "Error", "warning": "Warning", "unchecked": "Not checked"}
_MOST_FINDINGS = 40
_MOST_WITH_EVIDENCE = 5
_MOST_VERSIONS = 8


def preflight_page(report: Report) -> str:
    outcomes = [
        [escaped(each.check), f"{each.status}{' (cached)' if each.cached else ''}", escaped(each.note, 300)]
        for each in report.outcomes
    ]
    versions = [
        [escaped(part, 80), escaped(version, 120), escaped(fold_hosts(hosts), 200)]
        for part, found in report.versions.items()
        for version, hosts in sorted(found.items(), key=lambda item: len(item[1]))[:_MOST_VERSIONS]
    ]
    return paragraphs(
        f"## Preflight {'passed' if report.ok else 'failed'} on {escaped(fold_hosts(report.hosts), 120)}",
        findings_list(report.findings),
        paragraphs("### Checks", table(["Check", "Result", "Note"], outcomes)) if outcomes else None,
        paragraphs("### Versions", table(["Part", "Version", "Hosts"], versions)) if versions else None,
    )


def findings_verdict(findings: Sequence[Finding]) -> str:
    """One line of Markdown."""
    errors = [finding for finding in findings if finding.severity == "error"]
    if errors:
        more = f" (and {counted(len(errors) - 1, 'more error')})" if len(errors) > 1 else ""
        return f"**Failed.** {escaped(errors[0].summary)}{more}"
    warnings = sum(finding.severity == "warning" for finding in findings)
    return f"**Passed** with {counted(warnings, 'warning')}." if warnings else "**Passed.**"


def findings_list(findings: Sequence[Finding]) -> str:
    """The errors first."""
    ordered = sorted(findings, key=lambda finding: list(_TITLES).index(finding.severity))
    parts: list[str | None] = []
    for place, finding in enumerate(ordered[:_MOST_FINDINGS]):
        where = f" on {fold_hosts(finding.hosts)}" if finding.hosts else ""
        title = escaped(f"{_TITLES[finding.severity]}: {finding.check}{where}", 200)
        parts.append(f"**{title}**  \n{escaped(finding.summary, 700)} {advice(finding.fix[:700])}")
        if finding.evidence and finding.severity == "error" and place < _MOST_WITH_EVIDENCE:
            parts.append(code_block(line[:200] for line in finding.evidence[-12:]))
    if len(ordered) > _MOST_FINDINGS:
        parts.append(f"{counted(len(ordered) - _MOST_FINDINGS, 'more finding')} are left out here.")
    return paragraphs(*parts)
