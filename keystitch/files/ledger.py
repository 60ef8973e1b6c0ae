"""What a job remembers of each text: what it was written for, who wrote it, and what a reviewer said.

An update builds its output from the input and this ledger. From the earlier output it takes only what people changed.
"""

import contextlib
import gzip
import itertools
import json
import os
import tempfile
import zlib
from array import array
from collections.abc import Iterable, Iterator
from typing import Any, Literal, NamedTuple

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from keystitch import storage
from keystitch.errors import UsageError

FORMAT_VERSION = 1
FILE = "_ledger.jsonl.gz"
APPROVED, REJECTED = "approved", "rejected"
_REMEMBERED_TEXTS, _REMEMBERED_ABSENCES = 10, 7
_NEW, _USUAL_BYTES = -1, 1024
_LISTS = (list, tuple)
_DAMAGE = (gzip.BadGzipFile, zlib.error, EOFError, msgspec.MsgspecError, KeyError, TypeError, ValueError)
#: `unknown` is for an earlier release's output in which some texts were edited, and it cannot be told which.
Author = Literal["model", "editor", "input", "unknown"]


def _plain(value: Any) -> str:
    """Spell a value alike in every file format, which may each change its spaces, its type or its nesting."""
    if not isinstance(value, _LISTS):
        return "" if value is None else " ".join(str(value).split())
    if len(value) > 1:
        return "\x02{}\x03".format("\x01".join(map(_plain, value)))
    return _plain(value[0]) if value else ""


def digest(*values: Any) -> int:
    """Return 64 bits for the values. Ledgers store these, so the result may never change."""
    plain = ["" if value is None else _plain(value) for value in values]
    return xxhash.xxh3_64_intdigest("\0".join(plain).encode("utf-8", "surrogatepass"))


class Marks(NamedTuple):
    """The digests by which a row of the input is compared with the ledger."""

    identity: int
    """Of its id, or of what it is about where it has none."""
    content: int
    """Of what its text is to say."""
    rules: int = 0
    """Of its bounds and bans."""


class Text(msgspec.Struct, omit_defaults=True):
    result: dict[str, Any] = {}
    """The output's columns that are not null, such as `text` and `spans`, or `error`."""
    content: int = 0
    rules: int = 0
    """The digest of the rules that it was last checked against."""
    claims_checked: bool = True
    author: Author = "model"
    review: str = ""
    note: str = ""
    is_outdated: bool = False
    """Whether it was kept for a person's sake, although its row has changed."""
    faults: list[str] = []
    """The rules that it breaks, if it was kept for a person's sake."""
    twin: str = ""
    """The id of a row that has nearly the same text."""
    rejected: list[str] = []
    draft: str = ""
    """An earlier text, while its revision has not succeeded."""
    tries: int = 0
    """How often it has failed or been rejected. Each try draws differently."""
    earlier: list[int] = []
    """The digests of the texts that it has replaced, which may come back in an old copy or in a shop's next export."""
    original: str = ""
    """The cell that the input had filled."""
    added: dict[str, str] = {}
    """Columns that a reviewer has added to the output."""

    @property
    def text(self) -> str:
        return self.result.get("text") or ""

    @property
    def is_protected(self) -> bool:
        """Whether a person has written or approved it."""
        is_persons = self.review == APPROVED or self.author in ("editor", "input")
        return is_persons and bool(self.text) and self.review != REJECTED

    def remember(self, text: str) -> None:
        self.earlier = [*(one for one in self.earlier if one != digest(text)), digest(text)][-_REMEMBERED_TEXTS:]

    def replace(self, result: dict[str, Any], author: Author = "model") -> None:
        if self.text:
            self.remember(self.text)
        self.result = {name: encodable(value) for name, value in result.items() if value is not None}
        self.author, self.is_outdated, self.faults, self.twin = author, False, [], ""
        if self.text:
            self.review, self.draft = "", ""


class Entry(msgspec.Struct, omit_defaults=True):
    """A row."""

    id: str = ""
    identity: int = 0
    content: int = 0
    texts: dict[str, Text] = {}
    """By column."""
    absences: int = 0
    """How many updates in a row the input has lacked it. It is kept for a while, since an export may be cut short."""


class Header(msgspec.Struct):
    format_version: int = FORMAT_VERSION
    columns: list[str] = []
    """Of the table that people review."""
    own_columns: list[str] = []
    added: list[str] = []
    """The columns that reviewers have added to it."""
    has_fields: bool = False
    absorbed: list[str] = []
    """The digests of the files whose edits and reviews are in this ledger."""
    is_updated: bool = False

    def add(self, names: Iterable[str]) -> None:
        self.added += [name for name in names if name not in self.added]


# The readers give subclasses of both.
_encode = msgspec.json.Encoder(enc_hook=lambda value: float(value) if isinstance(value, float) else str(value)).encode
_decode = msgspec.json.Decoder(Entry).decode
Keys = NDArray[np.uint64]


def encodable(value: Any) -> Any:
    """Half of a surrogate pair may come from a JSON file, and cannot be stored."""
    return value.encode(errors="backslashreplace").decode() if isinstance(value, str) and not value.isascii() else value


def _pairs(old: Keys, new: Keys) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Return the positions of equal keys. A key's second occurrence in `new` goes with its second in `old`."""
    old_order, new_order = np.argsort(old, kind="stable"), np.argsort(new, kind="stable")
    old, new = old[old_order], new[new_order]
    at = np.searchsorted(old, new) + np.arange(len(new)) - np.searchsorted(new, new)
    found = at < np.searchsorted(old, new, side="right")
    return old_order[at[found]], new_order[found]


class Ledger:
    """The entries lie in a temporary file, so that a row costs only a few numbers of memory."""

    def __init__(self, header: Header | None = None) -> None:
        self.header = header or Header()
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 - `close` does that
        self._offsets, self._size, self._flushed = array("q"), 0, 0
        self._gone: list[int] = []
        self.identities, self.contents = array("Q"), array("Q")
        """Of the entries as they were added."""

    def close(self) -> None:
        self._file.close()

    def _store(self, line: bytes) -> int:
        offset = self._size
        self._size += self._file.write(line)
        return offset

    def _line(self, offset: int) -> bytes:
        if offset >= self._flushed:
            self._file.flush()
            self._flushed = self._size
        size = _USUAL_BYTES
        while not (end := (content := os.pread(self._file.fileno(), size, offset)).find(b"\n") + 1):
            size *= 8
        return content[:end]

    def append(self, entry: Entry, line: bytes | None = None) -> None:
        self._offsets.append(self._store(line or _encode(entry) + b"\n"))
        self.identities.append(entry.identity)
        self.contents.append(entry.content)

    def __len__(self) -> int:
        return len(self._offsets)

    def __getitem__(self, index: int) -> Entry:
        return Entry() if (offset := self._offsets[index]) == _NEW else _decode(self._line(offset))

    def __setitem__(self, index: int, entry: Entry) -> None:
        self._offsets[index] = self._store(_encode(entry) + b"\n")

    def __iter__(self) -> Iterator[Entry]:
        return map(self.__getitem__, range(len(self)))

    def align(self, identities: Iterable[int], contents: Iterable[int]) -> int:
        """Put the entries in the order of a new input, with blank ones for its new rows. Returns how many rows left.

        A row takes the entry with its id and content, else one with its id, else a spare one with its content.
        """
        old = [np.asarray(keys, np.uint64) for keys in (self.identities, self.contents)]
        new = [np.fromiter(keys, np.uint64) for keys in (identities, contents)]
        offsets, aligned = np.asarray(self._offsets), np.full(len(new[0]), _NEW, np.int64)
        spare = np.arange(len(self))
        for old_keys, new_keys in zip((old[0] * 31 + old[1], *old), (new[0] * 31 + new[1], *new), strict=True):
            waiting = np.flatnonzero(aligned == _NEW)
            taken, takers = _pairs(old_keys[spare], new_keys[waiting])
            aligned[waiting[takers]] = offsets[spare[taken]]
            spare = np.delete(spare, taken)
        left = 0
        for entry in (self[int(index)] for index in spare):
            left += not entry.absences
            entry.absences += 1
            is_reviewed = any(text.is_protected and text.author != "input" for text in entry.texts.values())
            if is_reviewed or entry.absences <= _REMEMBERED_ABSENCES:
                self._gone.append(self._store(_encode(entry) + b"\n"))
        self._offsets = array("q", aligned.tobytes())
        return left

    def save(self, folder: str) -> None:
        with storage.writing(storage.join(folder, FILE)) as file, gzip.GzipFile("", "wb", 1, file, 0) as packed:
            packed.write(json.dumps(msgspec.structs.asdict(self.header)).encode() + b"\n")
            lines = (self._line(offset) for offset in itertools.chain(self._offsets, self._gone) if offset != _NEW)
            while chunk := b"".join(itertools.islice(lines, 1000)):
                packed.write(chunk)


def _lines(folder: str) -> Iterator[bytes]:
    with storage.reading(storage.join(folder, FILE)) as file, gzip.GzipFile(fileobj=file) as packed:
        yield from packed


def read_header(folder: str) -> Header | None:
    """Return None also for a ledger that cannot be read, since --overwrite must be able to replace it."""
    if storage.exists(storage.join(folder, FILE)):
        with contextlib.suppress(*_DAMAGE):
            return msgspec.convert(json.loads(next(_lines(folder), b"")), Header)
    return None


def read_ledger(folder: str) -> Ledger | None:
    """Return the ledger in a job's folder. The outputs of earlier releases have none."""
    if not storage.exists(path := storage.join(folder, FILE)):
        return None
    try:
        lines = _lines(folder)
        if (header := json.loads(next(lines, b"")))["format_version"] > FORMAT_VERSION:
            raise UsageError(f"{path}: was written by a newer release. Upgrade keystitch.")
        ledger = Ledger(msgspec.convert(header, Header))
        for line in lines:
            ledger.append(_decode(line), line)
    except _DAMAGE as error:
        raise UsageError(f"{path}: is damaged ({error}). Restore it, or delete it to go by the output alone.") from None
    return ledger
