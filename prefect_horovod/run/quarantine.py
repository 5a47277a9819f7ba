"""Machines that have proved broken, kept out of later runs."""

from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Protocol

from pydantic import ValidationError

from prefect_horovod.model.base import Record
from prefect_horovod.model.cause import Category, Cause
from prefect_horovod.model.events import now
from prefect_horovod.model.log import ignoring
from prefect_horovod.model.run_folder import home


class Quarantined(Record):
    """One machine's record."""

    format: int = 1
    identity: str
    """The machine's own. Its address may pass to a healthy one."""
    host: str
    category: Category
    reason: str
    since: datetime
    until: datetime

    @property
    def holds(self) -> bool:
        return now() < self.until

    def as_cause(self, host: str) -> Cause:
        return Cause(
            category=self.category,
            summary=f"{host} is in quarantine until {self.until:%Y-%m-%d %H:%M} UTC: {self.reason}",
            fix=f"Give a spare, or repair it and run `prefect-horovod quarantine --release {self.host}`.",
            hosts=[host],
        )


class Quarantine(Protocol):
    """A store with one record a machine, so that two runs never overwrite each other's. It may block."""

    def records(self) -> list[Quarantined]: ...

    def add(self, record: Quarantined) -> None: ...

    def release(self, record: Quarantined) -> None: ...


class QuarantineFolder:
    """A `Quarantine` in a folder of the launcher's."""

    def __init__(self, path: Path | None = None) -> None:
        self._path = path or home() / "quarantine"

    def records(self) -> list[Quarantined]:
        found = []
        for file in sorted(self._path.glob("*.json")):
            with suppress(FileNotFoundError), ignoring(ValidationError, f"read {file}"):
                found.append(Quarantined.model_validate_json(file.read_bytes()))
        return found

    def add(self, record: Quarantined) -> None:
        self._path.mkdir(parents=True, exist_ok=True)
        draft = self._path / f"{record.identity}.new"
        draft.write_text(record.model_dump_json(indent=1), encoding="utf-8")
        draft.replace(draft.with_suffix(".json"))

    def release(self, record: Quarantined) -> None:
        (self._path / f"{record.identity}.json").unlink(missing_ok=True)
