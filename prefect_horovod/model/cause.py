"""Why something failed, whose fault it was, and what to do."""

import re
from typing import Literal

from pydantic import Field, field_validator

from prefect_horovod.model.base import Record, Settings

Category = Literal[
    "ssh",
    "network",
    "toolchain",
    "placement",
    "limits",
    "disk",
    "gpu",
    "gpu_memory",
    "host_memory",
    "host_lost",
    "hang",
    "crash",
    "user_code",
    "diverged",
    "checkpoint",
    "unfinished",
    "timeout",
    "cancelled",
    "unknown",
]
Severity = Literal["error", "warning", "unchecked"]


class Cause(Record):
    """`hosts` and `ranks` hold the culprits only, and are empty when the evidence doesn't say."""

    category: Category
    summary: str
    fix: str
    hosts: list[str] = []
    ranks: list[int] = []
    evidence: list[str] = []

    def __str__(self) -> str:
        return f"{self.category}: {' '.join(self.summary.split())}"


class Finding(Cause):
    """What one preflight check found. Only an error stops a launch."""

    severity: Severity
    check: str


class Sign(Settings):
    """A line in a log that names a cause."""

    category: Category
    pattern: str = Field(min_length=1, description="A regular expression, searched for in each line.")
    summary: str = Field(min_length=1, description="What the line means, in one sentence.")
    fix: str = Field(description="What to do about it.")

    @field_validator("pattern")
    @classmethod
    def _compiles(cls, pattern: str) -> str:
        compile_pattern(pattern)
        return pattern


def compile_pattern(pattern: str) -> re.Pattern[str]:
    """Compile a user's regular expression, failing in the way that pydantic reports."""
    try:
        return re.compile(pattern)
    except re.error as error:
        raise ValueError(f"{pattern!r} is not a regular expression: {error}") from None
