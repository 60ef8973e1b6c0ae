"""Writing cells into a delimited file. Every other byte stays as it was, so whatever saved the file can read it."""

import codecs
import io
import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import IO

from keystitch.constraints.base import Constraint, Violation
from keystitch.errors import UsageError
from keystitch.files.exports import extent
from keystitch.files.lines import decompressed, encoding_of
from keystitch.files.tables import Source

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}


def exact_encoding(path: str, named: str | None) -> str:
    """Return a codec that neither drops nor adds a byte-order mark."""
    with decompressed(path) as file:
        start = file.read(4)
    marked = next((name for mark, name in _MARKS.items() if start.startswith(mark)), None)
    return marked or codecs.lookup(named or encoding_of(path)).name.removesuffix("-sig")


@dataclass(frozen=True)
class Encodable(Constraint):
    """A text for a file in an older encoding, which has only some characters."""

    encoding: str

    def violations(self, text: str) -> list[Violation]:
        try:
            text.encode(self.encoding)
        except UnicodeEncodeError as error:
            message = f"the file's encoding, {self.encoding}, has no {text[error.start]!r}"
            return [Violation("encoding", message, (error.start, error.end))]
        return []


def _raw_cells(record: str, delimiter: str, count: int) -> list[str]:
    mark = re.escape(delimiter)
    cells = re.findall(rf'( *"(?:[^"]|"")*+"[^{mark}]*|[^{mark}]*){mark}', record + delimiter)
    return cells if len(cells) == count else record.split(delimiter)  # a writer of TSV that never quotes


def _raw_cell(text: str, delimiter: str, *, is_quoted: bool) -> str:
    has_quote = text.startswith('"') if delimiter == "\t" else '"' in text
    needs_quotes = has_quote or delimiter in text or "\n" in text or "\r" in text
    return '"{}"'.format(text.replace('"', '""')) if needs_quotes or is_quoted else text


def splice(
    path: str,
    encoding: str,
    source: Source,
    added: Sequence[str],
    rows: Iterable[tuple[Sequence[int], Mapping[str, str]]],
    target: IO[bytes],
) -> None:
    """Copy the file with `added` columns at its end. Each of `rows` is a row's `extent` and its new cells."""
    delimiter, columns = source.delimiter, {name: at for at, name in enumerate([*source.names, *added])}
    quotes_all = source.header.text == delimiter.join(f'"{cell}"' for cell in source.header.cells)
    with decompressed(path) as file:
        lines, read = io.TextIOWrapper(file, encoding, "surrogateescape", newline=""), 0
        written = io.TextIOWrapper(target, encoding, "surrogateescape", newline="")
        for (first, length, count), new in itertools.chain(
            [(extent(source.header), {one: one for one in added})], rows
        ):
            if not new and not added:
                continue
            written.writelines(itertools.islice(lines, first - 1 - read))
            whole, read = "".join(itertools.islice(lines, length)), first - 1 + length
            start, end = len(whole) - len(whole.lstrip("\ufeff")), len(whole.rstrip("\r\n"))
            cells = _raw_cells(whole[start:end], delimiter, count)
            cells += [""] * (len(source.names) - len(cells))
            cells[len(source.names) : len(source.names)] = ['""' * quotes_all] * len(added)
            for name, text in new.items():
                if problems := Encodable(encoding).violations(text):
                    raise UsageError(f"line {first}, {name}: {problems[0].message}. Change the text, or use UTF-8.")
                is_quoted = quotes_all or cells[columns[name]].startswith('"')
                cells[columns[name]] = _raw_cell(text, delimiter, is_quoted=is_quoted)
            written.write(whole[:start] + delimiter.join(cells) + whole[end:])
        written.writelines(lines)
        written.detach()
