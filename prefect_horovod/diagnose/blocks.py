"""From a log's bytes, however they were saved, to blocks of plain UTF-8 lines."""

import codecs
import re
import zlib
from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import IO

from prefect_horovod.model.errors import BadInput

BLOCK = 128 * 1024
OVERLAP = 400
"""A long line is cut into pieces that share this much, so that no phrase is split."""

_GZIP = b"\x1f\x8b\x08"
_ARCHIVES = (b"PK\x03\x04", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ\0", b"BZh91AY")
# Syslog and CloudWatch write a control character as # and its octal number.
_ESCAPE = re.compile(rb"\x1b\[[0-9;?]{0,30}[A-Za-z]|\x1b\][^\x07\x1b\n]{0,500}(?:\x07|\x1b\\)")
_OCTAL = {b"#033": b"\x1b", b"#011": b"\t", b"#015": b"\r"}


def read_blocks(stream: IO[bytes]) -> Iterator[bytes]:
    """The log in blocks of bounded size that end where a line does, if they can."""
    held = b""
    for chunk in _as_utf8(_unpacked(iter(partial(stream.read, BLOCK), b""))):
        data = held + chunk
        end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        if len(data) < BLOCK:
            held = data
        elif len(data) - end > BLOCK // 2:
            yield plain(data) + b"\n"
            held = data[-OVERLAP:]
        else:
            yield plain(data[:end])
            held = data[end:]
    yield plain(held)


def plain(block: bytes) -> bytes:
    """Without colour codes and NULs, and with one kind of line end."""
    if b"\0" in block:
        block = block.replace(b"\0", b"")
    if b"#" in block:
        for octal, character in _OCTAL.items():
            block = block.replace(octal, character)
    if b"\x1b" in block:
        block = _ESCAPE.sub(b"", block)
    return block.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in block else block


def _unpacked(chunks: Iterator[bytes]) -> Iterator[bytes]:
    first = next(chunks, b"")
    if first.startswith(_ARCHIVES):
        raise BadInput("the log is in an archive: unpack it first")
    chunks = chain([first], chunks)
    return _gunzipped(chunks) if first.startswith(_GZIP) else chunks


def _gunzipped(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """Unlike the gzip module, this reads a file that is still being written as far as it goes."""
    member = zlib.decompressobj(zlib.MAX_WBITS + 16)
    try:
        for packed in chunks:
            while packed:
                if member.eof:
                    member = zlib.decompressobj(zlib.MAX_WBITS + 16)
                yield member.decompress(packed, BLOCK)
                packed = member.unused_data if member.eof else member.unconsumed_tail
        yield member.flush()
    except zlib.error as error:
        raise BadInput(f"the log is a damaged gzip file: {error}") from None


def _as_utf8(chunks: Iterator[bytes]) -> Iterator[bytes]:
    # Without a mark, wide text reads well enough once its NULs are dropped.
    first = next(chunks, b"")
    if first.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encoding = "utf-32"
    elif first.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    else:
        return chain([first.removeprefix(codecs.BOM_UTF8)], chunks)
    return (text.encode() for text in codecs.iterdecode(chain([first], chunks), encoding, "replace"))
