"""Whether texts can be published: how well claims are checked, and what becomes of a shop's products."""

import csv
import json
import lzma
import random
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import sentencex
import torch
import typer

from benchmarks import data, output
from benchmarks.chat_peers import ForwardPassPeers
from benchmarks.options import ChatModel, Rows, Settings, Show, Split
from benchmarks.quality import Texts, dropped_and_added, is_satisfied
from benchmarks.timing import cpu_time
from keystitch import Generator
from keystitch.constraints.grounded import CLAIM_CHECKER
from keystitch.inference.revision.claims import ClaimChecker
from keystitch.inference.revision.judges import NliJudge
from keystitch.models.loading import DEFAULT_MODEL
from keystitch.text.display import shown_text
from keystitch.text.numbers import Facts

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


def _products() -> dict[str, tuple[str, str]]:
    """Return the name and the description of each product of the shop, by its SKU. Variants are left out."""
    with lzma.open(data.SHARED / "shop/magento-apparel.csv.xz", "rt", encoding="utf-8") as file:
        rows = [row for row in csv.DictReader(file) if row["product_type"] == "configurable"]
    return {row["sku"]: (shown_text(row["name"])[0], shown_text(row["description"])[0]) for row in rows}


def _shop(half: int) -> Iterator[Case]:
    products = _products()
    for line in Path(__file__).with_name("claims-shop.tsv").read_text().splitlines()[half::2]:
        sku, text = line.split("\t")
        facts = "\n".join(products[sku])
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


def _e2e(half: int) -> Iterator[Case]:
    rows = data.read_set("e2e-dev")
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


def _phones(half: int) -> Iterator[Case]:
    with lzma.open(data.SHARED / "phones/marked-errors.jsonl.xz", "rt") as file:
        rows = [json.loads(line) for line in file]
    sheets = list(dict.fromkeys(row["source"] for row in rows))[half::2]
    for row in (row for row in rows if row["source"] in sheets):
        end = 0
        for sentence in filter(None, map(str.strip, sentencex.segment("en", row["text"]))):
            start = row["text"].index(sentence, end)
            end = start + len(sentence)
            is_marked = any(error["span"][0] < end and start < error["span"][1] for error in row["errors"])
            yield Case(row["source"], sentence, not is_marked)


def claims(
    half: Annotated[
        Literal["tuning", "held-out"], typer.Option(help="The checker was tuned on one half.")
    ] = "held-out",
    model: Annotated[str, typer.Option(help="An NLI model.")] = CLAIM_CHECKER,
) -> None:
    """Count the errors that the claims checker finds, and the true texts that it passes.

    Each set is cut in two by product, venue or phone. For the shop, `claims-shop.tsv` has a model-written description
    of each of 100 products, with one error as `{true|false}`. For E2E, people's references that add no fact are the
    true texts, and each gets one fact changed or added. For the phones, the sentences that people marked are errors.
    """
    torch.set_num_threads(1)
    checker, results = ClaimChecker(NliJudge(model, "cpu")), {}
    for name, read in {"shop": _shop, "e2e": _e2e, "phones": _phones}.items():
        cases = list(read(int(half == "held-out")))
        pairs = [(case.facts, case.text, "en") for case in cases]
        seconds, spans = cpu_time(lambda: checker.unsupported(pairs))  # noqa: B023 - it is called at once
        passed = [span is None for case, span in zip(cases, spans, strict=True) if case.is_true]
        found = [span is not None for case, span in zip(cases, spans, strict=True) if not case.is_true]
        results[name] = {
            "errors_found": f"{sum(found)} of {len(found)}",
            "true_texts_passed": f"{sum(passed)} of {len(passed)}",
            "balanced_accuracy": f"{(sum(passed) / len(passed) + sum(found) / len(found)) / 2:.3f}",
            "cpu_seconds_a_row": f"{seconds / len(cases):.3f}",
        }
    output.table("Claims", dict(results))


Task = Literal["description", "headline", "german"]
#: Each task's instruction, its bound and its decode settings.
_TASKS: dict[Task, tuple[str, int, dict[str, Any]]] = {
    "description": ("Write a meta description for this product.", 155, {}),
    "headline": ("Write an ad headline for this product.", 30, {"form": "phrase"}),
    "german": ("Schreibe eine Meta-Beschreibung für dieses Produkt.", 155, {"language": "de"}),
}
_PEER_TOKENS = 96


def _shop_request(sku: str, name: str, description: str, task: Task) -> dict[str, Any]:
    """A description has the product's name as its keyword, and a headline has the last word of that."""
    instruction, most, _ = _TASKS[task]
    keyword = name.split(" (")[0].split()[-1] if task == "headline" else name
    fields = {"instruction": instruction, "source": f"name: {name}\n{description}"}
    return {"id": sku, **fields, "keywords": [keyword], "order": "free", "max_chars": most}


def shop(
    task: Annotated[Task, typer.Option(help="Descriptions have 155 characters, and headlines 30.")] = "description",
    peers: Annotated[bool, typer.Option("--peers", help="Also prompt the model, and retry what falls short.")] = False,
    rows: Rows = 50,
    split: Split = "even",
    model: ChatModel = DEFAULT_MODEL,
    settings: Settings = None,
    show: Show = False,
) -> None:
    """Write copy for a shop's products, on one thread, and count the rows that succeed.

    The peers get the same weights, precision and prompt. Their text succeeds if it has the keyword and keeps the bound.
    Whether a success is usable takes a reader: `--show` prints the texts, and `usable-rubric.md` says how to judge.
    """
    torch.set_num_threads(1)
    products = list(_products().items())[split == "odd" :: 2]
    chosen = [products[index * len(products) // min(rows, len(products))] for index in range(min(rows, len(products)))]
    given = [_shop_request(sku, *product, task) for sku, product in chosen]
    changes = _TASKS[task][2] | data.decode_changes(settings, verify=True)
    generator, requests = Generator.load(model, **changes), data.parse(given, changes)
    seconds, written = cpu_time(lambda: generator.generate(given))
    runs: dict[str, tuple[float, Texts]] = {"keystitch": (seconds, [row["text"] for row in written])}
    if peers:
        own = ForwardPassPeers(generator, _PEER_TOKENS)
        runs["prompt"] = seconds, first = cpu_time(lambda: own.prompt(requests))
        more, retried = cpu_time(lambda: own.retry(requests, first))
        runs["prompt and retry"] = seconds + more, retried
    if show:
        rejected = {"rejected": [row["rejected_text"] for row in written]}
        output.texts(requests, {name: texts for name, (_, texts) in runs.items()} | rejected)
    figures = {
        name: {"successes": sum(map(is_satisfied, requests, texts)), "CPU_seconds_a_row": seconds / len(texts)}
        for name, (seconds, texts) in runs.items()
    }
    output.table(f"{len(given)} rows", figures)
    output.figures(Counter(row["error_code"] for row in written if row["error_code"]))
