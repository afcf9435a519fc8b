"""A file's text, a block at a time. Text from a pipe is passed on as soon as it arrives."""

import codecs
import gzip
import io
import json
import zlib
from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import IO, Any

from jobledger.errors import InvalidRequest

BLOCK_BYTES = 128 * 1024

_OTHER_FORMATS = {
    b"PK\x03\x04": "a workbook or a ZIP archive; save the sheet as CSV, or unpack it",
    b"\xd0\xcf\x11\xe0": "an Excel workbook; save the sheet as CSV",
    b"PAR1\x15": "a Parquet file; convert it to CSV or JSON Lines",
    b"BZh91AY": "compressed with bzip2; pipe it through bzcat",
    b"\xfd7zXZ": "compressed with xz; pipe it through xzcat",
    b"\x28\xb5\x2f\xfd": "compressed with zstd; pipe it through zstdcat",
}


class _Blocks(io.RawIOBase):
    """Blocks as a file, for `gzip`."""

    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks, self._rest = blocks, memoryview(b"")

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(self._blocks, b""))
        size = min(len(buffer), len(self._rest))
        buffer[:size], self._rest = self._rest[:size], self._rest[size:]
        return size


def read_text(source: IO[bytes], encoding: str | None) -> Iterator[str]:
    """Decompress and decode it. No block ends between a CR and its LF."""
    head, blocks = _peek(source)
    try:
        if head.startswith(b"\x1f\x8b"):
            head, blocks = _peek(gzip.GzipFile(fileobj=_Blocks(blocks), mode="rb"))
        for start, what in _OTHER_FORMATS.items():
            if head.startswith(start):
                raise InvalidRequest(f"the input is {what}")
        yield from _decode(blocks, encoding or json.detect_encoding(head))
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise InvalidRequest(f"the gzip data is cut short or damaged: {error}") from None


def _peek(source: Any) -> tuple[bytes, Iterator[bytes]]:
    blocks = iter(partial(getattr(source, "read1", source.read), BLOCK_BYTES), b"")
    head = b""
    while len(head) < 8 and (block := next(blocks, b"")):
        head += block
    return head, chain([head], blocks)


def _decode(blocks: Iterator[bytes], encoding: str) -> Iterator[str]:
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), False)
    line, is_first = 1, True
    try:
        for block in blocks:
            text = decoder.decode(block)
            if text := text.removeprefix("\ufeff") if is_first else text:
                line, is_first = line + (text.count("\n") or text.count("\r")), False
                yield text
        yield decoder.decode(b"", final=True)
    except UnicodeError as error:
        if isinstance(error, UnicodeDecodeError):
            before = error.object[: error.start]
            line += before.count(b"\n") or before.count(b"\r")
        raise InvalidRequest(
            f"line {line} is not {encoding.upper().removesuffix('-SIG')} text; save the file as "
            "UTF-8, or name its encoding, as in --encoding cp1252 for Excel's plain CSV in Western "
            "Europe and America"
        ) from None
