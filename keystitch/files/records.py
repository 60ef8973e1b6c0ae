"""Records from any supported file. Corpora, requests and outputs are all read through here."""

import contextlib
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

from keystitch import storage
from keystitch.errors import UsageError, first_line
from keystitch.files import lakes, notices
from keystitch.files.lines import COMPRESSED_SUFFIXES, decompressed, encoding_of, has_content, read_lines
from keystitch.files.tables import Header, Record, find_delimiter, is_output, is_table, read_delimited
from keystitch.files.workbooks import read_workbook
from keystitch.text.sentences import ends_sentence

Format = Literal["text", "json", "parquet", "delimited", "xlsx"]

MAX_NESTING = 20
TOO_DEEP = f"nested more than {MAX_NESTING} deep"
MAX_JSON_ARRAY_BYTES = 256_000_000
_NESTED = (dict, list, tuple)

_SUFFIXES: dict[str, Format] = {
    "json": "json",
    "jsonl": "json",
    "ndjson": "json",
    "parquet": "parquet",
    "csv": "delimited",
    "tsv": "delimited",
    "xlsx": "xlsx",
}

#: What lies beside the data in a folder: its description, and what editors and file managers leave.
_CLUTTER = re.compile(
    r"(?i:(readme|licen[cs]e|copying|changelog)(\.\w+)*|thumbs\.db|desktop\.ini|dataset_infos?\.json|citation\.cff)"
    r"|(README|LICEN[CS]E)[-_].*|NOTICE(\.\w+)?|(MD5|SHA\d+)SUMS|~\$.*|.*(~|\.lock|\.md5|\.sha256)"
)
_DATA_FRAME = 'a table by columns or by index. Save it a record to a row: in pandas, to_json(orient="records").'


class _Number(float):
    """A JSON number that prints as it was typed, so that the keyword 3.50 does not become 3.5."""

    def __init__(self, typed: str) -> None:
        self.typed = typed

    def __str__(self) -> str:
        return self.typed


_JSON = json.JSONDecoder(parse_float=_Number, strict=False)


def data_files(patterns: Iterable[str]) -> list[str]:
    """The files that paths, folders and globs name, less the clutter in those folders. A Delta table is one file."""
    found: list[str] = []
    for pattern in patterns:
        paths = lakes.with_snapshots(pattern, storage.expand([pattern]))
        clutter = [one for one in paths if one != storage.absolute(pattern) and _CLUTTER.fullmatch(storage.name(one))]
        if names := ", ".join(map(storage.name, clutter)):
            if clutter == paths:
                raise UsageError(f"{pattern}: holds no data, only {names}")
            notices.warn(f"{pattern}: skipped {names}. To read such a file, name it.")
        found += (path for path in paths if path not in clutter)
    return list(dict.fromkeys(found))


def _suffix(path: str) -> str:
    name = storage.name(path).lower()
    return (name.rpartition(".")[0] if name.endswith(COMPRESSED_SUFFIXES) else name).rpartition(".")[2]


def detect_format(
    path: str, encoding: str | None = None, header: Header | None = None, *, prose: bool = False
) -> Format:
    """By content where that is certain, then by name.

    With `header`, a text file that has one is a table. Where it may be `prose`, the rows below must fit the header too.
    """
    with decompressed(path) as file:
        start = file.read(4)
    if start == b"PAR1" or lakes.table_folder(path):
        return "parquet"
    if start == b"\xd0\xcf\x11\xe0":
        raise UsageError(f"{path}: an old or password-protected Office file. Save it as xlsx or CSV.")
    if known := _SUFFIXES.get(_suffix(path)):
        return known
    if start == b"PK\3\4" and header:
        return "xlsx"
    top = list(itertools.islice((line for line in read_lines(path, encoding) if has_content(line.text)), 8))
    if re.match(r'\s*(\[\s*)?\{\s*"[^"]*"\s*:', "".join(line.text for line in top)):
        return "json"
    if not header or not top or ends_sentence(top[0].text):  # such as `Call, text, or write.`
        return "text"
    return "delimited" if is_table(top, header) or (not prose and find_delimiter(top[:1], header)) else "text"


def likely_encoding(path: str, fallback: str | None) -> str | None:
    """Return the encoding of a file that people may have saved in another, or `fallback` where it cannot be told."""
    if not fallback or _SUFFIXES.get(_suffix(path)) in ("xlsx", "parquet"):
        return None
    with contextlib.suppress(UsageError), notices.sent_to(lambda _: None):
        return found if (found := encoding_of(path)).lower().startswith("utf") else fallback
    return fallback


def too_deep(value: Any, room: int = MAX_NESTING) -> bool:
    if not isinstance(value, _NESTED):
        return False
    parts = value.values() if isinstance(value, dict) else value
    return not room or (set(map(type, parts)) != {str} and any(too_deep(part, room - 1) for part in parts))


def _json_record(place: str, value: Any) -> Record:
    if not isinstance(value, dict):
        return Record(place, problem="not a JSON object")
    is_frame = bool(value) and all(isinstance(column, dict) for column in value.values())
    if is_frame or value.keys() - {"index"} in ({"columns", "data"}, {"schema", "data"}):
        return Record(place, problem=_DATA_FRAME)
    return Record(place, problem=TOO_DEEP) if too_deep(value) else Record(place, value)


def _json_line(place: str, text: str) -> Record:
    try:
        return _json_record(place, _JSON.decode(text))
    except RecursionError:
        return Record(place, problem=TOO_DEEP)
    except ValueError as error:
        return Record(place, problem=f"not valid JSON ({re.sub(r'line 1 | .char .*', '', first_line(error))})")


def _read_json_document(path: str, encoding: str | None) -> Iterator[Record]:
    parts, size = [], 0
    for line in read_lines(path, encoding, max_bytes=MAX_JSON_ARRAY_BYTES):
        size += len(line.text)
        if line.problem or size > MAX_JSON_ARRAY_BYTES:
            cause = line.problem or f"a JSON array may have {MAX_JSON_ARRAY_BYTES:,} bytes. Use JSON Lines."
            raise UsageError(f"{path}, line {line.number}: {cause}")
        parts.append(line.text * has_content(line.text))
    try:
        content = _JSON.decode("\n".join(parts))
    except json.JSONDecodeError as error:
        raise UsageError(f"{path}, line {error.lineno}: not valid JSON ({error.msg})") from error
    except (RecursionError, ValueError) as error:
        raise UsageError(f"{path}: {TOO_DEEP}, or a number is too long") from error
    if _json_record("", content).problem == _DATA_FRAME:
        raise UsageError(f"{path}: {_DATA_FRAME}")
    for number, value in enumerate(content if isinstance(content, list) else [content], 1):
        yield _json_record(f"item {number}", value)


def _read_json(path: str, encoding: str | None) -> Iterator[Record]:
    lines = (line for line in read_lines(path, encoding) if has_content(line.text) or line.problem)
    top = list(itertools.islice(lines, 2))
    start = top[0].text.strip() if top else ""
    is_array = re.match(r"\[\s*(\{|\]?$)", start) or (_suffix(path) == "json" and not start.startswith("{"))
    is_one_frame = len(top) == 1 and _json_line("", start).problem == _DATA_FRAME
    if top and (is_array or is_one_frame or start == "{"):
        yield from _read_json_document(path, encoding)
        return
    for number, text, problem in itertools.chain(top, lines):
        yield Record(f"line {number}", problem=problem) if problem else _json_line(f"line {number}", text)


@dataclass(frozen=True)
class _PartitionHeader:
    """Counts the columns in the names of a file's folders as the file's own."""

    header: Header
    columns: Iterable[str]

    def marks_header(self, name: str) -> bool:
        return self.header.marks_header(name)

    def check_header(self, names: list[str], place: str) -> None:
        self.header.check_header([*names, *(name for name in self.columns if name not in names)], place)


def _read_file(path: str, kind: Format, header: Header, encoding: str | None) -> Iterator[Record]:
    if kind == "json":
        return _read_json(path, encoding)
    if kind == "parquet":
        from keystitch.files.parquet import parquet_rows  # pyarrow is slow to import

        return (Record(f"row {number}", row) for number, row in enumerate(parquet_rows(path, header), 1))
    return read_workbook(path, header) if kind == "xlsx" else read_delimited(path, header, encoding)


def read_records(path: str, kind: Format, header: Header, encoding: str | None = None) -> Iterator[Record]:
    """The records of a file in any format but plain text, whose lines mean something else to each reader."""
    if lakes.table_folder(path):
        return lakes.read_delta(path, header)
    may_be_partition = kind == "parquet" or re.match(r"(part|data)[-_.]?\d", storage.name(path))
    if not (partition := lakes.partition_columns(path) if may_be_partition else {}):
        return _read_file(path, kind, header, encoding)
    return (
        record if is_output(record.values) else replace(record, values=record.values | partition | record.values)
        for record in _read_file(path, kind, _PartitionHeader(header, partition), encoding)
    )
