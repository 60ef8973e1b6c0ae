"""How many errors the claims checker finds, and how many true texts it passes.

Each set is cut in two by product, venue or phone: the checker was tuned on one half, and is reported on the other.

- shop: `claims-shop.tsv` has a model-written description of each of 100 products, with one error as `{true|false}`.
- E2E: people's references that add no fact by the patterns of `facts.py`, and the same with one fact changed or added.
- phones: the sentences of language models' descriptions, of which those that people marked count as errors.
"""

import argparse
import csv
import html
import json
import lzma
import random
import re
import shelve
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import sentencex
import torch

from keystitch.inference.revision.claims import DEFAULT_MODEL, ClaimChecker
from keystitch.text.display import shown_text
from keystitch.text.numbers import Facts

from facts import dropped_and_added

_E2E_ROWS = 100
_E2E_SWAPS = [
    ["Chinese", "English", "French", "Indian", "Italian", "Japanese"],
    ["coffee shop", "pub"],
    ["city centre", "riverside"],
    ["high", "low"],
    ["cheap", "expensive"],
    ["1 out of 5", "3 out of 5", "5 out of 5"],
]
_E2E_ADDITIONS = [
    ["has live music", "has free parking", "is open late", "has a garden terrace", "takes bookings online"],
    ["welcomes dogs", "is run by a famous chef", "has a wine cellar", "serves breakfast all day", "has sea views"],
]


class Case(NamedTuple):
    facts: str
    text: str
    is_true: bool


def shop(data: Path, half: int) -> Iterator[Case]:
    with lzma.open(data / "shop/magento-apparel.csv.xz", "rt") as file:
        products = {row["sku"]: row for row in csv.DictReader(file)}
    for line in Path(__file__).with_name("claims-shop.tsv").read_text().splitlines()[half::2]:
        sku, text = line.split("\t")
        facts = f"{html.unescape(products[sku]['name'])}\n{shown_text(products[sku]['description'])[0]}"
        yield Case(facts, re.sub(r"\{(.*)\|.*\}", r"\1", text), True)
        yield Case(facts, re.sub(r"\{.*\|(.*)\}", r"\1", text), False)


def _with_error(facts: str, text: str, half: int, rng: random.Random) -> str:
    changed = [
        re.sub(rf"\b{value}\b", rng.choice([other for other in values if other != value]), text)
        for values in _E2E_SWAPS
        for value in values
        if f": {value}" in facts and re.search(rf"\b{value}\b", text)
    ]
    if "familyFriendly" in facts and (match := re.search(r"\bis (not )?(?=(?:family|kid|child\w*).friendly)", text)):
        changed.append(text[: match.start()] + ("is " if match[1] else "is not ") + text[match.end() :])
    if changed and rng.random() < 2 / 3:
        return rng.choice(changed)
    return f"{text.rstrip('. ')}{rng.choice([', and it', '. It'])} {rng.choice(_E2E_ADDITIONS[half])}."


def e2e(data: Path, half: int) -> Iterator[Case]:
    rows = [json.loads(line) for line in (data / "benchmarks/e2e-dev.jsonl").read_text().splitlines()]
    names = sorted({row["keywords"][0] for row in rows})[half::2]
    rng = random.Random(half)
    for row in rng.sample([row for row in rows if row["keywords"][0] in names], _E2E_ROWS):
        facts, numbers = row["source"], Facts([row["source"]])
        true = [
            text
            for text in row["reference"]
            if not dropped_and_added(facts, text)[1] and not any(numbers.unsupported(text))
        ]
        if true:
            text = rng.choice(true)
            yield Case(facts, text, True)
            yield Case(facts, _with_error(facts, text, half, rng), False)


def phones(data: Path, half: int) -> Iterator[Case]:
    with lzma.open(data / "phones/marked-errors.jsonl.xz", "rt") as file:
        rows = [json.loads(line) for line in file]
    sheets = list(dict.fromkeys(row["source"] for row in rows))[half::2]
    for row in (row for row in rows if row["source"] in sheets):
        end = 0
        for sentence in filter(None, map(str.strip, sentencex.segment("en", row["text"]))):
            start = row["text"].index(sentence, end)
            end = start + len(sentence)
            is_marked = any(error["span"][0] < end and start < error["span"][1] for error in row["errors"])
            yield Case(row["source"], sentence, not is_marked)


class CachedChecker(ClaimChecker):
    """Keeps the model's scores in a file, so that trying other thresholds costs nothing."""

    cache: shelve.Shelf

    def _infer(self, pairs: Sequence[tuple[str, str]]) -> list[tuple[float, float]]:
        new = [pair for pair in dict.fromkeys(pairs) if repr(pair) not in self.cache]
        self.cache.update(zip(map(repr, new), super()._infer(new), strict=True))
        return [self.cache[repr(pair)] for pair in pairs]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder that has shop, phones and benchmarks")
    parser.add_argument("--half", choices=["tuning", "held-out"], default="held-out")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--cache", help="a file for one model's scores; the times then mean nothing")
    arguments = parser.parse_args()
    checker = (CachedChecker if arguments.cache else ClaimChecker)(arguments.model, torch.device("cpu"))
    if isinstance(checker, CachedChecker):
        checker.cache = shelve.open(arguments.cache)  # noqa: SIM115 - it is needed until the program ends
    for read in (shop, e2e, phones):
        cases = list(read(arguments.data, int(arguments.half == "held-out")))
        started = time.process_time()
        spans = checker.unsupported([(case.facts, case.text) for case in cases])
        seconds = (time.process_time() - started) / len(cases)
        passed = [span is None for case, span in zip(cases, spans, strict=True) if case.is_true]
        found = [span is not None for case, span in zip(cases, spans, strict=True) if not case.is_true]
        accuracy = (sum(passed) / len(passed) + sum(found) / len(found)) / 2
        print(
            f"{read.__name__}: {sum(found)} of {len(found)} errors found, {sum(passed)} of {len(passed)} true texts "
            f"passed, balanced accuracy {accuracy:.3f}, {seconds:.3f} CPU seconds a row"
        )


if __name__ == "__main__":
    main()
