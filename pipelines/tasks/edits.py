"""Fact-based editing: a draft and triples, with the revision that agrees with them (RESEAL, appendix C.3)."""

import json
import random
import re
from collections.abc import Iterator
from typing import Any, ClassVar
from xml.etree.ElementTree import Element

from keystitch.constraints.fields import as_text
from keystitch.errors import RowError, UsageError
from keystitch.files.records import detect_format
from keystitch.files.tables import Record
from keystitch.pipelines.corpus import Sentence, clean
from keystitch.pipelines.tasks import supervision, webnlg
from keystitch.pipelines.tasks.base import Built, ReferencedTask
from keystitch.pipelines.tasks.facts import read_facts
from keystitch.text import relations

_PLACEHOLDER = "@@ROOT@@"
_TAG = re.compile(r"\b(?:AGENT|PATIENT|BRIDGE)-\d+")
_MISSPELT_TAG = re.compile("AGENT|PATIENT|BRIDGE")


def _untokenized(text: str) -> str:
    text = re.sub(r"`` ?| ?''", '"', text)
    return re.sub(r"(?<=\() | (?=[.,;:!?)](?: |$)|'s\b)", "", text)


def _names_all(text: str, triples: list[list[str]]) -> bool:
    """Some templates lack an entity, or have their facts under the wrong sentence."""
    names = (relations.entity_name(name) for triple in triples for name in triple[::2])
    return all(relations.mentions(text, [name]) for name in names)


def _derived(entry: webnlg.Entry, wording: Element, names: dict[str, str]) -> Iterator[dict[str, Any]]:
    """Two edits for each sentence that states one fact: putting that sentence in, and taking it out."""
    templates = re.split(r"(?<= \.) +", (wording.findtext("template") or "").strip())
    stated = [facts for group in wording.iter("sentence") if (facts := webnlg.triples(group))]
    alone = [index for index, facts in enumerate(stated) if len(facts) == 1]
    if not alone or not 1 < len(templates) == len(stated) or not set(_TAG.findall(" ".join(templates))) <= set(names):
        return
    parts = [_TAG.sub(lambda tag: names[tag[0]], _untokenized(template)) for template in templates]
    whole = " ".join(parts)
    if _MISSPELT_TAG.search(whole):
        return
    common = {"category": entry.category, "entities": list(names.values())}
    for index in alone:
        if stated[index][0] not in entry.triples:
            continue
        shortened = " ".join(parts[:index] + parts[index + 1 :])
        others = [triple for triple in entry.triples if triple != stated[index][0]]
        for triples, draft, revision in ((entry.triples, shortened, whole), (others, whole, shortened)):
            if _names_all(revision, triples):
                yield {"relations": triples, "source": draft, "reference": revision, **common}


def _stand_ins(path: str) -> Iterator[Record]:
    has_templates = False
    for entry in webnlg.read_entries(path):
        names = {tag: relations.entity_name(name) for tag, name in entry.tags.items()}
        for wording in entry.wordings:
            has_templates |= wording.find("template") is not None
            yield from (Record(entry.place, values) for values in _derived(entry, wording, names))
    if not has_templates:
        raise UsageError(f"{path}: its texts have no templates. Edits are derived from enriched WebNLG only.")


def _from_webedit(fields: dict[str, Any]) -> dict[str, Any]:
    """Its texts are lists of token lists, in which an entity is one token."""
    try:
        triples = [[head, " ".join(words), tail] for head, words, tail in fields["relations"]]
        texts = {name: [token for part in fields[name] for token in part] for name in ("source", "reference")}
        joined = {name: " ".join(map(relations.entity_name, tokens)) for name, tokens in texts.items()}
        names = [token for token in texts["source"] if "_" in token] + relations.entities(triples)
    except (TypeError, ValueError, AttributeError) as error:
        raise RowError("invalid_request", "triple, draft and revised do not have WebEdit's shape") from error
    known = [relations.entity_name(name) for name in names if name != _PLACEHOLDER]
    return joined | {"relations": [triple for triple in triples if _PLACEHOLDER not in triple], "entities": known}


class FactEditing(ReferencedTask):
    columns: ClassVar = {
        "relations": ("relations", "triples", "triple"),
        "source": ("source", "draft"),
        "reference": ("reference", "references", "revised", "text"),
    }

    def records(self, path: str) -> Iterator[Record]:
        if webnlg.is_xml(path):
            return _stand_ins(path)
        if (kind := detect_format(path, self.settings.encoding)) == "text":
            raise UsageError(f"{path}: plain text has no triples. Give WebEdit's records, a table or enriched WebNLG.")
        return self.table(path, kind)

    def parse(self, record: Record) -> list[Sentence]:
        fields = self.fields(record.values)
        fields = _from_webedit(fields) if isinstance(fields["source"], list) else fields
        if not (draft := clean(as_text(fields["source"], "draft"))):
            raise RowError("invalid_request", "the record has no draft")
        names = (
            {"entities": sorted(set(map(str, fields["entities"])))} if isinstance(fields.get("entities"), list) else {}
        )
        category = {"category": fields["category"]} if isinstance(fields.get("category"), str) else {}
        notes = json.dumps({"relations": read_facts(fields["relations"]), **names, **category})
        return [Sentence(text, source=draft, notes=notes) for text in self.references(fields)]

    def build(self, sentence: Sentence, split: str, own: random.Random, shared: random.Random) -> Built:
        notes = sentence.noted()
        triples = list(map(tuple, notes["relations"]))
        graphs = supervision.graphs(sentence.text, triples, self.settings.language, shared)
        request = notes | {"source": sentence.source, "reference": sentence.text}
        return Built([self.relation_pair(sentence, triples, shared)], request, graphs)
