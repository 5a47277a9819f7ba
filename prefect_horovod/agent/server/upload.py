"""Receives the launcher's files. It deletes nothing, and replaces only what an earlier upload wrote."""

import json
import os
import re
import stat
from contextlib import suppress
from typing import Callable, Dict, List, Sequence

from .. import protocol
from ..facts.environment import native
from ..protocol import AgentError, ErrorKind
from ..runtime.files import read_json
from .session import Session

FOLDER = ".prefect-horovod-upload"
LINK = "link to "
# More than one, since an upload may be cut short, and NFS may show a host an older file.
_VERSIONS_KEPT = 8


def digest(path: str) -> str:
    """What a file holds, or where a link points."""
    mode = os.lstat(path).st_mode
    if stat.S_ISLNK(mode):
        return LINK + os.fsencode(os.readlink(path)).decode("utf-8", "surrogateescape")
    if not stat.S_ISREG(mode):
        return "not a file"
    from hashlib import sha256

    content = sha256()
    with open(path, "rb") as file:
        for block in iter(lambda: file.read(1 << 20), b""):
            content.update(block)
    return content.hexdigest()


@protocol.ElectWriter.handler
def elect_writer(session: Session, request: protocol.ElectWriter) -> bool:
    """mkdir is atomic on network file systems too."""
    lock = _lock_dir(request.workdir, request.token)
    os.makedirs(os.path.dirname(lock), exist_ok=True)
    try:
        os.mkdir(lock)
    except FileExistsError:
        return False
    session.at_exit.append(lambda: _unlock(lock))
    return True


@protocol.FinishUpload.handler
def finish(session: Session, request: protocol.FinishUpload) -> None:
    _unlock(_lock_dir(request.workdir, request.token))


def _unlock(lock: str) -> None:
    with suppress(OSError):
        os.rmdir(lock)


@protocol.CompareFiles.handler
def compare(session: Session, request: protocol.CompareFiles) -> List[str]:
    root, checkpoints = _root(request.workdir), request.checkpoints
    record = os.path.join(root, FOLDER, "written.json")
    before: Dict[str, List[str]] = read_json(record) or {}
    written = dict(before)
    is_checkpoint = _checkpoint_test(root, *checkpoints) if checkpoints else None
    wanted, foreign = [], []
    for name, (content, mode) in request.entries.items():
        path = os.path.join(root, native(name))
        if is_checkpoint and is_checkpoint(path):
            continue
        earlier = before.get(name, [])
        written[name] = [content, *(other for other in earlier if other != content)][:_VERSIONS_KEPT]
        try:
            found = digest(path)
        except FileNotFoundError:
            wanted.append(name)
        except NotADirectoryError:
            foreign.append(name)
        else:
            if found != content and found not in earlier:
                foreign.append(name)
            elif found != content or (os.lstat(path).st_mode ^ mode) & stat.S_IXUSR:
                wanted.append(name)
    if foreign:
        more = f" and {len(foreign) - 3} more" if len(foreign) > 3 else ""
        raise AgentError(ErrorKind.FOREIGN_FILE, f"{', '.join(map(repr, foreign[:3]))}{more} in {root}")
    if written != before:
        _put(record, json.dumps(written))
        _put(os.path.join(root, FOLDER, ".gitignore"), "*\n")
    return wanted


@protocol.ReceiveFiles.handler
def receive(session: Session, request: protocol.ReceiveFiles) -> None:
    """A file takes its name only when it is whole, so no reader sees a part of one."""
    if _discard_drafts not in session.at_exit:
        session.at_exit.append(_discard_drafts)
    try:
        for piece in request.pieces:
            _write(_root(request.workdir), piece)
    except BaseException:
        _discard_drafts()
        raise


_drafts: Dict[str, str] = {}


def _write(root: str, piece: protocol.FilePiece) -> None:
    path = os.path.join(root, native(piece.path))
    if piece.offset == 0:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        _discard_drafts()
        _drafts[path] = _draft_beside(path)
    draft = _drafts[path]
    if piece.digest.startswith(LINK):
        os.symlink(native(piece.digest[len(LINK) :]), draft)
    else:
        mode = piece.mode | stat.S_IRUSR | stat.S_IWUSR
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_APPEND, mode), "ab") as file:
            file.write(piece.data)
    if piece.last:
        if digest(draft) != piece.digest:
            raise AgentError(ErrorKind.CHANGED_FILE, repr(piece.path))
        os.replace(draft, path)
        del _drafts[path]


def _discard_drafts() -> None:
    while _drafts:
        with suppress(OSError):
            os.unlink(_drafts.popitem()[1])


def _put(path: str, text: str) -> None:
    draft = _draft_beside(path)
    try:
        with open(draft, "w") as file:
            file.write(text)
        os.replace(draft, path)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(draft)


def _draft_beside(path: str) -> str:
    """A name that no other host on a shared file system picks."""
    return os.path.join(os.path.dirname(path), f"{FOLDER}.{os.urandom(16).hex()}")


def _checkpoint_test(root: str, folder: str, names: str) -> Callable[[str], bool]:
    """All in the checkpoint folder counts, unless the workdir lies in it: then only what `names` matches."""
    named = os.path.abspath(os.path.join(root, os.path.expanduser(native(folder))))
    real = _parts(os.path.realpath(named))
    holds_workdir = _starts(_parts(os.path.realpath(root)), real)

    def is_checkpoint(path: str) -> bool:
        if _starts(_parts(named), _parts(path)):
            return True  # A link here would lead the job to another folder.
        target = [*_parts(os.path.realpath(os.path.dirname(path))), os.path.basename(path)]
        if not _starts(target, real):
            return False
        return not holds_workdir or any(re.fullmatch(names, part) for part in target[len(real) :])

    return is_checkpoint


def _parts(path: str) -> List[str]:
    return [part for part in path.split("/") if part]


def _starts(parts: Sequence[str], prefix: Sequence[str]) -> bool:
    return parts[: len(prefix)] == prefix


def _root(workdir: str) -> str:
    return os.path.abspath(os.path.expanduser(native(workdir)))


def _lock_dir(workdir: str, token: str) -> str:
    return os.path.join(_root(workdir), FOLDER, token)
