"""Lines of a text file, whatever its compression, encoding and line ends."""

import codecs
import contextlib
import io
import re
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

from keystitch import storage
from keystitch.errors import UsageError
from keystitch.files import notices

MAX_LINE_BYTES = 1_000_000
COMPRESSED_SUFFIXES = (".gz", ".xz", ".bz2", ".zst")

#: One code page of single bytes. Offered more, chardet reads `café` as `cafй` and `crème` as `crčme` in short lists.
_ENCODINGS = "utf-8 utf-8-sig utf-16 utf-16-le utf-16-be utf-32 cp1252 cp932 cp949 gb18030 big5"
_SAMPLE_BYTES, _SAMPLES = 1 << 14, 1024
_UNDECODED = re.compile("[\udc80-\udcff]")  # bytes that `surrogateescape` let through
_NAME_IT = "name the encoding with --encoding (in a recipe, prepare.encoding)"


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


def has_byte_order_mark(path: str) -> bool:
    with decompressed(path) as file:
        return file.read(4).startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))


def find_encoding(path: str) -> str:
    """By the first part of the file that is more than ASCII. Any but Unicode is a guess, so its result is shown."""
    import chardet

    with decompressed(path) as file:
        stream = io.BufferedReader(file)  # type: ignore[type-var]  # fsspec's own `readline` takes no limit
        parts = (stream.read(_SAMPLE_BYTES) + stream.readline(_SAMPLE_BYTES) for _ in range(_SAMPLES))
        sample = next((part for part in parts if not part.isascii() or 100 * part.count(0) > len(part)), b"")
    encoding = chardet.detect(sample, include_encodings=_ENCODINGS.split())["encoding"]
    if encoding is None:
        raise UsageError(f"{path}: not a text file. Unpack it, or save it as text, CSV, xlsx, JSON Lines or Parquet.")
    if not encoding.lower().startswith("utf"):
        words = [word[:20] for word in re.split(r'[\s,;|"]', sample.decode(encoding, "replace")) if not word.isascii()]
        shown = ", ".join(list(dict.fromkeys(words))[:5])
        notices.warn(f"{path}: read as {encoding} ({shown}). If that is wrong, {_NAME_IT}.")
    return encoding


def read_lines(path: str, encoding: str | None = None, max_bytes: int = MAX_LINE_BYTES) -> Iterator[Line]:
    """Every line. One that cannot be read comes with its problem, so that none is lost in silence."""
    encoding, number = encoding or find_encoding(path), 0
    with decompressed(path) as file:
        try:
            stream = io.TextIOWrapper(file, encoding, errors="surrogateescape")
            while text := stream.readline(max_bytes + 1):
                number += 1
                if len(text) > max_bytes / 4 and len(text.rstrip("\n").encode(errors="replace")) > max_bytes:
                    while text and not text.endswith("\n"):
                        text = stream.readline(max_bytes)
                    yield Line(number, "", f"the line is longer than {max_bytes:,} bytes")
                elif not text.isascii() and _UNDECODED.search(text):
                    yield Line(number, "", f"the line is not valid {encoding}. If the file is in another, {_NAME_IT}.")
                else:  # joined files have byte-order marks in the middle
                    yield Line(number, text.removesuffix("\n").lstrip("\ufeff"))
        except (LookupError, UnicodeError) as error:
            raise UsageError(f"{path}: not readable as {encoding} ({error})") from error
