"""What users can say about the checks."""

import difflib

from pydantic import Field, field_validator, model_validator

from prefect_horovod.model.base import Settings
from prefect_horovod.model.cause import Finding
from prefect_horovod.preflight.checks import CHECKS
from prefect_horovod.preflight.extra import Check
from prefect_horovod.preflight.versions import VERSION_CLAUSE


class Checks(Settings):
    """How preflight differs from its defaults.

    Example:
        from prefect_horovod import Checks

        checks = Checks(skip=["clocks"], warn=["slots"], expect={"python": "3.10", "horovod": ">=0.26"})
    """

    skip: list[str] = Field(default=[], description="Checks to leave out.")
    warn: list[str] = Field(default=[], description="Checks whose errors are only warnings.")
    expect: dict[str, str] = Field(
        default={}, description='Versions that every host must have: {"python": "3.10", "horovod": ">=0.26"}.'
    )
    extra: list[Check] = Field(default=[], description="Checks of your own.")
    timeout: float = Field(
        default=60, gt=0, le=3600, description="Seconds for the job's Python, or the trial, to start."
    )

    def wants(self, check: str) -> bool:
        return check not in self.skip

    def applied_to(self, findings: list[Finding]) -> list[Finding]:
        """Without those of skipped checks, and with errors lowered as asked."""
        return [
            f.model_copy(update={"severity": "warning"})
            if f.severity == "error" and f.check in self.warn
            else f
            for f in findings
            if self.wants(f.check)
        ]

    def errors(self, findings: list[Finding]) -> list[Finding]:
        return [finding for finding in self.applied_to(findings) if finding.severity == "error"]

    @field_validator("expect")
    @classmethod
    def _are_versions(cls, expect: dict[str, str]) -> dict[str, str]:
        for name, wanted in expect.items():
            if not all(map(VERSION_CLAUSE.fullmatch, wanted.split(","))):
                raise ValueError(f"{wanted[:80]!r} is not a version for {name[:80]}: write 4.1, or >=4.1,<5")
        return expect

    @model_validator(mode="after")
    def _name_real_checks(self) -> "Checks":
        known = list(CHECKS)
        for check in self.extra:
            if check.name in known:
                raise ValueError(f"there already is a check named {check.name}")
            known.append(check.name)
        for name in (*self.skip, *self.warn):
            if name in CHECKS and CHECKS[name].stage == "essential":
                raise ValueError(
                    f"no job can run without the check {name}, so it can't be skipped or lowered"
                )
            if name not in known:
                close = difflib.get_close_matches(name[:80], known, 1)
                hint = f"did you mean {close[0]}?" if close else f"there are {', '.join(known[2:])}"
                raise ValueError(f"there is no check {name[:80]!r}: {hint}")
        return self
