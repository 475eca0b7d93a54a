"""Text files of any encoding as blocks of whole lines in UTF-8, and as one row a line."""

import codecs
import lzma
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardloader.errors import DataError
from shardloader.formats.compression import MAGIC_BYTES, decompressor
from shardloader.prep.advice import flag
from shardloader.prep.read import chunk
from shardloader.prep.read.chunk import Advance, Chunk, Parse, is_blank
from shardloader.prep.settings import ReadSettings

RECORD_LIMIT = 64 << 20  # an open quote or a file without line ends must not fill the memory

_MARKS = {  # longest first: UTF-32's mark starts with UTF-16's
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
# Most UTF-16 is also valid UTF-8, but with a zero or a control character in every other byte.
_WIDE = re.compile(rb"\0[^\0][\0-\x08]|\n\0\0\0")
_COLUMN_NAMES = re.compile(r"([^\W\d][^\t,.?!]{0,30})?(\t[^\W\d][^\t,.?!]{0,30})+\t*")


@dataclass(frozen=True)
class InputFile:
    name: str  # as the user wrote it
    path: str  # a local file with its bytes
    format: str = "text"


@dataclass(frozen=True)
class LineBlock:
    """Whole lines of a file, as they are handed to one thread."""

    data: bytes  # ends with a line end
    line: int  # the number of its first line, from 1

    def after(self, position: int) -> "LineBlock":
        return LineBlock(self.data[position:], self.line_at(position))

    def line_at(self, position: int) -> int:
        return self.line + int(
            np.count_nonzero(np.frombuffer(self.data, np.uint8, position) == ord("\n"))
        )


def arrow_buffer(data: bytes) -> pa.Buffer:
    """A copy that Arrow owns. To free Python's bytes, its threads would need the GIL at exit."""
    return pa.scalar(data, pa.large_binary()).as_buffer()


def opener_of(file: BinaryIO) -> Any:
    """What decompresses this file, going by its first bytes; None if it is not compressed."""
    magic = file.read(MAGIC_BYTES)
    file.seek(0)
    return decompressor(magic)


def read_bytes(source: InputFile, advance: Advance = int) -> Iterator[bytes]:
    """The decompressed bytes of a file, a piece at a time."""
    with open(source.path, "rb") as file:
        opener = opener_of(file)
        stream = opener(file) if opener else file
        position = 0
        while True:
            try:
                piece = stream.read(chunk.CHUNK_BYTES)
            except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
                raise DataError(
                    f"{source.name}: is cut short or damaged ({error}); copy the file again"
                ) from None
            advance(file.tell() - position)
            position = file.tell()
            if not piece:
                return
            yield piece


def read_text(source: InputFile, encoding: str | None, advance: Advance) -> Iterator[str]:
    """The decoded text, in pieces that may end in the middle of a line."""
    pieces = read_bytes(source, advance)
    head = next(pieces, b"")
    marked = next((name for mark, name in _MARKS.items() if head.startswith(mark)), None)
    if not (marked or encoding) and _WIDE.search(head, 0, 4096):
        raise DataError(
            f"{source.name}: has zero bytes and no byte-order mark; pass "
            f"{flag('encoding', 'utf-16-le')} or utf-16-be for UTF-16, or "
            f"{flag('encoding', 'utf-8')} if they are NUL characters"
        )
    encoding, done = marked or encoding or "utf-8", 0
    try:
        for done, text in enumerate(codecs.iterdecode(chain([head], pieces), encoding), 1):
            yield text if done > 1 else text.lstrip("\ufeff")
    except UnicodeError as error:
        problem, before = str(error), ""
        if isinstance(error, UnicodeDecodeError):
            before = error.object[: error.start].decode(encoding, "replace")
            problem = f"byte 0x{error.object[error.start]:02x} is not valid {encoding}"
        again = islice(codecs.iterdecode(read_bytes(source), encoding), done)
        line = 1 + sum(text.count("\n") or text.count("\r") for text in chain(again, [before]))
        advice = (
            "its byte-order mark names that encoding, so mend the line or remove the mark"
            if marked
            else f"name the file's encoding, such as {flag('encoding', 'cp1252')} for Windows"
        )
        raise DataError(f"{source.name}: line {line}: {problem}; {advice}") from None


def read_blocks(source: InputFile, reading: ReadSettings, advance: Advance) -> Iterator[LineBlock]:
    """Blocks of whole lines, from below those that --skip-lines leaves out."""
    for block in _all_blocks(source, reading.encoding, advance):
        left = (reading.skip_lines or 0) - block.line + 1
        if left > 0:
            block = block.after(len(block.data) - len(block.data.split(b"\n", left)[-1]))
        if block.data:
            yield block


def _all_blocks(source: InputFile, encoding: str | None, advance: Advance) -> Iterator[LineBlock]:
    """Blocks of whole lines. A lone CR ends a line only in a file that has no LF."""
    line, rest, end = 1, b"", b""
    for text in read_text(source, encoding, advance):
        rest += text.encode()
        if not end:
            end = b"\n" if b"\n" in rest else b"\r" if b"\r" in rest.rstrip(b"\r") else b""
        cut = rest.rfind(end) + 1 if end else 0
        if cut:
            block = LineBlock(_clean(rest[:cut], end), line)
            line, rest = block.line_at(len(block.data)), rest[cut:]
            yield block
        check_size(source, line, len(rest), "check that it is a text file with one row a line")
    if rest:
        yield LineBlock(_clean(rest + (end or b"\n"), end), line)


def check_size(source: InputFile, line: int, size: int, advice: str) -> None:
    if size > RECORD_LIMIT:
        raise DataError(
            f"{source.name}: line {line}: a row is longer than the limit of "
            f"{RECORD_LIMIT >> 20} MiB; {advice}"
        )


def _clean(data: bytes, end: bytes) -> bytes:
    if end == b"\r":
        data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    elif b"\r" in data:
        # Twice, since Python's csv module on Windows can leave CR CR LF.
        data = data.replace(b"\r\n", b"\n").replace(b"\r\n", b"\n")
    if codecs.BOM_UTF8[0] in data:  # a quick look first; files joined with `cat` keep their marks
        data = data.removeprefix(codecs.BOM_UTF8).replace(b"\n" + codecs.BOM_UTF8, b"\n")
    return data


def read_lines(source: InputFile, reading: ReadSettings, advance: Advance) -> Iterator[Parse]:
    for number, block in enumerate(read_blocks(source, reading, advance)):
        if not (number or reading.input_format or reading.as_records) and _is_table(block):
            raise DataError(
                f"{source.name}: looks like a table with tabs and a header, as spreadsheets save "
                f"text; pass {flag('input_format', 'tsv')} or, if each line is one text, "
                + flag("input_format", "text")
            )
        yield partial(_parse_lines, source, block, bool(reading.keep_blank))


def _is_table(block: LineBlock) -> bool:
    """Whether one of the first lines has short names between tabs, and most have as many tabs."""
    lines = [line for line in block.data[:16384].decode(errors="ignore").split("\n") if line]
    header = next(filter(_COLUMN_NAMES.fullmatch, lines[:5]), "")
    even = sum(line.count("\t") == header.count("\t") for line in lines)
    return "\t" in header.strip() and even > max(len(lines) // 2, 1)


def _parse_lines(source: InputFile, block: LineBlock, keep_blank: bool) -> Chunk:
    whole = pa.array([block.data[:-1]], pa.large_binary()).view(pa.large_string())
    lines = pc.split_pattern(whole, "\n").flatten()
    numbers = np.arange(block.line, block.line + len(lines))
    if not keep_blank:
        kept = pc.invert(is_blank(lines))
        lines, numbers = lines.filter(kept), numbers[kept.to_numpy(zero_copy_only=False)]
    return Chunk(
        {"text": lines}, len(lines), lambda row: f"{source.name}: line {numbers[row]}", ("text",)
    )
