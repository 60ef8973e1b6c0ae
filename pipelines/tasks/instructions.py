"""Requests with their texts: an instruction, facts and keywords in, a text out."""

import functools
import json
import random
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

from keystitch.config.methods import build_pairs
from keystitch.errors import RowError, UsageError
from keystitch.files.cells import printed_list, split_cell
from keystitch.files.records import detect_format
from keystitch.files.tables import Record, column_key
from keystitch.pipelines.corpus import Sentence
from keystitch.pipelines.keywords import extract_spans, given_spans, has_stop_words
from keystitch.pipelines.tasks.base import Built
from keystitch.pipelines.tasks.plain import Keywords
from keystitch.requests.request import read_field
from keystitch.text.mentions import locate
from keystitch.text.pairs import Example, Hints


def _references(value: Any) -> list[str]:
    """A row without any has one that is empty, so that it is counted as dropped."""
    if isinstance(value, str) and value.startswith("["):
        value = printed_list(value) or value
    return list(read_field({"reference": value}, "reference") or [""])


class Instructions(Keywords):
    """A row's fields are read as `generate` reads them, so that it later builds the same prompt."""

    has_groups: ClassVar = True

    @functools.cached_property
    def _text_columns(self) -> list[str]:
        named = self.settings.text_column
        return [column_key(named)] if named else ["text", "reference", "references", "sentence"]

    def records(self, path: str) -> Iterator[Record]:
        if self.settings.unit == "document":
            raise UsageError("prepare.unit: a request's text is learnt whole, so it cannot be `document`")
        if detect_format(path, self.settings.encoding, self, prose=True) == "text":
            raise UsageError(f"{path}: is plain text, not a table of requests. For sentences alone, set task=keywords.")
        return super().records(path)

    def parse(self, record: Record) -> list[Sentence]:
        values = {column_key(name): value for name, value in record.values.items()}
        if (column := next((name for name in self._text_columns if name in values), None)) is None:
            raise RowError("invalid_request", self._no_text(record.values))
        names = {"keywords": self.settings.keywords_column, "source": self.settings.source_column}
        row = values | {field: values.get(column_key(name)) if name else None for field, name in names.items()}
        if isinstance(row["keywords"], str):
            row["keywords"] = split_cell(row["keywords"])
        notes = {name: read_field(row, name) for name in ("instruction", "keywords", "order")}
        own, firsts = column_key(names["keywords"] or ""), [choices[0] for choices in notes["keywords"] or ()]
        keywords = {own: firsts} if own in values else {}
        source, parse_text = read_field(row, "source") or "", super().parse
        return [
            sentence._replace(source=source, notes=json.dumps(notes))
            for text in _references(values[column])
            for sentence in parse_text(Record(record.place, {column: text, **keywords}))
        ]

    def group(self, sentence: Sentence) -> str:
        notes = sentence.noted()
        return sentence.source or (repr([notes["instruction"], notes["keywords"]]) if notes["keywords"] else "")

    def merge(self, requests: list[dict[str, Any]]) -> list[dict[str, Any]]:
        merged: dict[str, dict[str, Any]] = {}
        for request in requests:
            blank: dict[str, Any] = request | {"reference": []}
            merged.setdefault(json.dumps(blank), blank)["reference"].append(request["reference"])
        return list(merged.values())

    def build(self, sentence: Sentence, split: str, own: random.Random, shared: random.Random) -> Built:
        settings, text, notes = self.settings, sentence.text, sentence.noted()
        given, is_free = notes["keywords"] or [], notes["order"] == "free"
        firsts = tuple(choices[0] for choices in given)
        spans = sorted(filter(None, locate(text, given, ordered=False)))
        is_exact = bool(given) and len(spans) == len(given)
        if not given and has_stop_words(settings.language):
            spans = extract_spans(text, settings.keywords, settings.language, own)
        elif given and not (is_exact and is_free):
            spans = given_spans(text, firsts) or (spans if is_exact else [])
        if not spans:
            return Built(dropped="keyword_not_found" if given else "no_keywords")
        example = Example.from_spans(text, spans, sentence.source, notes["instruction"] or "")
        keywords: Sequence[Any] = example.keywords
        shuffled = None
        if is_free and is_exact:
            keywords, shuffled = given, firsts
        elif is_free or shared.random() < settings.free_order_share:
            shuffled = tuple(shared.sample(keywords, len(keywords)))
            keywords = (given or shuffled) if is_free else keywords
        fields = {"keywords": keywords, "order": notes["order"], "instruction": example.instruction}
        request = {name: value for name, value in (fields | {"source": example.source}).items() if value}
        hints = Hints(self.length_hint(text, shared), shuffled)
        return Built(build_pairs(self.method, example, hints), request | {"reference": text})
