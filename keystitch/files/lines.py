"""Lines of a text file, whatever its compression, encoding and line ends."""

import bz2
import codecs
import contextlib
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple

from keystitch import storage
from keystitch.errors import UsageError

MAX_LINE_BYTES = 1_000_000
COMPRESSED_SUFFIXES = (".gz", ".xz", ".bz2")

_ARCHIVES: list[tuple[re.Pattern[bytes], Callable[[IO[bytes]], Any]]] = [
    (re.compile(b"\x1f\x8b"), gzip.open),
    (re.compile(b"\xfd7zXZ"), lzma.open),
    (re.compile(b"BZh[1-9](1AY&SY|\x17rE8P)"), bz2.open),
]
_BYTE_ORDER_MARKS = [
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
]
_UNDECODED = re.compile("[\udc80-\udcff]")  # bytes that `surrogateescape` let through
_DECODED = re.compile("[\x80-\udc7f\udd00-\U0010ffff]")
_UNLIKE_WESTERN = re.compile("[\udcc0-\udcff]{4}")  # no western word has four accented letters in a row


class Line(NamedTuple):
    number: int
    text: str
    problem: str | None = None


@contextlib.contextmanager
def decompressed(path: str) -> Iterator[IO[bytes]]:
    """The content of `path`. Compression is known by its first bytes, since file names lie."""
    with storage.reading(path) as raw:
        start = raw.read(10)
        raw.seek(0)
        opener = next((opener for magic, opener in _ARCHIVES if magic.match(start)), None)
        try:
            yield opener(raw) if opener else raw
        except (EOFError, gzip.BadGzipFile, lzma.LZMAError, zlib.error, OSError) as error:
            if opener is None or getattr(error, "errno", None):
                raise
            raise UsageError(f"{path}: the archive is cut off or damaged ({error})") from error


def _unicode_encoding(path: str, sample: bytes) -> str | None:
    for mark, encoding in _BYTE_ORDER_MARKS:
        if sample.startswith(mark):
            return encoding
    even, odd = sample[::2].count(0), sample[1::2].count(0)
    if max(even, odd) > len(sample) / 4 and min(even, odd) < len(sample) / 40:
        return "utf-16-le" if odd > even else "utf-16-be"
    if even + odd > max(2, len(sample) / 100) or sample.startswith((b"PK\3\4", b"%PDF", b"\x28\xb5\x2f\xfd")):
        raise UsageError(f"{path}: not a text file. Unpack it, or save it as text, CSV, xlsx, JSON Lines or Parquet.")
    return None


def _bounded_lines(stream: IO[str], max_bytes: int) -> Iterator[Line]:
    number = 0
    while text := stream.readline(max_bytes + 1):
        number += 1
        if len(text) > max_bytes / 4 and len(text.rstrip("\n").encode(errors="replace")) > max_bytes:
            while text and not text.endswith("\n"):
                text = stream.readline(max_bytes)
            yield Line(number, "", f"the line is longer than {max_bytes:,} bytes")
        else:
            yield Line(number, text.removesuffix("\n"))


def read_lines(path: str, encoding: str | None = None, max_bytes: int = MAX_LINE_BYTES) -> Iterator[Line]:
    """Every line. One that cannot be read comes with its problem, so that none is lost in silence."""
    with decompressed(path) as file:
        sample = file.read(1 << 16)
        file.seek(0)
        encoding = encoding or _unicode_encoding(path, sample)
        is_utf8 = encoding is None and bool(_DECODED.search(sample.decode(errors="surrogateescape")))
        try:
            stream = io.TextIOWrapper(file, encoding or "utf-8", errors="surrogateescape")
            for line in _bounded_lines(stream, max_bytes):
                if line.text.isascii():
                    yield line
                elif not _UNDECODED.search(line.text):
                    is_utf8 = True
                    yield line._replace(text=line.text.lstrip("\ufeff"))  # joined files have marks in the middle
                elif encoding or is_utf8:
                    yield Line(line.number, "", f"the line is not valid {encoding or 'UTF-8'}")
                else:
                    yield _as_windows_1252(path, line)
        except LookupError as error:
            raise UsageError(f"{path}: {error}") from error
        except UnicodeError as error:
            raise UsageError(f"{path}: not valid {encoding}, or cut off ({error})") from error


def _as_windows_1252(path: str, line: Line) -> Line:
    if not _UNLIKE_WESTERN.search(line.text):
        with contextlib.suppress(UnicodeDecodeError):
            return line._replace(text=line.text.encode(errors="surrogateescape").decode("cp1252"))
    raise UsageError(
        f"{path}, line {line.number}: neither UTF-8, UTF-16 nor Windows-1252. "
        "Name the encoding with --encoding (in a recipe, prepare.encoding)."
    )
