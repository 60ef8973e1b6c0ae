"""Corpus files to clean sentences."""

import functools
import importlib.util
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from keystitch import storage
from keystitch.errors import RowError, UsageError
from keystitch.files.cells import split_cell
from keystitch.files.lines import MAX_LINE_BYTES, read_lines
from keystitch.files.records import detect_format, read_records
from keystitch.files.tables import Record, column_key
from keystitch.request import as_text, is_blank, phrases
from keystitch.sentences import ends_sentence, is_whole_sentence
from keystitch.settings import MAX_KEYWORDS, PrepareSettings

MAX_NAMED_PROBLEMS = 20
_INVISIBLE = re.compile("[\x00-\x08\x0e-\x1b\x7f\xad\u200b\ufeff]")
_MAX_CHARS_PER_WORD = 40


class Sentence(NamedTuple):
    text: str
    keywords: tuple[str, ...] = ()
    """The corpus's own; none means that YAKE picks them."""
    source: str = ""


@dataclass
class Tally:
    """What was read and not kept, by reason, and where the first broken records are."""

    read: int = 0
    dropped: Counter[str] = field(default_factory=Counter)
    problems: list[str] = field(default_factory=list)


def find_files(inputs: Sequence[str]) -> list[str]:
    def resolve(reference: str) -> str:
        if not reference.startswith("package:"):
            return reference
        package, _, inside = reference.removeprefix("package:").partition("/")
        spec = importlib.util.find_spec(package)
        if spec is None or not spec.submodule_search_locations:
            raise UsageError(f"{reference}: the package {package!r} is not installed. Run `pip install {package}`.")
        return storage.join(spec.submodule_search_locations[0], inside)

    if not inputs:
        raise UsageError("no corpus is named. Give one with --set corpus=PATH.")
    return storage.expand(map(resolve, inputs))


def clean(text: str) -> str:
    return unicodedata.normalize("NFC", " ".join(_INVISIBLE.sub("", text).split()))


@dataclass(frozen=True)
class CorpusReader:
    settings: PrepareSettings

    @functools.cached_property
    def _text_columns(self) -> list[str]:
        return [column_key(self.settings.text_column)] if self.settings.text_column else ["text", "sentence"]

    @functools.cached_property
    def _detokenizer(self) -> Any:
        from sacremoses import MosesDetokenizer

        return MosesDetokenizer(self.settings.language)

    def marks_header(self, name: str) -> bool:
        return column_key(name) in self._text_columns

    def _no_text(self, names: Iterable[str]) -> str:
        found = ", ".join(name[:40] for name in names)
        return f"no {self._text_columns[0]!r} column (found: {found}). Name one with --set prepare.text_column=NAME."

    def check_header(self, names: list[str], place: str) -> None:
        if not any(map(self.marks_header, names)):
            raise UsageError(f"{place}: {self._no_text(names)}")

    def _passages(self, path: str) -> Iterator[Record]:
        """Lines; in a document, those that wrap in mid-sentence are joined."""
        wrapped: list[str] = []
        start, size = 0, 0
        for number, text, problem in read_lines(path, self.settings.encoding):
            text = text.strip()
            if text:
                start, size = start if wrapped else number, size + len(text)
                wrapped.append(text)
            ends = self.settings.unit == "sentence" or not text or ends_sentence(text)
            if wrapped and (ends or size > MAX_LINE_BYTES):
                yield Record(f"line {start}", {self._text_columns[0]: " ".join(wrapped)})
                wrapped, size = [], 0
            if problem:
                yield Record(f"line {number}", problem=problem)
        if wrapped:
            yield Record(f"line {start}", {self._text_columns[0]: " ".join(wrapped)})

    def records(self, path: str) -> Iterator[Record]:
        kind = detect_format(path, self.settings.encoding)
        return self._passages(path) if kind == "text" else read_records(path, kind, self, self.settings.encoding)

    def _parse(self, record: Record) -> list[Sentence]:
        if record.problem:
            raise RowError("invalid_request", record.problem)
        values = {column_key(name): value for name, value in record.values.items()}
        column = next((name for name in self._text_columns if name in values), None)
        if column is None:
            raise RowError("invalid_request", self._no_text(record.values))
        own, context = (
            values.get(column_key(name)) if name else None
            for name in (self.settings.keywords_column, self.settings.source_column)
        )
        own = [] if is_blank(own) else split_cell(own) if isinstance(own, str) else own
        keywords = tuple(map(clean, phrases(own, "keywords", MAX_KEYWORDS)))
        source = "" if is_blank(context) else clean(as_text(context, "source"))
        text = "" if values[column] is None else clean(as_text(values[column], "text"))
        if self.settings.detokenize:
            text = self._detokenizer.detokenize(text.split())
        if self.settings.unit == "sentence" or keywords or not text:  # a record's keywords are for all its text
            return [Sentence(text, keywords, source)]
        import sentencex

        return [Sentence(part.strip(), (), source) for part in sentencex.segment(self.settings.language, text)]

    def sentences(self, path: str, records: Iterable[Record], tally: Tally) -> Iterator[Sentence]:
        """The sentences that pass the length filter. `tally` counts the rest."""
        for record in records:
            try:
                parsed = self._parse(record)
            except RowError as error:
                tally.read += 1
                tally.dropped["unreadable"] += 1
                if len(tally.problems) < MAX_NAMED_PROBLEMS:
                    tally.problems.append(f"{storage.name(path)}, {record.place}: {error}")
                continue
            for sentence in parsed:
                tally.read += 1
                words = len(sentence.text.split())
                if words < self.settings.min_words:
                    tally.dropped["too_short"] += 1
                elif max(words, len(sentence.text) / _MAX_CHARS_PER_WORD) > self.settings.max_words:
                    tally.dropped["too_long"] += 1
                elif self.settings.whole_sentences and not is_whole_sentence(sentence.text):
                    tally.dropped["not_a_sentence"] += 1
                else:
                    yield sentence
