"""Sentence summarisation: texts with their summaries (RESEAL, appendix C.2)."""

import random
from collections.abc import Iterator
from typing import ClassVar

from keystitch.errors import RowError
from keystitch.files.records import detect_format
from keystitch.files.tables import Record
from keystitch.pipelines.corpus import Sentence, clean
from keystitch.pipelines.tasks.base import Built, ReferencedTask
from keystitch.requests.request import read_field


class Summarization(ReferencedTask):
    columns: ClassVar = {
        "source": ("source", "text", "sentence"),
        "reference": ("reference", "references", "summaries", "summary", "text"),
    }

    def records(self, path: str) -> Iterator[Record]:
        kind = detect_format(path, self.settings.encoding)
        return self.parallel_records(path, "source") if kind == "text" else self.table(path, kind)

    def parse(self, record: Record) -> list[Sentence]:
        fields = self.fields(record.values)
        if not (source := clean(read_field(fields, "source") or "")):
            raise RowError("invalid_request", "the record has no text to summarise")
        return [Sentence(text, source=source) for text in self.references(fields)]

    def build(self, sentence: Sentence, split: str, own: random.Random, shared: random.Random) -> Built:
        return Built(
            [self.relation_pair(sentence, (), shared)], {"source": sentence.source, "reference": sentence.text}
        )
