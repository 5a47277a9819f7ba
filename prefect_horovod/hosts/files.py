"""A host file's text, however it was saved."""

import codecs
import os
import selectors
import time

from prefect_horovod.hosts.parsing import parse_hosts
from prefect_horovod.model.errors import BadInput
from prefect_horovod.model.host import Host

MAX_BYTES = 16 * 2**20
PIPE_TIMEOUT = 10.0


def read_host_file(path: str) -> list[Host]:
    origin = path if path.isprintable() and len(path) < 300 else repr(path[:300])
    try:
        content = _read(os.path.expanduser(path))
    except TimeoutError:
        raise BadInput(f"the host file {origin} didn't end within {PIPE_TIMEOUT:g} s") from None
    except (OSError, ValueError) as error:
        raise BadInput(f"can't read the host file {origin}: {getattr(error, 'strerror', error)}") from None
    return parse_hosts(decode(content, origin), origin)


def decode(content: bytes, origin: str) -> str:
    if len(content) > MAX_BYTES:
        raise BadInput(f"{origin} is larger than the limit of {MAX_BYTES // 2**20} MiB")
    # Names are ASCII, so what can't be decoded is in a comment, or is refused later as part of a name.
    text = content.decode(_encoding(content), errors="replace")
    if "\0" in text:
        raise BadInput(f"{origin} is not text: save it as plain UTF-8")
    return text


def _encoding(content: bytes) -> str:
    if content.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if content[1:2] == b"\0":
        return "utf-16-le"
    return "utf-16-be" if content[:1] == b"\0" else "utf-8"


def _read(path: str) -> bytes:
    """Read to just past the limit. A pipe, such as the shell's `<(command)`, has a deadline."""
    deadline = time.monotonic() + PIPE_TIMEOUT
    content = bytearray()
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    try:
        while len(content) <= MAX_BYTES:
            try:
                chunk = os.read(descriptor, 2**20)
            except BlockingIOError:
                _wait_for_data(descriptor, deadline)
                continue
            if not chunk:
                break
            content += chunk
    finally:
        os.close(descriptor)
    return bytes(content)


def _wait_for_data(descriptor: int, deadline: float) -> None:
    with selectors.DefaultSelector() as selector:
        selector.register(descriptor, selectors.EVENT_READ)
        left = deadline - time.monotonic()
        if left <= 0 or not selector.select(left):
            raise TimeoutError
