"""A stream of bytes on disk that keeps its start and its end. Hosts and the launcher both use it.

The file at `path` holds the start. Once it has half the cap, the stream goes on in pieces named
`path@OFFSET`, of which the oldest are deleted. Bytes keep their offsets in the stream, so a copy can resume
anywhere, and what was deleted or couldn't be written shows as a gap.
"""

import os
from contextlib import suppress
from typing import List, Optional, Tuple

_PIECES = 8


class CappedLog:
    """One log, of which at most `cap` bytes are kept."""

    def __init__(self, path: str, cap: int, mode: int = 0o600) -> None:
        self.path = path
        self._cap = cap
        self._mode = mode
        self._piece: Optional[Tuple[int, int]] = None  # The start and the end of the one being written.

    def pieces(self) -> List[Tuple[int, int]]:
        """The start and the end of each, in order."""
        folder, name = os.path.split(self.path)
        found = []
        with suppress(OSError):
            for entry in os.listdir(folder):
                if entry == name or entry.startswith(name + "@"):
                    with suppress(OSError, ValueError):
                        start = int(entry[len(name) + 1 :] or 0)
                        found.append((start, start + os.stat(self._file(start)).st_size))
        return sorted(piece for piece in found if piece[1] > piece[0])

    def end(self) -> int:
        return max((end for _, end in self.pieces()), default=0)

    def is_lost(self) -> bool:
        """Whether the file that is being written has been deleted."""
        return self._piece is not None and not os.path.exists(self._file(self._piece[0]))

    def write(self, offset: int, data: bytes) -> None:
        """Writing the same bytes at the same offset again changes nothing. Raises OSError on a full disk."""
        rest = memoryview(data)
        while rest:
            start, end = self._piece or (self.pieces() or [(0, 0)])[-1]
            if not start <= offset <= end or offset >= self._limit(start):
                start = end = offset
                self._make_room()
            self._piece = (start, end)
            # To make a deleted file again would put zeros in the place of its bytes.
            descriptor = os.open(self._file(start), os.O_WRONLY | os.O_CREAT * (start == end), self._mode)
            try:
                written = os.pwrite(descriptor, rest[: self._limit(start) - offset], offset - start)
            finally:
                os.close(descriptor)
            offset, rest = offset + written, rest[written:]
            self._piece = (start, max(end, offset))

    def read(self, offset: int, most: int) -> Tuple[int, bytes]:
        """Bytes from `offset`, or from the end of the gap that it lies in, and where they start."""
        for start, end in self.pieces():
            if offset < end:
                with suppress(OSError), open(self._file(start), "rb") as file:
                    file.seek(max(0, offset - start))
                    return max(offset, start), file.read(most)
        return offset, b""

    def tail(self, most: int) -> bytes:
        offset, parts = max(0, self.end() - most), []
        while most > 0:
            offset, data = self.read(offset, most)
            if not data:
                break
            parts.append(data)
            offset, most = offset + len(data), most - len(data)
        return b"".join(parts)

    def join(self, end: int) -> None:
        """Make one file of a stream that ended at `end`, with a line that stands for each gap."""
        pieces, position = self.pieces(), 0
        with open(self.path, "ab") as whole:
            for start, stop in [*pieces, (end, end)]:
                if start > position:
                    whole.write(b"\n[prefect-horovod: %d bytes are left out here]\n" % (start - position))
                if 0 < start < stop:
                    with open(self._file(start), "rb") as piece:
                        piece.seek(max(0, position - start))
                        whole.writelines(iter(lambda: piece.read(1 << 20), b""))
                    whole.flush()
                    os.unlink(self._file(start))
                position = max(position, stop)

    def _file(self, start: int) -> str:
        return f"{self.path}@{start}" if start else self.path

    def _limit(self, start: int) -> int:
        return start + self._cap // 2 // _PIECES if start else self._cap // 2

    def _make_room(self) -> None:
        for start, _ in [piece for piece in self.pieces() if piece[0]][: 1 - _PIECES]:
            os.unlink(self._file(start))
