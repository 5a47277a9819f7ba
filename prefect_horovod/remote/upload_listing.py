"""Which files of a local folder go to the hosts."""

import os
import stat
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from pathspec import GitIgnoreSpec

from prefect_horovod.agent.server.upload import FOLDER, digest
from prefect_horovod.hosts.files import decode
from prefect_horovod.model.errors import BadInput

MAX_FILES = 100_000
MAX_BYTES = 4 * 2**30
IGNORE_FILE = ".prefectignore"

_NEVER = {".git", ".hg", ".svn", "__pycache__", ".prefect-horovod", FOLDER}
# Python environments work only where they were made.
_MARKS_OF_AN_ENVIRONMENT = ("pyvenv.cfg", "conda-meta")

Rules = list[tuple[Path, GitIgnoreSpec]]


@dataclass(frozen=True)
class LocalFile:
    """A file or a symbolic link. `name` is its path from the folder."""

    name: str
    path: Path
    size: int
    mode: int
    digest: str


def list_files(folder: str, is_checkpoint: Callable[[str], bool]) -> list[LocalFile]:
    """Raises BadInput for a folder that is missing, empty, unreadable or past the limits."""
    root = Path(os.path.expanduser(folder))
    try:
        own_rules = (root / IGNORE_FILE).is_file()
        found, total = [], 0
        for path in _walk(root, IGNORE_FILE if own_rules else ".gitignore", []):
            if is_checkpoint(name := path.relative_to(root).as_posix()):
                continue
            status = path.lstat()
            size = 0 if stat.S_ISLNK(status.st_mode) else status.st_size
            found.append((name, path, size, status.st_mode & 0o777))
            total += size
            if total > MAX_BYTES or len(found) > MAX_FILES:
                raise BadInput(
                    f"the folder to upload, {folder}, passes the limit of {MAX_FILES:,} files or "
                    f"{MAX_BYTES // 2**30} GiB at {name!r}: list data in its {IGNORE_FILE}"
                )
        if not found:
            raise BadInput(f"the folder to upload, {folder}, has no files, or only ignored ones")
        return [LocalFile(name, path, size, mode, digest(str(path))) for name, path, size, mode in found]
    except OSError as error:
        raise unreadable(error) from None


def unreadable(error: OSError) -> BadInput:
    return BadInput(f"can't upload {error.filename!r}: {error.strerror}")


def _walk(folder: Path, ignore_file: str, inherited: Rules) -> Iterator[Path]:
    rules = [*_read_rules(folder / ignore_file), *inherited]
    with os.scandir(folder) as listing:
        entries = sorted(listing, key=lambda entry: entry.name)
    for entry in entries:
        path, is_folder = Path(entry.path), entry.is_dir(follow_symlinks=False)
        if entry.name in _NEVER or _is_ignored(path, is_folder, rules):
            continue
        if not is_folder:
            if entry.is_symlink() or entry.is_file():
                yield path
        elif not any((path / mark).exists() for mark in _MARKS_OF_AN_ENVIRONMENT):
            yield from _walk(path, ignore_file, rules)


def _read_rules(file: Path) -> Rules:
    if not file.is_file():
        return []
    lines = decode(file.read_bytes(), str(file)).removeprefix("\ufeff").splitlines()
    try:
        return [(file.parent, GitIgnoreSpec.from_lines(lines))]
    except ValueError as error:
        raise BadInput(f"{file}: {error}") from None


def _is_ignored(path: Path, is_folder: bool, rules: Rules) -> bool:
    """As in git, the nearest file that has a rule for it decides."""
    for base, spec in rules:
        verdict = spec.check_file(path.relative_to(base).as_posix() + "/" * is_folder).include
        if verdict is not None:
            return verdict
    return False
