"""Writes the corpus of the `starter-chat` recipe: requests and texts from the four corpora whose terms are stated."""

import argparse
import itertools
import json
import lzma
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from keystitch import storage
from keystitch.constraints.keywords import inflections
from keystitch.requests.request import parse_request
from keystitch.text import mentions

import trained

Row = dict[str, Any]

#: Several wordings for each kind of text, so that the model reads the instruction. An empty one is for none.
_SCENE = (
    "",
    "",
    "Write one natural sentence.",
    "Describe an everyday scene.",
    "Write a short, simple sentence.",
    "Write an example sentence for a learner of English.",
)
_NEWS = ("", "Write a sentence of news.", "Write one sentence of a news report.", "Report this as news.")
_FACTS = ("", "Describe the place.", "Write a short description from the facts.", "Describe it, and use every fact.")
_HEADLINE = ("Write a headline.", "Write a title for this.", "Sum this up in a headline.")
_TEXTS_PER_VENUE = 2


def _lines(path: Path) -> list[str]:
    with (lzma.open if path.suffix == ".xz" else open)(path, "rt", encoding="utf-8") as file:
        return file.read().splitlines()


def _shuffled(items: list[Any], draws: random.Random) -> list[Any]:
    return draws.sample(items, len(items))


def scenes(data: Path, draws: random.Random) -> Iterator[Row]:
    """CommonGen's whole sentences. Half show the concepts as lemmas, and half as they are written."""
    pairs = zip(
        *(_lines(data / f"commongen/commongen.train.{end}") for end in ("src_alpha.txt", "tgt.txt.xz")), strict=True
    )
    for concepts, text in _shuffled(list(pairs), draws):
        choices = [inflections(concept) for concept in concepts.split()]
        spans = sorted(filter(None, mentions.locate(text, choices, ordered=False)))
        if len(spans) == len(choices) and text[0].isupper() and text.endswith("."):
            as_written = {"keywords": [text[start:end] for start, end in spans]}
            keywords = as_written if draws.random() < 0.5 else {"keywords": choices, "order": "free"}
            yield {"instruction": draws.choice(_SCENE), "text": text, **keywords}


def news(data: Path, draws: random.Random) -> Iterator[Row]:
    for text in _shuffled(_lines(data / "news/wikinews-2004-2009.txt.xz"), draws):
        if len(text.split()) <= 32 and text[0].isupper() and text.endswith(".") and '"' not in text:
            yield {"instruction": draws.choice(_NEWS), "text": text}


def venues(data: Path, draws: random.Random) -> Iterator[Row]:
    for row in map(json.loads, _shuffled(_lines(data / "e2e/train.jsonl.xz"), draws)):
        choices = parse_request(row, 0).keywords
        whole = [text for text in row["reference"] if all(mentions.locate(text, choices, ordered=False))]
        if len(whole) >= _TEXTS_PER_VENUE:
            request = {name: row[name] for name in ("keywords", "order", "source")}
            yield request | {"instruction": draws.choice(_FACTS), "text": draws.sample(whole, _TEXTS_PER_VENUE)}


def headlines(data: Path, draws: random.Random) -> Iterator[Row]:
    for row in map(json.loads, _shuffled(_lines(data / "summarization/wikinews-headlines/pairs.jsonl"), draws)):
        yield {"instruction": draws.choice(_HEADLINE), "source": row["text"], "text": row["summaries"][0]}


_ROWS = {scenes: 2000, news: 1200, venues: 250, headlines: 200}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", help="a .jsonl file")
    parser.add_argument("--data", type=Path, default=trained.DATA)
    parser.add_argument("--scale", type=float, default=1.0, help="times as many rows, as far as a corpus has them")
    options = parser.parse_args()
    rows: list[Row] = []
    for corpus, count in _ROWS.items():
        rows += itertools.islice(corpus(options.data, random.Random(0)), round(count * options.scale))
    storage.write_bytes(options.out, "".join(f"{json.dumps(row)}\n" for row in rows).encode())


if __name__ == "__main__":
    main()
