"""What training buys: the quality of the models that the recipes train, and of the shipped ones."""

import gzip
import itertools
import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import torch
import typer
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

from benchmarks import data, output, quality
from benchmarks.data import Row
from benchmarks.options import Corpus, OptionalRows, Rows, Settings, Show, Split
from keystitch import Generator
from keystitch.evaluation import metrics
from keystitch.evaluation.systems import read_system
from keystitch.files.recipes import load_recipe
from keystitch.files.requests import Columns, find_requests, read_rows
from keystitch.models import bundle
from keystitch.requests.request import Request

Outputs = Annotated[list[str], typer.Argument(help="Outputs of `keystitch generate` or `run`, for the same requests.")]

_WORKED_EXAMPLES = 3
_STARTER_CHAT_ROWS = {"commongen-dev": 200, "e2e-dev": 100, "news-test": 100}
_COPIED_WORDS = 10


def _run(model: str, rows: Sequence[Row], changes: dict[str, Any]) -> quality.Run:
    """Generate with the model's own default method. Loading it is not timed."""
    return quality.generate(Generator.load(model, device="cpu", **data.decode_changes(None) | changes), rows)


def _worked_examples(learnt: list[Request]) -> list[Row]:
    """Return random rows of the corpus whose text has every fact and no other, to show a guided model the style."""
    examples = (
        {"keywords": one.keywords, "instruction": one.instruction, "source": one.source, "reference": text}
        for one in random.Random(0).sample(learnt, len(learnt))
        for text in one.references[:1]
        if quality.is_satisfied(one, text) and not any(quality.dropped_and_added(one.source or "", text)[:2])
    )
    return list(itertools.islice(examples, _WORKED_EXAMPLES))


def _overlap(learnt: list[Request], dev: list[Request]) -> dict[str, str]:
    """Count how much of the dev set the corpus has."""

    def facts(requests: list[Request]) -> list[frozenset[str]]:
        return [frozenset((request.source or "").lower().split("; ")) for request in requests]

    def references(requests: list[Request]) -> list[str]:
        return [" ".join(text.lower().split()) for request in requests for text in request.references]

    def share(items: Sequence[object], known: set[object]) -> str:
        return f"{sum(item in known for item in items)} of {len(items)}"

    return {
        "Dev rows whose facts are in the corpus": share(facts(dev), set(facts(learnt))),
        "Dev references that are in the corpus": share(references(dev), set(references(learnt))),
    }


def e2e(
    model: str,
    guided: Annotated[str | None, typer.Option(help="A chat model to compare. It is shown three examples.")] = None,
    corpus: Corpus = data.E2E,
    split: Split = "even",
    rows: Rows = 200,
    settings: Settings = None,
    show: Show = False,
) -> None:
    """Score MODEL, such as runs/e2e, on the rows of E2E that the `guided` benchmark uses. --set is for both models."""
    torch.set_num_threads(1)
    sample, changes = data.sample("e2e-dev", split, rows), data.decode_changes(settings)
    learnt = [row.request() for row in read_rows(find_requests([corpus]), Columns())]
    runs = {"trained": _run(model, sample, changes)}
    if guided:
        runs["guided"] = _run(guided, sample, {"examples": _worked_examples(learnt)} | changes)
    quality.compare("e2e-dev", data.parse(sample, changes), runs, show=show)
    output.figures(_overlap(learnt, data.parse(data.read_set("e2e-dev"))))


def starter_chat(
    model: str, split: Split = "even", rows: OptionalRows = None, settings: Settings = None, show: Show = False
) -> None:
    """Compare MODEL, such as runs/chat, with guiding its base, both in int8. --set is for the trained model."""
    torch.set_num_threads(1)
    base, int8 = str(load_recipe("starter-chat").model.pretrained), {"precision": "int8"}
    for name, count in _STARTER_CHAT_ROWS.items():
        sample = data.sample(name, split, rows or count)
        runs = {
            "trained": _run(model, sample, int8 | data.decode_changes(settings)),
            "guided": _run(base, sample, int8),
        }
        quality.compare(name, data.parse(sample), runs, show=show)


class _Point(NamedTuple):
    minutes: float
    sentences: int
    bleu: float
    margin: float
    """Half of a 95% bootstrap interval."""
    words: float


class _Curve(NamedTuple):
    base: str
    has_datastore: bool

    @property
    def label(self) -> str:
        return f"{self.base}, with a datastore" if self.has_datastore else self.base


def _point(path: str, rows: int | None) -> tuple[_Curve, _Point]:
    system = read_system(path)
    assert system.summary, f"{path} has no summary that names its model"
    model, answers = bundle.read_description(system.summary["model"]), system.answers[:rows]
    base = model["base"]["name"].rpartition("/")[2] if "base" in model else "All weights trained"
    curve = _Curve(base, "datastore" in model and system.summary["job"]["decode"]["datastore_weight"] > 0)
    bleu, words, record = metrics.bleu(answers, 4), metrics.mean_words(answers).value(), model["training"]
    low, high = quality.interval(bleu)
    return curve, _Point(record["cpu_seconds"] / 60, record["pairs"], bleu.value(), (high - low) / 2, words)


def _plot(curves: dict[_Curve, list[_Point]], path: str) -> None:
    figure = Figure(figsize=(7, 4))
    axes, bases = figure.subplots(), sorted({curve.base for curve in curves})
    for curve, points in curves.items():
        minutes, _, bleus, margins, _ = zip(*points, strict=True)
        style, colour = "o-" if curve.has_datastore else "s--", f"C{bases.index(curve.base)}"
        axes.errorbar(minutes, bleus, margins, fmt=style, color=colour, label=curve.label, elinewidth=0.5)
    axes.set(xscale="log", xlabel="CPU minutes of training", ylabel="BLEU-4")
    ticks = sorted({round(point.minutes) for points in curves.values() for point in points})
    axes.set_xticks(ticks, list(map(str, ticks)))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, fontsize=8)
    figure.savefig(path, bbox_inches="tight", dpi=110)


def learning_curve(
    outputs: Outputs,
    rows: OptionalRows = None,
    plot: Annotated[str | None, typer.Option(help="A picture to write.")] = None,
) -> None:
    """Score the first rows of each output, and set its BLEU-4 against the CPU minutes of its model's training."""
    curves: dict[_Curve, list[_Point]] = defaultdict(list)
    table = {}
    for (curve, point), path in sorted((_point(path, rows), path) for path in outputs):
        curves[curve].append(point)
        table[path] = {"model": curve.label, **point._asdict()}
    output.table("The margin is half of a 95% bootstrap interval", table)
    if plot:
        _plot(curves, plot)


def _word_runs(text: str) -> Iterator[tuple[str, ...]]:
    words = text.split()
    return zip(*(words[start:] for start in range(_COPIED_WORDS)), strict=False)


def copying(outputs: Outputs, corpus: Corpus = data.ONE_BILLION_WORD, rows: OptionalRows = None) -> None:
    """Count the texts of each output, and the references, that share a run of ten words with a folder of gzip files."""
    systems = list(map(read_system, outputs))
    texts = {
        system.name: [set(_word_runs(answer.text or "")) for answer in system.answers[:rows]]
        for system in (*systems, systems[0].references())
    }
    wanted, found = {run for own in texts.values() for text in own for run in text}, set()
    for path in Path(corpus).iterdir():
        with gzip.open(path, "rt", encoding="utf-8") as lines:
            found |= wanted.intersection(run for line in lines for run in _word_runs(line))
    shares = {name: 100 * sum(not found.isdisjoint(text) for text in own) / len(own) for name, own in texts.items()}
    output.table("Texts that share ten words in a row with the corpus", {name: {"%": shares[name]} for name in shares})
