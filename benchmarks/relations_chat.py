"""RESEAL on a chat model, against prompting it and against guiding only the words. Another parser is the judge."""

import argparse
import json
import time
from collections.abc import Collection, Sequence
from typing import Any

import torch

from keystitch import Generator
from keystitch.evaluation import judges, metrics, relation_metrics, scoring
from keystitch.evaluation.systems import Answer
from keystitch.models import loading
from keystitch.models.decoding import DEFAULT_MODEL
from keystitch.models.identifiers import folders
from keystitch.requests.request import parse_request
from keystitch.text import relations
from keystitch.text.relations import RelationQuery, Triple

from chat_peers import ChatPeers
from guided import decode_changes, interval
from judging import read_requests

SYSTEMS = ("prompt", "words", "reseal", "reseal-spacy")
_PEER_TOKENS, _SAMPLES = 64, 1000


def _pointer_parser(run: str) -> judges.Parse:
    folder = loading.resolve(run).part("identifier")
    assert folder
    parser = folders.read(folder, torch.device("cpu"))

    def parse(texts: Sequence[str]) -> list[set[Triple]]:
        trees = zip(texts, parser.parse(texts), strict=True)
        return [{(text[slice(*head)], label, text[slice(*word)]) for head, label, word in arcs} for text, arcs in trees]

    return parse


class _Agreeing:
    """Finds every triple, so that the search has only the words to place."""

    def __init__(self, labels: Collection[str]) -> None:
        self.labels = labels

    def score(self, queries: Sequence[RelationQuery]) -> list[tuple[float, float]]:
        return [(1.0, 1.0)] * len(queries)


def _write(system: str, rows: list[dict[str, Any]], options: argparse.Namespace) -> tuple[list[str | None], float]:
    """The texts, and the CPU seconds a row."""
    changes = decode_changes(options.set)
    agreeing = _Agreeing({label for row in rows for _, label, _ in row["relations"]})
    identifier = {"reseal": options.run, "reseal-spacy": f"spacy:{options.run}/judge"}.get(system) or agreeing
    generator = Generator.load(options.model, device="cpu", identifier=identifier, **changes)
    started = time.process_time()
    if system == "prompt":
        texts = ChatPeers(generator, "", _PEER_TOKENS, None).prompt([parse_request(row, 0) for row in rows])
    else:
        texts = [row["text"] for row in generator.generate(rows)]
    return texts, (time.process_time() - started) / len(rows)


def _measures(answers: Sequence[Answer], parsers: dict[str, judges.Parse]) -> dict[str, metrics.Measure]:
    words = [(one.text or "", relations.entities(one.request.relations)) for one in answers if one.request]
    found = [(sum(bool(relations.mentions(text, [word])) for word in own), len(own)) for text, own in words]
    coverage = {
        f"LC by {name}": relation_metrics.coverage(answers, parse, labelled=True) for name, parse in parsers.items()
    }
    others = {"BLEU-4": metrics.bleu(answers, 4), "mean words": metrics.mean_words(answers)}
    return {"words %": metrics.ratio(found), **coverage, **others}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", help="the output of `keystitch run placement`: its requests, its parser and spaCy's")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=SYSTEMS)
    parser.add_argument("--split", choices=("test", "dev"), default="test", help="dev is for tuning")
    parser.add_argument("--rows", type=int, default=200, help="the first of the split, whose order is random")
    parser.add_argument("--set", action="append", default=[], metavar="decode.KEY=VALUE")
    parser.add_argument("--show", action="store_true", help="print every text")
    options = parser.parse_args()
    torch.set_num_threads(1)
    rows = read_requests(f"{options.run}/data/{options.split}.requests.jsonl")[: options.rows]
    requests = [parse_request(row, 0) for row in rows]
    parsers = {"spaCy": judges.load(f"{options.run}/judge"), "the pointer parser": _pointer_parser(options.run)}
    print(f"{len(rows)} rows; 95% bootstrap intervals. A parser is no fair judge of what it has guided.")
    for system in ("references", *options.systems):
        texts, seconds = (
            _write(system, rows, options) if system in SYSTEMS else ([r.references[0] for r in requests], 0)
        )
        answers = [Answer("", request, text, [], None) for request, text in zip(requests, texts, strict=True)]
        for request, text in zip(requests, texts, strict=True) if options.show else ():
            print(f"    {request.describe()}: {json.dumps(text, ensure_ascii=False)}")
        measures = _measures(answers, parsers).items()
        cells = [f"{key} {one.value():.1f} {interval(scoring.resample(one, _SAMPLES))}" for key, one in measures]
        print(f"{system:<13}{'; '.join(cells)}; CPU s a row {seconds:.2f}", flush=True)


if __name__ == "__main__":
    main()
