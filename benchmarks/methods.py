"""The speed of the trained methods, each with a t5-small model of the `compare` recipe.

A model is trained on first use, for 20 CPU minutes, and is then kept in the cache.
"""

import functools
import itertools
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, cast

import torch
import typer

from benchmarks import data, output, tiny
from benchmarks.data import Row
from benchmarks.options import Cache, Corpus, Rows, Settings, Turns
from benchmarks.quality import Texts, generate, speed_and_quality
from benchmarks.t5_peers import StagedPeers
from benchmarks.timing import Contestant, Timed, cpu_time, race, wall_time
from keystitch import Generator
from keystitch.commands.options import logged
from keystitch.config.generate import GenerateSettings
from keystitch.config.methods import Method
from keystitch.config.recipe import Recipe
from keystitch.evaluation.systems import read_system
from keystitch.files.dataset import Dataset
from keystitch.files.recipes import load_recipe
from keystitch.inference.bulk import job as bulk
from keystitch.inference.engines.local import LocalEngine
from keystitch.models.decoding import GenerationConfig
from keystitch.pipelines.job import prepare
from keystitch.runtime import cluster, machine
from keystitch.training import job as training
from keystitch.training import loop, models, streams
from keystitch.training.checkpoints import Checkpoints, State
from keystitch.training.process_group import ProcessGroup

_FASTEST: dict[str, Any] = {"precision": "int8", "shortlist": 8192, "beam_margin": 1.5}
#: The peers have no shortfall penalty. The paper's length penalty is their best way to texts of full length.
_AS_PEER: dict[str, Any] = {"length_penalty": 2, "shortfall_penalty": 0}
#: Peers bar repeated tokens within a segment, and we bar words across them, so the race on equal terms has neither.
_PLAIN = _AS_PEER | {"no_repeat_words": 0}
_BULK_ROWS_PER_CORE, _BULK_SHARD_ROWS = 200, 100
_AVOIDED_PHRASES, _HOST_BATCH = 1000, 256
_ALONE = ProcessGroup(torch.device("cpu"))


@dataclass(frozen=True)
class _Models:
    """Each method's data set and model, which are made unless the cache has them already."""

    corpus: str
    cache: str
    settings: Sequence[str] | None

    def recipe(self, method: Method) -> Recipe:
        changes = {"corpus": self.corpus, "method": method, "train": {"engine": "local"}}
        return load_recipe("compare", self.settings or (), changes)

    def dataset(self, method: Method) -> Dataset:
        return prepare(self.recipe(method), f"{self.cache}/{method}/data", overwrite=True)

    def decoding(self, method: Method, changes: dict[str, Any]) -> GenerationConfig:
        recipe, folder = self.recipe(method), f"{self.cache}/{method}/model"
        training.train(recipe, self.dataset(method), folder, overwrite=True)
        return GenerationConfig.choose(
            folder, method, recipe.decode_changes(method) | changes, inherit=False
        ).unverified()


def _in_process(trained: _Models, rows: Sequence[Row], scratch: Path) -> dict[str, Contestant[Texts]]:
    def ours(decoding: GenerationConfig) -> Contestant[Texts]:
        generator = Generator(decoding, "cpu")
        generator.generate(rows[:2])
        return lambda: wall_time(lambda: [row["text"] for row in generator.generate(rows)])

    plain, tuned = (trained.decoding("staged", changes) for changes in (_PLAIN, _AS_PEER))
    single_pass, fastest = (trained.decoding("single-pass", changes) for changes in ({}, _FASTEST))
    k2s = trained.decoding("k2s", {})
    torch.set_num_threads(1)
    keywords = [row["keywords"] for row in rows]
    peer, tuned_peer = (StagedPeers(plain.bundle.reference, decoding.settings) for decoding in (plain, tuned))
    converted = tuned_peer.ctranslate2(scratch)
    return {
        "staged, Transformers": lambda: wall_time(lambda: peer.generate(peer.transformers(), keywords)),
        "staged": ours(plain),
        "staged, CTranslate2 int8": lambda: wall_time(lambda: tuned_peer.generate(converted, keywords)),
        "single-pass, fastest": ours(fastest),
        "single-pass": ours(single_pass),
        "k2s": ours(k2s),
    }


def _in_bulk(trained: _Models, scratch: Path, turns: int) -> dict[str, dict[str, float]]:
    """Race an actor per core against one process with a thread per core. The job's own clock leaves start-up out."""
    decoding, cores = trained.decoding("single-pass", _FASTEST), machine.cores()
    rows = list(itertools.islice(itertools.cycle(data.read_set("obw-test")), _BULK_ROWS_PER_CORE * cores))
    data.write_jsonl(requests := str(scratch / "requests.jsonl"), rows)
    torch.set_num_threads(cores)

    def job(engine: Any) -> Timed[Texts]:
        out = tempfile.mkdtemp(dir=scratch)
        settings = GenerateSettings(shard_rows=_BULK_SHARD_ROWS, engine=engine, device="cpu")
        summary = bulk.generate([requests], out, decoding, settings)
        return Timed(summary["seconds"], [answer.text for answer in read_system(out).answers])

    with cluster.session():
        outcomes = race({f"bulk, {engine}": functools.partial(job, engine) for engine in ("local", "ray")}, turns)
    return {name: speed_and_quality(rows, *outcome) for name, outcome in outcomes.items()}


def _is_as_good(ours: dict[str, float], peer: dict[str, float], references: dict[str, float]) -> bool:
    length, theirs, wanted = (row["mean_words"] for row in (ours, peer, references))
    is_long_enough = abs(length - theirs) <= 0.1 * theirs or abs(length - wanted) <= abs(theirs - wanted)
    return (
        is_long_enough and ours["bleu_4"] >= peer["bleu_4"] - 0.3 and ours["repeats_percent"] <= peer["repeats_percent"]
    )


def decode(
    rows: Rows = 64,
    turns: Turns = 3,
    corpus: Corpus = data.ONE_BILLION_WORD,
    cache: Cache = data.CACHE,
    settings: Settings = None,
) -> None:
    """Compare the methods' speed with Transformers' and CTranslate2's, at beam 5 and on one thread, then in bulk."""
    trained, sample = _Models(corpus, cache, settings), data.read_set("obw-test")[:rows]
    with logged(), tempfile.TemporaryDirectory() as scratch:
        outcomes = race(_in_process(trained, sample, Path(scratch)), turns)
        table = {name: speed_and_quality(sample, *outcome) for name, outcome in outcomes.items()}
        table |= _in_bulk(trained, Path(scratch), turns)
    table["references"] = speed_and_quality(sample, 0, [row["reference"] for row in sample])

    def ratio(ours: str, theirs: str, unit: str = "words") -> float:
        return table[ours][f"{unit}_per_second"] / table[theirs][f"{unit}_per_second"]

    fastest, peer = "single-pass, fastest", "staged, CTranslate2 int8"
    counts = _is_as_good(table[fastest], table[peer], table["references"])
    output.table(f"One Billion Word, {len(sample)} rows", table)
    output.figures(
        {
            "staged_vs_transformers": ratio("staged", "staged, Transformers", "sentences"),
            "fastest_vs_ctranslate2": ratio(fastest, peer) if counts else "does not count, since our text is worse",
            "single_pass_vs_unconstrained": ratio("single-pass", "k2s"),
            "ray_vs_local": ratio("bulk, ray", "bulk, local"),
        }
    )


class _Stopwatch:
    """Counts a generator's steps, and the CPU seconds inside its network's calls."""

    def __init__(self, generator: Generator) -> None:
        self.generator, self.in_network, self.steps = generator, 0.0, 0
        scheduler: Any = cast(LocalEngine, generator._engine).scheduler
        for name in ("prefill", "release", "step"):
            setattr(scheduler.decoder, name, self._timed(getattr(scheduler.decoder, name), is_step=name == "step"))
        scheduler.head = self._timed(scheduler.head, is_step=False)

    def _timed(self, call: Callable[..., Any], *, is_step: bool) -> Callable[..., Any]:
        def timed(*arguments: Any) -> Any:
            seconds, result = cpu_time(lambda: call(*arguments))
            self.in_network += seconds
            self.steps += is_step
            return result

        return timed

    def run(self, rows: Sequence[Row]) -> Timed[dict[str, float]]:
        self.in_network, self.steps = 0.0, 0
        seconds, texts, _ = generate(self.generator, rows)
        on_host, bleu = seconds - self.in_network, speed_and_quality(rows, 0, texts)["bleu_4"]
        return Timed(
            seconds, {"host_seconds": on_host, "host_ms_per_step": 1000 * on_host / self.steps, "bleu_4": bleu}
        )


def host(
    rows: Rows = 512,
    turns: Turns = 3,
    method: Annotated[
        Literal["single-pass", "guided"], typer.Option(help="The method of the tiny model.")
    ] = "single-pass",
    model: Annotated[str | None, typer.Option(help="A model to run instead of the tiny one.")] = None,
) -> None:
    """Time what is left of a step if the network costs nothing, as it nearly does on a GPU, and with 1,000 bans.

    The tiny model has random weights, and writes 24 tokens at beam 5, in batches of 256.
    """
    everything = data.read_set("obw-test")
    pairs = (" ".join(row["reference"].split()[at : at + 2]) for at in (3, 6) for row in reversed(everything))
    avoided = list(dict.fromkeys(pair for pair in pairs if pair.replace(" ", "").isalpha()))[:_AVOIDED_PHRASES]
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        settings: dict[str, Any] = {} if model else tiny.save(Path(scratch), method) | {"beam": 5, "max_tokens": 24}
        watch = _Stopwatch(
            Generator.load(model or scratch, device="cpu", batch_size=_HOST_BATCH, verify=False, **settings)
        )

        def contestant(**fields: Any) -> Contestant[dict[str, float]]:
            upcoming = itertools.cycle(everything)
            return lambda: watch.run([row | fields for row in itertools.islice(upcoming, rows)])

        watch.run(everything[-rows // 3 :])  # fills the tables of tokens, as a job's first shard does
        contestants = {"no bans": contestant(), f"{len(avoided)} bans": contestant(avoid=avoided)}
        table = {name: {"cpu_seconds": seconds, **row} for name, (seconds, row) in race(contestants, turns).items()}
    none, many = (row["cpu_seconds"] for row in table.values())
    output.table(f"One Billion Word, {rows} rows", table)
    output.figures({"bans_vs_none": many / none})


class _TrainingSample:
    """The first steps of one method's training."""

    def __init__(self, trained: _Models, method: Method, steps: int) -> None:
        self.dataset = trained.dataset(method)
        recipe = training.for_data(trained.recipe(method), self.dataset)
        self.settings = recipe.train.model_copy(update={"max_steps": steps, "validation_pairs": 1})
        self.spec = models.build_generator(recipe, method, None).train_spec(self.dataset, self.settings.label_smoothing)

    def real_loop(self) -> State:
        """Train from reading the first shard to writing the last checkpoint."""
        with tempfile.TemporaryDirectory() as out:
            return loop.fit(self.spec, self.settings, 0, Checkpoints(out), _ALONE, lambda state: None)

    def bare_steps(self) -> Contestant[None]:
        """Return a contestant that takes the same steps on batches that are already in memory."""
        draws = streams.stream(self.spec.reader, self.settings, 0, streams.Position(), _ALONE)
        steps = [
            [draw.batch for draw in itertools.islice(draws, self.settings.accumulation)]
            for _ in range(self.settings.max_steps or 0)
        ]
        trainer = loop.Trainer(self.spec, self.settings, 0, _ALONE)

        def run() -> None:
            for number, step in enumerate(steps):
                trainer.step(number, step, self.settings.learning_rate / 10)

        return lambda: wall_time(run)

    def rates(self, seconds: float, state: State) -> dict[str, float]:
        sizes = self.dataset.manifest["splits"]["train"]
        return {
            "sentences_per_second": state.pairs * sizes["examples"] / sizes["pairs"] / seconds,
            "pairs_per_second": state.pairs / seconds,
            "padding_percent": 100 * (1 - state.tokens / state.padded_tokens),
        }


def train(
    steps: Annotated[int, typer.Option(min=1, help="How many training steps each turn takes.")] = 12,
    turns: Turns = 3,
    corpus: Corpus = data.ONE_BILLION_WORD,
    cache: Cache = data.CACHE,
    settings: Settings = None,
) -> None:
    """Compare single-pass with staged training, and the loop with its bare steps, with LoRA on one thread."""
    torch.set_num_threads(1)
    trained = _Models(corpus, cache, settings)
    with logged():
        staged, single = _TrainingSample(trained, "staged", steps), _TrainingSample(trained, "single-pass", steps)
        contestants: dict[str, Contestant[Any]] = {
            "staged": lambda: wall_time(staged.real_loop),
            "single-pass": lambda: wall_time(single.real_loop),
            "bare steps": single.bare_steps(),
        }
        outcomes = race(contestants, turns)
    table = {
        "staged": staged.rates(*outcomes["staged"]),
        "single-pass": single.rates(*outcomes["single-pass"]),
        "single-pass, bare steps": single.rates(outcomes["bare steps"].seconds, outcomes["single-pass"].result),
    }
    by_stages, in_one_pass, bare = (row["sentences_per_second"] for row in table.values())
    output.table(f"{steps} steps", table)
    output.figures({"single_pass_vs_staged_training": in_one_pass / by_stages, "loop_vs_bare_step": in_one_pass / bare})
