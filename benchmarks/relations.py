"""RESEAL against its baselines on dependency placement, with a trained model and with a chat model."""

import functools
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Annotated, Literal, get_args

import torch
import typer

from benchmarks import data, output, quality
from benchmarks.chat_peers import ForwardPassPeers
from benchmarks.data import Row
from benchmarks.options import SMALL_CHAT_MODEL, Cache, ChatModel, Corpus, OptionalRows, Rows, Settings, Show, Turns
from benchmarks.quality import Run
from benchmarks.timing import Timed, cpu_time, race, wall_time
from keystitch import Generator, storage
from keystitch.commands.options import logged
from keystitch.evaluation import judges, metrics, relation_metrics
from keystitch.evaluation.systems import Answer
from keystitch.files.recipes import load_recipe
from keystitch.models import loading
from keystitch.models.decoding import GenerationConfig
from keystitch.models.identifiers import folders
from keystitch.pipelines.job import prepare
from keystitch.text import relations
from keystitch.text.relations import RelationQuery, Triple
from keystitch.workflows import run as all_stages

ChatSystem = Literal["prompt", "words", "reseal", "reseal-spacy"]

_TIMED_ROWS, _PROMPT_TOKENS = 150, 64


def placement(
    rows: OptionalRows = None,
    turns: Turns = 3,
    corpus: Corpus = data.TREEBANK,
    cache: Cache = data.CACHE,
    settings: Settings = None,
) -> None:
    """Run the `placement` recipe in int8, then time RESEAL against DBA on 150 test rows, on one thread.

    With training, it takes about 80 CPU minutes.
    """
    torch.set_num_threads(1)
    local = {"corpus": corpus, "train": {"engine": "local"}, "tracking": {"enabled": False}}
    recipe = load_recipe("placement", ["decode.precision=int8", *(settings or ())], local)
    with logged():
        out = storage.absolute(Path(cache, "placement"))
        sample = data.read_jsonl(prepare(recipe, f"{out}/data", overwrite=True).requests("test"))[:rows]
        data.write_jsonl(requests := f"{out}/requests.jsonl", sample)
        generate = recipe.generate.model_copy(update={"requests": (requests,)})
        outcome, timed_rows = (
            all_stages.run(recipe.model_copy(update={"generate": generate}), out),
            sample[:_TIMED_ROWS],
        )

        def decode(method: str) -> Timed[list[Row]]:
            """The model is loaded anew, so that no turn finds the states that the last one left."""
            decoding = GenerationConfig.choose(outcome.model, method, recipe.decode_changes("reseal"), inherit=False)
            generator = Generator(decoding.unverified())
            return wall_time(lambda: generator.generate(timed_rows))

        times = race({method: functools.partial(decode, method) for method in ("dba", "reseal")}, turns)
    keys = ("keyword_coverage", "uc", "lc", "bleu_4")
    table = {one["name"]: {key: one["metrics"][key] for key in keys} for one in outcome.evaluation["systems"]}
    for method, (seconds, _) in times.items():
        table[method]["rows_per_second"] = len(timed_rows) / seconds
    output.table(f"Dependency placement, {len(sample)} rows", table)
    output.figures({"reseal_time_vs_dba": times["reseal"].seconds / times["dba"].seconds})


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


def _measures(answers: Sequence[Answer], parsers: dict[str, judges.Parse]) -> dict[str, metrics.Measure]:
    words = [(one.text or "", relations.entities(one.request.relations)) for one in answers if one.request]
    found = [(sum(bool(relations.mentions(text, [word])) for word in own), len(own)) for text, own in words]
    coverage = {
        f"LC by {name}": relation_metrics.coverage(answers, parse, labelled=True) for name, parse in parsers.items()
    }
    others = {"BLEU-4": metrics.bleu(answers, 4), "mean words": metrics.mean_words(answers)}
    return {"words %": metrics.ratio(found), **coverage, **others}


def placement_chat(
    run: str,
    model: ChatModel = SMALL_CHAT_MODEL,
    systems: Annotated[list[ChatSystem] | None, typer.Option(help="Run only this system; may be repeated.")] = None,
    split: Annotated[Literal["test", "dev"], typer.Option(help="dev is for tuning.")] = "test",
    rows: Rows = 200,
    settings: Settings = None,
    show: Show = False,
) -> None:
    """Compare RESEAL on a chat model with prompting it, and with guiding only the words.

    RUN is the output of `keystitch run placement`, which has the requests and both parsers. A parser is no fair judge
    of the texts that it has guided.
    """
    torch.set_num_threads(1)
    sample, changes = data.read_jsonl(f"{run}/data/{split}.requests.jsonl")[:rows], data.decode_changes(settings)
    requests = data.parse(sample, changes)
    parsers = {"spaCy": judges.load(f"{run}/judge"), "the pointer parser": _pointer_parser(run)}
    identifiers = {"reseal": run, "reseal-spacy": f"spacy:{run}/judge"}
    agreeing = _Agreeing({label for row in sample for _, label, _ in row["relations"]})

    def write(system: str) -> Run:
        generator = Generator.load(model, device="cpu", identifier=identifiers.get(system) or agreeing, **changes)
        if system == "prompt":
            return Run(*cpu_time(lambda: ForwardPassPeers(generator, _PROMPT_TOKENS).prompt(requests)))
        return quality.generate(generator, sample)

    runs = {"references": Run(0, [request.references[0] for request in requests])}
    runs |= {system: write(system) for system in systems or get_args(ChatSystem)}
    if show:
        output.texts(requests, {system: one.texts for system, one in runs.items()})
    table: dict[str, dict[str, output.Cell]] = {}
    for system, (seconds, texts, _) in runs.items():
        measures = _measures(quality.answers(requests, texts), parsers)
        table[system] = {key: quality.estimate(measure) for key, measure in measures.items()}
        table[system]["CPU seconds a row"] = seconds / len(sample)
    output.table(f"{len(sample)} rows, with 95% bootstrap intervals", table)
