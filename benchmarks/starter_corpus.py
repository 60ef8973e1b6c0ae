"""The corpus of the `starter-chat` recipe: requests and texts from the four corpora whose terms are stated."""

import itertools
import json
import lzma
import random
from collections.abc import Iterator
from typing import Any

from benchmarks import data
from benchmarks.data import Row
from keystitch.constraints.keywords import inflections
from keystitch.requests.request import parse_request
from keystitch.text import mentions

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


def _lines(name: str) -> list[str]:
    path = data.SHARED / name
    with (lzma.open if path.suffix == ".xz" else open)(path, "rt", encoding="utf-8") as file:
        return file.read().splitlines()


def _shuffled(items: list[Any], draws: random.Random) -> list[Any]:
    return draws.sample(items, len(items))


def scenes(draws: random.Random) -> Iterator[Row]:
    """Yield CommonGen's whole sentences. Half show the concepts as lemmas, and half as they are written."""
    pairs = zip(*(_lines(f"commongen/commongen.train.{end}") for end in ("src_alpha.txt", "tgt.txt.xz")), strict=True)
    for concepts, text in _shuffled(list(pairs), draws):
        choices = [inflections(concept) for concept in concepts.split()]
        spans = sorted(filter(None, mentions.locate(text, choices, ordered=False)))
        if len(spans) == len(choices) and text[0].isupper() and text.endswith("."):
            as_written = {"keywords": [text[start:end] for start, end in spans]}
            keywords = as_written if draws.random() < 0.5 else {"keywords": choices, "order": "free"}
            yield {"instruction": draws.choice(_SCENE), "text": text, **keywords}


def news(draws: random.Random) -> Iterator[Row]:
    for text in _shuffled(_lines("news/wikinews-2004-2009.txt.xz"), draws):
        if len(text.split()) <= 32 and text[0].isupper() and text.endswith(".") and '"' not in text:
            yield {"instruction": draws.choice(_NEWS), "text": text}


def venues(draws: random.Random) -> Iterator[Row]:
    for row in map(json.loads, _shuffled(_lines("e2e/train.jsonl.xz"), draws)):
        choices = parse_request(row, 0).keywords
        whole = [text for text in row["reference"] if all(mentions.locate(text, choices, ordered=False))]
        if len(whole) >= _TEXTS_PER_VENUE:
            request = {name: row[name] for name in ("keywords", "order", "source")}
            yield request | {"instruction": draws.choice(_FACTS), "text": draws.sample(whole, _TEXTS_PER_VENUE)}


def headlines(draws: random.Random) -> Iterator[Row]:
    for row in map(json.loads, _shuffled(_lines("summarization/wikinews-headlines/pairs.jsonl"), draws)):
        yield {"instruction": draws.choice(_HEADLINE), "source": row["text"], "text": row["summaries"][0]}


_ROWS = {scenes: 2000, news: 1200, venues: 250, headlines: 200}


def starter_corpus(out: str) -> None:
    """Write the corpus of the `starter-chat` recipe to OUT, which is a .jsonl file."""
    parts = (itertools.islice(corpus(random.Random(0)), count) for corpus, count in _ROWS.items())
    data.write_jsonl(out, itertools.chain(*parts))
