"""Data-to-text: triples with their texts (RESEAL, appendix C.4)."""

import json
import random
from collections.abc import Iterator
from typing import Any, ClassVar

from keystitch.constraints.fields import as_text, is_blank
from keystitch.errors import RowError
from keystitch.files.cells import split_triples
from keystitch.files.records import detect_format
from keystitch.files.tables import Record
from keystitch.pipelines.corpus import Sentence, clean
from keystitch.pipelines.tasks import supervision, webnlg
from keystitch.pipelines.tasks.base import Built, ReferencedTask
from keystitch.requests.request import read_field
from keystitch.text import relations
from keystitch.text.relations import Triple


def read_facts(value: Any) -> list[Triple]:
    value = split_triples(value) if isinstance(value, str) else value
    if not (triples := read_field({"relations": value}, "relations")):
        raise RowError("invalid_request", "the record has no triples")
    return list(dict.fromkeys(relations.fact(list(map(clean, triple))) for triple in triples))


class DataToText(ReferencedTask):
    columns: ClassVar = {
        "relations": ("relations", "triples"),
        "reference": ("reference", "references", "text", "texts"),
    }

    def records(self, path: str) -> Iterator[Record]:
        if webnlg.is_xml(path):
            return (
                Record(
                    entry.place, {"relations": entry.triples, "reference": entry.texts(), "category": entry.category}
                )
                for entry in webnlg.read_entries(path)
            )
        kind = detect_format(path, self.settings.encoding)
        return self.parallel_records(path, "relations") if kind == "text" else self.table(path, kind)

    def parse(self, record: Record) -> list[Sentence]:
        fields = self.fields(record.values)
        category = {} if is_blank(fields.get("category")) else {"category": as_text(fields["category"], "category")}
        notes = json.dumps({"relations": read_facts(fields["relations"]), **category})
        return [Sentence(text, notes=notes) for text in self.references(fields)]

    def build(self, sentence: Sentence, split: str, own: random.Random, shared: random.Random) -> Built:
        notes, text = sentence.noted(), sentence.text
        triples = list(map(tuple, notes["relations"]))
        kept = [name for name in relations.entities(triples) if relations.mentions(text, relations.entity_forms(name))]
        graphs = supervision.graphs(text, triples, self.settings.language, shared)
        return Built([self.relation_pair(sentence, triples, shared, kept)], notes | {"reference": text}, graphs)
