"""Keywords to sentence (IPS, section 3.3)."""

import functools
import itertools
import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from keystitch.config.methods import build_pairs
from keystitch.constraints.fields import as_phrases, as_text, is_blank
from keystitch.errors import RowError, UsageError
from keystitch.files.cells import split_cell
from keystitch.files.lines import MAX_LINE_BYTES, read_lines
from keystitch.files.records import detect_format, read_records
from keystitch.files.tables import Record, column_key
from keystitch.pipelines.corpus import Sentence, clean, clean_lines
from keystitch.pipelines.keywords import extract_spans, given_spans, has_stop_words, ranker
from keystitch.pipelines.tasks.base import Built, Task
from keystitch.pipelines.words import count_words
from keystitch.text.mentions import MAX_KEYWORDS, UNSPACED
from keystitch.text.pairs import Example, Hints
from keystitch.text.sentences import ends_sentence, is_whole_sentence

_TABLE_LINES = 3


@dataclass(frozen=True)
class Keywords(Task):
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
        lines = read_lines(path, self.settings.encoding)
        top = list(itertools.islice(lines, _TABLE_LINES))
        tabs = {line.text.strip().count("\t") for line in top}
        if len(top) == _TABLE_LINES and len(tabs) == 1 and 0 not in tabs:
            raise UsageError(
                f"{path}: is a table with tabs, but has no {self._text_columns[0]!r} column. Add a header, or name the "
                "column with --set prepare.text_column=NAME. If each line is one text, replace its tabs with spaces."
            )
        for number, text, problem in itertools.chain(top, lines):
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
        kind = detect_format(path, self.settings.encoding, self, prose=True)
        return self._passages(path) if kind == "text" else read_records(path, kind, self, self.settings.encoding)

    def parse(self, record: Record) -> list[Sentence]:
        values = {column_key(name): value for name, value in record.values.items()}
        column = next((name for name in self._text_columns if name in values), None)
        if column is None:
            raise RowError("invalid_request", self._no_text(record.values))
        own, context = (
            values.get(column_key(name)) if name else None
            for name in (self.settings.keywords_column, self.settings.source_column)
        )
        if column_key(self.settings.keywords_column or "") not in values:  # so YAKE must know the language
            ranker(self.settings.keywords.extractor, self.settings.language, 1)
        own = [] if is_blank(own) else split_cell(own) if isinstance(own, str) else own
        keywords = tuple(map(clean, as_phrases(own, "keywords", MAX_KEYWORDS)))
        source = "" if is_blank(context) else clean(as_text(context, "source"))
        text = "" if values[column] is None else clean_lines(as_text(values[column], "text"))
        if self.settings.detokenize:
            text = "\n".join(self._detokenizer.detokenize(line.split()) for line in text.split("\n"))
        if self.settings.unit == "sentence" or keywords or not text:  # a record's keywords are for all its text
            return [Sentence(text, keywords, source)]
        import sentencex

        return [Sentence(part.strip(), (), source) for part in sentencex.segment(self.settings.language, clean(text))]

    def count_words(self, sentence: Sentence) -> int:
        """A text with keywords of its own is not segmented. Without spaces, it is taken to be long enough."""
        if not sentence.keywords:
            return count_words(sentence.text, self.settings.language)
        return max(super().count_words(sentence), self.settings.min_words if UNSPACED.search(sentence.text) else 0)

    def unfit(self, sentence: Sentence) -> str | None:
        is_fragment = self.settings.whole_sentences and not is_whole_sentence(sentence.text)
        return super().unfit(sentence) or ("not_a_sentence" if is_fragment else None)

    def build(self, sentence: Sentence, split: str, own: random.Random, shared: random.Random) -> Built:
        settings = self.settings
        if sentence.keywords:
            spans = given_spans(sentence.text, sentence.keywords)
        elif has_stop_words(settings.language):
            spans = extract_spans(sentence.text, settings.keywords, settings.language, own)
        else:
            spans = []
        if not spans:
            return Built(dropped="keyword_not_found" if sentence.keywords else "no_keywords")
        example = Example.from_spans(sentence.text, spans, sentence.source)
        words, keywords = self.length_hint(sentence.text, shared), example.keywords
        shuffled = (
            tuple(shared.sample(keywords, len(keywords))) if shared.random() < settings.free_order_share else None
        )
        request = {"keywords": keywords, **({"source": example.source} if example.source else {})}
        return Built(build_pairs(self.method, example, Hints(words, shuffled)), request | {"reference": sentence.text})
