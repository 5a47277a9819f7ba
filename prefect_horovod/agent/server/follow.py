"""Copies what a job adds to its own log files into the attempt's folder, masked, for collection."""

import os
import threading
from binascii import crc32
from contextlib import suppress
from typing import Dict, List

from ..facts.environment import Environment
from ..facts.storage import network_mounts
from ..runtime.masking import Masker
from ..runtime.state import AttemptFolder
from ..stored import FOLLOWED_PREFIX, ReadPosition

MOST_FILES = 256


def note_sizes(attempt: AttemptFolder, environment: Environment) -> None:
    """What an earlier attempt wrote is not this one's progress."""
    places = {}
    for path in _matching(attempt, environment):
        with suppress(OSError):
            size = os.stat(path).st_size
            places[path] = ReadPosition(read=size, before=_just_before(path, size))
    attempt.followed.write(places)


class Follower:
    """One attempt's."""

    def __init__(self, attempt: AttemptFolder, environment: Environment) -> None:
        self._attempt = attempt
        self._environment = environment
        self._copying = threading.Lock()
        self._places: Dict[str, ReadPosition] = {}  # In case their file is deleted.

    def copy(self, last: bool = False) -> None:
        with self._copying:
            places = self._places = self._attempt.followed.read() or self._places
            for path in _matching(self._attempt, self._environment):
                place = places.setdefault(path, ReadPosition())
                with suppress(OSError):
                    while self._copy_some(path, place, last):
                        self._attempt.followed.write(places)

    def _copy_some(self, path: str, place: ReadPosition, last: bool) -> bool:
        if _just_before(path, place.read) != place.before:  # It was truncated or replaced.
            place.read = place.before = 0
        with open(path, "rb") as file:
            file.seek(place.read)
            data = file.read(1 << 20)
        masker = Masker(self._environment.secrets())
        masked = masker.feed(data)
        if last and len(data) < 1 << 20:
            masked += masker.flush()
        taken = len(data) - masker.held
        relative = os.path.relpath(path, self._environment.workdir)
        name = FOLLOWED_PREFIX + "_".join(part for part in relative.split("/") if part != "..")[-150:]
        self._attempt.log(name).write(place.copied, masked)
        place.read, place.copied = place.read + taken, place.copied + len(masked)
        place.before = _just_before(path, place.read)
        return taken > 0


def _just_before(path: str, offset: int) -> int:
    """A checksum of the bytes that lead up to `offset`."""
    with open(path, "rb") as file:
        file.seek(max(0, offset - 256))
        return crc32(file.read(min(offset, 256)))


def _matching(attempt: AttemptFolder, environment: Environment) -> List[str]:
    """Files on a network file system are left to the first host, or every host would send them."""
    import glob

    paths = []
    for pattern in attempt.plan.files:
        paths += glob.glob(os.path.join(glob.escape(environment.workdir), os.path.expanduser(pattern)))
    if 0 not in attempt.plan.ranks:
        remote = tuple(point + "/" for point in network_mounts())
        paths = [path for path in paths if not os.path.realpath(path).startswith(remote)]
    return sorted(path for path in set(paths) if os.path.isfile(path))[:MOST_FILES]
