"""Dependency placement: a CoNLL-U treebank becomes English-EWT-Dep (RESEAL, appendix B), and graphs for the parser."""

import itertools
import json
import random
import re
from collections.abc import Iterator, Sequence
from typing import Any

import conllu

from keystitch.constraints.fields import MAX_PHRASE_CHARS
from keystitch.errors import RowError, UsageError, first_line
from keystitch.files.lines import read_lines
from keystitch.files.tables import Record
from keystitch.pipelines.corpus import Sentence, clean
from keystitch.pipelines.tasks.base import Built, Task
from keystitch.text.mentions import MAX_KEYWORDS, Span
from keystitch.text.relations import ROOT, Arc, Graph

_CONTENT = ("ADJ", "NOUN", "VERB")
_STREET = "Street|St|Avenue|Ave|Road|Rd|Boulevard|Blvd|Drive|Lane|Suite"
PERSONAL = re.compile(
    r"\b\d{3}\)?[-./ ] ?\d{3}[-./ ]\d{4}\b|\b\d{3}-\d{4}\b|\+\d[\d ()-]{8,}"  # telephone numbers
    r"|\w@[\w-]+\.\w"
    rf"|\b\d+ (?:[A-Z][\w.]* ){{1,3}}(?:{_STREET})\b|\bP\.? ?O\.? Box \d"
)


def _spell(tokens: Sequence[Any]) -> tuple[str, list[Span]]:
    """The text, and each word's span. Words that their token does not spell out (`del` is `de el`) stand apart."""
    forms = {token["id"]: clean(token["form"]) or "_" for token in tokens if isinstance(token["id"], int)}
    gaps: dict[int, str] = {}
    for token in tokens:
        gap = "" if (token["misc"] or {}).get("SpaceAfter") == "No" else " "
        if isinstance(token["id"], int):
            gaps.setdefault(token["id"], gap)
        elif token["id"][1] == "-":
            first, _, last = token["id"]
            is_spelt = "".join(forms.get(word, "") for word in range(first, last + 1)) == clean(token["form"])
            gaps |= dict.fromkeys(range(first, last), "" if is_spelt else " ") | {last: gap}
    text, spans = "", []
    for word, form in forms.items():
        spans.append((len(text), len(text) + len(form)))
        text += form + gaps[word]
    return text.rstrip(), spans


def _prefix(graph: Graph, draws: random.Random) -> Graph:
    arcs = graph.arcs[: draws.randrange(2, len(graph.arcs))]
    return Graph(graph.text[: arcs[-1].dependent[1]], arcs, is_prefix=True)


class DependencyPlacement(Task):
    def records(self, path: str) -> Iterator[Record]:
        lines = read_lines(path, self.settings.encoding)
        is_first = True
        for is_filled, group in itertools.groupby(lines, lambda line: bool(line.text.strip() or line.problem)):
            block = list(group)
            rows = [line.text for line in block if not line.text.startswith("#")]
            if not is_filled or not rows:
                continue
            if is_first and not any("\t" in row for row in rows):
                raise UsageError(f"{path}, line {block[0].number}: not CoNLL-U, whose ten columns are parted by tabs")
            is_first = False
            problem = next((line.problem for line in block if line.problem), None)
            yield Record(f"line {block[0].number}", {"rows": rows}, problem)

    def parse(self, record: Record) -> list[Sentence]:
        if any(row.rstrip().count("\t") != 9 for row in record.values["rows"]):
            raise RowError("invalid_request", "a word of this sentence does not have ten columns")
        try:
            tokens = conllu.parse_token_and_metadata("\n".join(record.values["rows"]))
        except conllu.exceptions.ParseException as error:
            raise RowError("invalid_request", first_line(error)) from error
        words = [token for token in tokens if isinstance(token["id"], int)]
        if not words or [word["id"] for word in words] != list(range(1, len(words) + 1)):
            raise RowError("invalid_request", "the words are not numbered from 1 on. Is a blank line missing?")
        for word in words:
            if word["head"] not in range(len(words) + 1) or word["head"] == word["id"] or word["deprel"] == "_":
                raise RowError("invalid_request", f"word {word['id']} has no valid head and label")
        text, spans = _spell([token for token in tokens if token["id"]])
        notes = [(span, word["upos"], word["head"], word["deprel"]) for span, word in zip(spans, words, strict=True)]
        return [Sentence(text, notes=json.dumps({"words": notes}))]

    def unfit(self, sentence: Sentence) -> str | None:
        """The parser learns from, and is scored on, every sentence."""
        return None

    def build(self, sentence: Sentence, split: str, own: random.Random, shared: random.Random) -> Built:
        text, words = sentence.text, sentence.noted()["words"]
        spans, tags = [ROOT, *(tuple(word[0]) for word in words)], ["", *(word[1] for word in words)]
        arcs = tuple(Arc(spans[head], label, tuple(span)) for span, _, head, label in words)
        graphs = [Graph(text, arcs)]
        if split == "train" and len(words) > 2 and shared.random() < self.settings.prefix_share:
            graphs.append(_prefix(graphs[0], shared))
        triples = [
            (text[slice(*arc.head)], arc.label, text[slice(*arc.dependent)])
            for arc, (_, tag, head, _) in zip(arcs, words, strict=True)
            if tag in _CONTENT and head and tags[head] != "NUM"
        ]
        triples = [triple for triple in triples if max(map(len, triple)) <= MAX_PHRASE_CHARS]
        faults = {
            "too_short": len(words) < self.settings.min_words,
            "too_long": len(words) > self.settings.max_words,
            "no_arcs": not triples,
            "personal_details": PERSONAL.search(text),
        }
        if fault := next((name for name, found in faults.items() if found), None):
            return Built(graphs=graphs, dropped=fault)
        chosen = own.sample(triples, min(max(1, round(self.settings.arc_share * len(triples))), MAX_KEYWORDS))
        chosen = list(dict.fromkeys(chosen))
        return Built([self.relation_pair(sentence, chosen, shared)], {"relations": chosen, "reference": text}, graphs)
