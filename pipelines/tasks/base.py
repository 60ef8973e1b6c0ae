"""A task of the prepare job, and what the relation tasks share."""

import itertools
import json
import random
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from keystitch import storage
from keystitch.config.methods import Method
from keystitch.config.prepare import PrepareSettings
from keystitch.errors import RowError, UsageError
from keystitch.files.cells import printed_list
from keystitch.files.lines import COMPRESSED_SUFFIXES, Line, read_lines
from keystitch.files.records import Format, read_records
from keystitch.files.tables import Record, column_key
from keystitch.pipelines.corpus import MAX_NAMED_PROBLEMS, Sentence, Tally, clean, file_name
from keystitch.requests.request import read_field
from keystitch.text import pairs
from keystitch.text.pairs import Pair
from keystitch.text.relations import Graph, Triple

_MAX_CHARS_PER_WORD = 40


class Built(NamedTuple):
    """What one sentence gives. An identifier may learn from one that the generator drops."""

    pairs: Sequence[Pair] = ()
    request: dict[str, Any] | None = None
    graphs: Sequence[Graph] = ()
    dropped: str | None = None


@dataclass(frozen=True)
class Task:
    settings: PrepareSettings
    method: Method
    has_groups: ClassVar = False
    """Whether `group` returns anything."""

    def files(self, paths: Sequence[str]) -> dict[str, list[str]]:
        """The files to read, each with the others that are read along with it."""
        return {path: [] for path in paths}

    def records(self, path: str) -> Iterator[Record]:
        raise NotImplementedError

    def parse(self, record: Record) -> list[Sentence]:
        """Raises a `RowError` for a record that cannot be read."""
        raise NotImplementedError

    def build(self, sentence: Sentence, split: str, own: random.Random, shared: random.Random) -> Built:
        """`own` is seeded by the sentence's hash, and `shared` by its shard."""
        raise NotImplementedError

    def group(self, sentence: Sentence) -> str:
        """Return the input that this text answers. Texts with the same input share a split."""
        return ""

    def merge(self, requests: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Return a held-out shard's requests, of which those with the same input may be made one."""
        return requests

    def count_words(self, sentence: Sentence) -> int:
        return len(sentence.text.split())

    def unfit(self, sentence: Sentence) -> str | None:
        """Why a sentence is dropped as it is read."""
        words = self.count_words(sentence)
        if words < self.settings.min_words:
            return "too_short"
        return "too_long" if max(words, len(sentence.text) / _MAX_CHARS_PER_WORD) > self.settings.max_words else None

    def sentences(self, path: str, records: Iterable[Record], tally: Tally) -> Iterator[Sentence]:
        """The sentences that are fit. `tally` counts the rest."""
        for record in records:
            try:
                if record.problem:
                    raise RowError("invalid_request", record.problem)
                parsed = self.parse(record)
            except RowError as error:
                tally.read += 1
                tally.dropped["unreadable"] += 1
                if len(tally.problems) < MAX_NAMED_PROBLEMS:
                    tally.problems.append(f"{file_name(path)}, {record.place}: {error}")
                continue
            for sentence in parsed:
                tally.read += 1
                if reason := self.unfit(sentence):
                    tally.dropped[reason] += 1
                else:
                    yield sentence

    def length_hint(self, text: str, draws: random.Random) -> int | None:
        return len(text.split()) if draws.random() < self.settings.length_hint_share else None

    def relation_pair(
        self, sentence: Sentence, triples: Sequence[Triple], draws: random.Random, kept: Sequence[str] = ()
    ) -> Pair:
        start = pairs.preamble(sentence.source, self.length_hint(sentence.text, draws))
        return Pair(start + pairs.triples_source(triples, kept), pairs.plain_target(sentence.text))


def _uncompressed(name: str) -> str:
    return name.rpartition(".")[0] if name.endswith(COMPRESSED_SUFFIXES) else name


@dataclass(frozen=True)
class ReferencedTask(Task):
    """A task whose input may have several references. It reads tables, and text files that run in parallel."""

    columns: ClassVar[dict[str, tuple[str, ...]]]
    """For each field of a record, the names that its column may have."""
    has_groups: ClassVar = True

    def group(self, sentence: Sentence) -> str:
        return repr([sentence.source, sorted(sentence.noted().get("relations", []))])

    def merge(self, requests: list[dict[str, Any]]) -> list[dict[str, Any]]:
        groups: dict[str, list[dict[str, Any]]] = {}
        for row in requests:
            groups.setdefault(json.dumps([row.get("source"), sorted(row.get("relations", []))]), []).append(row)
        return [
            rows[0] | {"reference": list(dict.fromkeys(row["reference"] for row in rows))} for rows in groups.values()
        ]

    def marks_header(self, name: str) -> bool:
        return any(column_key(name) in names for names in self.columns.values())

    def check_header(self, names: list[str], place: str) -> None:
        try:
            self.fields(dict.fromkeys(names))
        except RowError as error:
            raise UsageError(f"{place}: {error}") from None

    def fields(self, values: dict[str, Any]) -> dict[str, Any]:
        """A record's columns under our names. None is taken twice."""
        left, fields = {column_key(name): value for name, value in values.items()}, {}
        for field, names in self.columns.items():
            if (name := next((name for name in names if name in left), None)) is None:
                found = ", ".join(column[:40] for column in values)
                raise RowError("invalid_request", f"no column {' or '.join(map(repr, names))} (found: {found})")
            fields[field] = left.pop(name)
        return left | fields

    def table(self, path: str, kind: Format) -> Iterator[Record]:
        return read_records(path, kind, self, self.settings.encoding)

    def references(self, fields: dict[str, Any]) -> list[str]:
        """A record without any has one that is empty, so that it is counted as dropped."""
        if isinstance(cell := fields["reference"], str) and cell.startswith("["):
            fields = {"reference": printed_list(cell) or cell}
        return [clean(text) for text in read_field(fields, "reference") or () if text] or [""]

    def _parallel(self, path: str) -> list[str]:
        """`a.target`, `a.target2` and so on, for `a.source`."""
        (inputs, references), (folder, _, name) = self.settings.parallel_names, path.rpartition("/")
        start, found, end = _uncompressed(name).rpartition(inputs)
        pattern = re.compile(rf"{re.escape(start + references)}\d*{re.escape(end)}")
        names = storage.children(folder) if found else []
        return [storage.join(folder, other) for other in names if pattern.fullmatch(_uncompressed(other))]

    def files(self, paths: Sequence[str]) -> dict[str, list[str]]:
        found = {path: self._parallel(path) for path in paths}
        companions = set(itertools.chain.from_iterable(found.values()))
        return {path: others for path, others in found.items() if path not in companions}

    def parallel_records(self, path: str, field: str) -> Iterator[Record]:
        """Each line of `path` as `field`, with the same line of its companions as references."""
        if not (others := self._parallel(path)):
            inputs, references = self.settings.parallel_names
            raise UsageError(
                f"{path}: no file of references lies beside it. Name the two NAME.{inputs} and NAME.{references}, "
                "or set prepare.parallel_names."
            )
        files = [read_lines(file, self.settings.encoding) for file in (path, *others)]
        lines: tuple[Line, ...]
        for number, lines in enumerate(itertools.zip_longest(*files), 1):
            if None in lines:
                if not any(line and line.text.strip() for line in lines):
                    continue
                short = next(file for file, line in zip((path, *others), lines, strict=True) if line is None)
                raise UsageError(f"{short}: ends at line {number - 1}, before the files that run parallel to it")
            problem = next((line.problem for line in lines if line.problem), None)
            yield Record(
                f"line {number}", {field: lines[0].text, "reference": [one.text for one in lines[1:]]}, problem
            )
