"""Lines of a text file, whatever its compression, encoding and line ends."""

import codecs
import contextlib
import io
import itertools
import re
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

from keystitch import storage
from keystitch.errors import UsageError
from keystitch.files.encodings import NAME_IT, find_encoding, is_utf8

MAX_LINE_BYTES = 1_000_000
COMPRESSED_SUFFIXES = (".gz", ".xz", ".bz2", ".zst")

_SAMPLE_BYTES, _SAMPLED_PARTS, _SEARCHED_PARTS = 1 << 14, 8, 1024
_UNDECODED = re.compile("[\udc80-\udcff]")  # bytes that `surrogateescape` let through


class Line(NamedTuple):
    number: int
    text: str
    problem: str | None = None


@contextlib.contextmanager
def decompressed(path: str) -> Iterator[IO[bytes]]:
    from xopen import xopen

    raw: Any
    with storage.reading(path) as raw:
        getattr(raw, "raw", raw).name = ""  # file names lie, and without one xopen goes by the first bytes
        with xopen(raw, "rb", threads=0) as file:
            try:
                yield file
            except Exception as error:  # each decompressor raises its own
                if file is raw or isinstance(error, UsageError) or getattr(error, "errno", None):
                    raise
                raise UsageError(f"{path}: the archive is cut off or damaged ({error})") from error


def has_content(line: str) -> bool:
    """Whether a line is more than blank, or than the Markdown fence around data that was copied from a chat."""
    return not re.fullmatch(r"\s*(```\w*\s*)?", line)


def has_byte_order_mark(path: str) -> bool:
    with decompressed(path) as file:
        return file.read(4).startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))


def _sample(path: str) -> bytes:
    """Return the first parts of the file that are more than ASCII."""
    with decompressed(path) as file:
        stream = io.BufferedReader(file)  # type: ignore[type-var]  # fsspec's own `readline` takes no limit
        parts = (stream.read(_SAMPLE_BYTES) + stream.readline(_SAMPLE_BYTES) for _ in range(_SEARCHED_PARTS))
        telling = (part for part in parts if not part.isascii() or 100 * part.count(0) > len(part))
        return b"".join(itertools.islice(telling, _SAMPLED_PARTS))


def encoding_of(path: str) -> str:
    return find_encoding(path, _sample(path))


def read_lines(path: str, encoding: str | None = None, max_bytes: int = MAX_LINE_BYTES) -> Iterator[Line]:
    """Every line. One that cannot be read comes with its problem, so that none is lost in silence."""
    is_guessed, encoding, number = not encoding, encoding or encoding_of(path), 0
    may_hide_utf8 = is_guessed and not encoding.lower().startswith("utf")  # in a file that was joined from two
    with decompressed(path) as file:
        try:
            stream = io.TextIOWrapper(file, encoding, errors="surrogateescape")
            while text := stream.readline(max_bytes + 1):
                number += 1
                if len(text) > max_bytes / 4 and len(text.rstrip("\n").encode(errors="replace")) > max_bytes:
                    while text and not text.endswith("\n"):
                        text = stream.readline(max_bytes)
                    yield Line(number, "", f"the line is longer than {max_bytes:,} bytes")
                elif not text.isascii() and (
                    _UNDECODED.search(text) or (may_hide_utf8 and is_utf8(text.encode(encoding)))
                ):
                    yield Line(number, "", f"the line is not valid {encoding}. If the file is in another, {NAME_IT}.")
                else:  # joined files have byte-order marks in the middle
                    yield Line(number, text.removesuffix("\n").lstrip("\ufeff"))
        except (LookupError, UnicodeError) as error:
            raise UsageError(f"{path}: not readable as {encoding} ({error})") from error
